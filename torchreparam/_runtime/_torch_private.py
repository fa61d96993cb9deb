"""All that the package takes from torch beyond its public API.

tests/integration/test_torch_private.py pins the behaviour of each. The functions are wrapped below.
The rest are used where they are needed:

- Tensors: `_base`.
- `Distribution`, for subclasses: `_batch_shape`, `_event_shape`, `_validate_args`,
  `_validate_sample`, `_get_checked_instance`; a Categorical's `_param`, `_num_events` and `_new`;
  a Multinomial's `_categorical`.
- `nn.Module`: `_modules`, `_parameters`, `_buffers`, `_forward_hooks`, `_forward_pre_hooks`,
  `_apply`, `_save_to_state_dict`, `_load_from_state_dict`, `_version`, and a `state_dict`'s
  `_metadata`, where a load puts `assign_to_params_buffers`.
- `Transform`: `_inv`, `_cache_size`.
- `SobolEngine`: `sobolstate`, `MAXBIT` and `MAXDIM`, which are not documented.
- The build: `cpp_extension`'s `_maybe_write` and `_import_module_from_library`, and the variable
  `TORCH_NO_COMPILER_WRAPPER`.
- C++, where the compiler checks the names but not their meaning. In csrc/ops/served.h: the
  dispatch keys of an ordinary tensor, those that a tracer or a transform sets, and that forward AD
  has level 0 alone (`_fw_grad`). In csrc/ops/fallback.h: that the autograd engine carries a
  `python_error` back to the caller. In csrc/ops/hooks.h: that a node's `tensor_pre_hooks` are those
  of `Tensor.register_hook`, and run in order.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What torch's Gamma and Dirichlet draw with. Each takes `generator=`.
GAMMA_SAMPLERS = (torch._standard_gamma, torch._sample_dirichlet)


def standard_gamma(concentration: Tensor, **options: Any) -> Tensor:
    """It is sound from a concentration of 1 on."""
    if concentration.is_meta:  # torch 2.11 has no meta kernel
        return torch.empty_like(concentration)
    return torch._standard_gamma(concentration, **options)


def listed_cuda_targets() -> list[str]:
    """The `-gencode` flags that torch makes of TORCH_CUDA_ARCH_LIST."""
    from torch.utils import cpp_extension  # a slow import

    return cpp_extension._get_cuda_arch_flags()


def run_while_tracing(function: _Function) -> _Function:
    """Dynamo calls the function, and takes its result for a constant.

    `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo to do it.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_exporting() -> bool:
    """Asked untraced, because Dynamo in torch 2.11 takes torch's function to be always true."""
    return torch.compiler.is_exporting()


def with_fixed_sizes(constant: Tensor) -> Tensor:
    """Marks a result of `run_while_tracing`, on whose sizes `dynamic=True` would fail to guard.

    Dynamo's `mark_static` sets the same mark, but takes an import of Dynamo.
    """
    constant._dynamo_static_indices = set(range(constant.dim()))  # type: ignore[attr-defined]
    return constant


def kl_rule(p: type, q: type) -> Any:
    """What `kl_divergence` would call, or `NotImplemented`."""
    return torch.distributions.kl._dispatch_kl(p, q)


def all_true(condition: Tensor) -> Tensor:
    """`condition.all()`, but under vmap it spans the batch, so that `bool` can read it.

    ONNX's exporters don't know the private op, so it is kept for where it is needed.
    """
    return torch._is_all_true(condition) if is_in_transform() else condition.all()


def assert_later(verdict: Tensor, message: str) -> None:
    """An op that raises RuntimeError when it runs. It does not wait for a device."""
    torch._assert_async(verdict, message)


def outside_transforms() -> AbstractContextManager[Any]:
    """A block that `torch.func` does not see."""
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def is_in_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is at work, which refuses an `autograd.Function`."""
    return "Functionalize" in active_transforms()


def active_transforms() -> list[str]:
    """The kind of each of `torch.func`'s: "Grad", "Jvp", "Vmap" or "Functionalize"."""
    return [each.key().name for each in torch._C._functorch.get_interpreter_stack() or ()]


def layers(tensor: Tensor) -> list[Tensor]:
    """The tensor, and then what each transform of `torch.func` has wrapped in it."""
    functorch, found = torch._C._functorch, [tensor]
    while functorch.is_functorch_wrapped_tensor(found[-1]):
        found.append(functorch.get_unwrapped(found[-1]))
    return found


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_no_values() -> bool:
    """Whether ops are faked or recorded, as by `FakeTensorMode` and `make_fx`."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    modes = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (modes.FAKE, modes.PROXY))


def as_constant(tensor: Tensor) -> Tensor:
    """A copy of a real tensor that a fake mode accepts, as it does one from `torch.tensor`."""
    return torch.ops.aten.lift_fresh_copy(tensor)


def is_plain_eager() -> bool:
    """Whether a tensor that is made now will be good anywhere else.

    Not so under a compiler, a tracer or a transform, nor under hooks on saved tensors, which is how
    a checkpoint drops what it will make again, nor in backward, where it does so.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    is_apart = has_saved_tensor_hooks() or is_in_backward() or is_in_transform()
    return not (is_apart or has_no_values())


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def version_of(tensor: Tensor) -> int | None:
    """A number that grows with each edit in place. An inference tensor has none."""
    if tensor.is_inference():
        return None
    if not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return tensor._version
    # Under vmap, an edit counts on the tensor inside alone.
    return sum(each._version for each in layers(tensor) if not each.is_inference())


def versions_of(*tensors: Tensor) -> list[int | None]:
    """The same, in less time, for tensors that no transform has wrapped."""
    return [None if each.is_inference() else each._version for each in tensors]


def hook_count(tensor: Tensor) -> int:
    """Of those from `register_hook`."""
    return len(tensor._backward_hooks or ())


def will_run(node: Any) -> bool:
    """Whether the backward pass that is running goes through this node, which is no leaf's."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined]


def has_storage(tensor: Tensor) -> bool:
    """False for what a transform has wrapped, whose `untyped_storage` raises."""
    return torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )


def dispatches_in_python(tensor: Tensor) -> bool:
    """Whether it is of a subclass that implements each op itself, and so knows none of ours."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
