"""The ops that compiled code calls, `torch.ops.torchreparam`: how to add one, and who may call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchreparam._runtime import _backend, _torch_private

_MAX_DIMS = 16  # the extension's `max_dims`, which Dynamo can't read

# torch notes the caller's file name, and raises if the locale can't decode it. `eval` has none.
library: torch.library.Library = eval('torch.library.Library("torchreparam", "DEF")')


def can_call_kernels(like: Tensor, part: str, dims: int) -> bool:
    """Whether the program may hold a registered op that runs a kernel on such a tensor."""
    if dims > _MAX_DIMS or not can_call_ops(like):
        return False
    # Reading the mode here makes Dynamo guard on it.
    return _backend.mode() != "torch" and _may_use_extension(like.device.type, part)


def can_call_ops(like: Tensor) -> bool:
    """Whether it may hold any op of ours on such a tensor."""
    if _torch_private.dispatches_in_python(like):
        return False
    if torch.jit.is_tracing() or _torch_private.is_exporting():
        return False
    return torch.compiler.is_compiling() or not _torch_private.has_no_values()


@_torch_private.run_while_tracing  # and so the build is not traced
def _may_use_extension(device_type: str, part: str) -> bool:
    return _backend.extension(device_type, part) is not None


def define_op(schema: str, part: str, call: Callable[..., Any], meta: Callable[..., Any]) -> None:
    """Registers an op. `call` gets the extension with `part`, and then the op's arguments."""
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))

    def run(first: Tensor, *rest: Any) -> Any:
        extension = _backend.extension(first.device.type, part)
        if extension is None:
            raise RuntimeError(
                "this program was compiled for torchreparam's kernels, which are not in use now: "
                "run it under the back end that it was compiled with"
            )
        return call(extension, first, *rest)

    library.impl(name, run, "CompositeExplicitAutograd")
    library.impl(name, meta, "Meta")
