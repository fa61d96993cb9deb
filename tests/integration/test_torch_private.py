"""Each private part of torch that `_torch_private.py` lists still does what we need."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import distributions as td
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import cpp_extension
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchreparam as tr
from torchreparam._runtime import _backend
from torchreparam._runtime import _torch_private as private


def test_no_other_file_names_a_private_part_of_torch():
    named = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import (.*, )?_[A-Za-z]")
    files = [
        each for each in Path(tr.__file__).parent.rglob("*.py") if each.stem != "_torch_private"
    ]
    lines = [line for each in files for line in each.read_text().splitlines()]
    assert [line for line in lines if named.search(line) and "from torchreparam" not in line] == []


def test_dynamo_calls_a_marked_function_once_and_does_not_trace_it():
    calls = []

    @private.run_while_tracing
    def untraceable():
        calls.append(Path.cwd())
        return 3

    compiled = torch.compile(lambda x: x * untraceable(), fullgraph=True, backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [3, 3]
    assert len(calls) == 1


def test_a_constant_with_fixed_sizes_can_be_cut_to_a_dynamic_size():
    table = private.with_fixed_sizes(torch.arange(9.0))
    constant = private.run_while_tracing(lambda: table)

    @torch.compile(fullgraph=True, dynamic=True, backend="eager")
    def leading(x):
        return x * constant().narrow(0, 0, len(x))

    assert [leading(torch.ones(size)).sum().item() for size in (3, 4)] == [3, 6]


@pytest.mark.parametrize("sampler", private.GAMMA_SAMPLERS)
def test_the_gamma_samplers_take_a_generator(sampler):
    found = sampler(torch.ones(5), generator=torch.Generator().manual_seed(1))
    torch.manual_seed(1)
    assert torch.equal(found, sampler(torch.ones(5)))


def test_what_counts_as_plain_eager():
    x, seen = torch.ones(2, requires_grad=True), []

    def look(tensor):
        seen.append(private.is_plain_eager())
        return tensor.sin()

    torch.no_grad()(look)(x)
    checkpoint(look, x, use_reentrant=False).sum().backward()
    torch.vmap(look)(x)
    make_fx(look)(x)
    checkpoint(look, x, use_reentrant=True).sum().backward()
    assert seen == [True, False, False, False, False, True, False]


def test_an_edit_shows_in_the_version_and_a_wrapper_has_no_storage():
    def edit(tensor):
        tensor = tensor.clone()
        before = private.version_of(tensor)
        tensor.mul_(2)
        seen.append((private.version_of(tensor) > before, private.has_storage(tensor)))
        return tensor.sum()

    seen, func = [], torch.func
    for call in (edit, func.vmap(edit), func.grad(edit), func.vmap(func.grad(edit))):
        call(torch.ones(2))
    assert seen == [(True, True)] + [(True, False)] * 3
    with torch.inference_mode():
        assert private.version_of(torch.ones(2)) is None


def test_hooks_are_counted_and_know_where_backward_stops():
    first = torch.ones((), requires_grad=True) + 1
    second, seen = first * 2, []
    second.register_hook(lambda _: seen.append(private.will_run(first.grad_fn)))
    assert (private.hook_count(first), private.hook_count(second)) == (0, 1)
    torch.autograd.grad(second * 3, second)
    (second * 3).backward()
    assert seen == [False, True]


def test_the_search_for_a_kl_rule():
    p, q = td.Gamma(1.0, 2.0), td.Gamma(3.0, 4.0)
    assert private.kl_rule(td.Chi2, td.Gamma)(p, q) == td.kl_divergence(p, q)
    assert private.kl_rule(td.Gamma, td.Categorical) is NotImplemented


def test_all_true_spans_a_vmapped_batch():
    seen = []

    def look(row):
        seen.append(bool(private.all_true(row > 0)))
        return row

    for last in (1.0, -1.0):
        torch.vmap(look)(torch.tensor([[1.0], [last]]))
    assert seen == [True, False]


def test_a_later_assertion_raises_with_its_message():
    private.assert_later(torch.tensor(True), "ours")
    with pytest.raises(RuntimeError, match="ours"):
        private.assert_later(torch.tensor(False), "ours")


def test_stepping_outside_a_transform():
    def inside(x):
        assert private.is_in_transform()
        with private.outside_transforms():
            assert torch.rand(2).shape == (2,)  # which vmap would refuse
            assert not private.is_in_transform()
        return x

    torch.vmap(inside)(torch.ones(2))
    assert not private.is_in_transform()


def test_the_layers_of_a_tensor_under_transforms():
    x, seen = torch.ones(2, 3), []

    def look(row):
        layers = private.layers(row)
        seen.append(([each.requires_grad for each in layers[:2]], layers[-1].shape))
        seen.append(private.is_functionalizing())
        return row.sum()

    torch.func.grad(lambda x: torch.vmap(look)(x).sum())(x)
    torch.func.functionalize(torch.func.grad(look))(x)
    assert seen == [([False, True], (2, 3)), False, ([True, False], (2, 3)), True]
    assert private.layers(x) == [x] and not private.is_functionalizing()


def test_which_modes_have_no_values():
    seen = []

    def look(*_):
        seen.append(private.has_no_values())

    look()
    with FlopCounterMode(display=False):
        look()
    with FakeTensorMode():
        look()
    make_fx(look)(torch.ones(1))
    assert seen == [False, False, True, True]


def test_a_fake_mode_accepts_a_constant_and_a_recording_keeps_its_values():
    real = torch.arange(3.0)
    program = make_fx(lambda x: x + private.as_constant(real), tracing_mode="fake")(torch.ones(3))
    assert program(torch.ones(3)).tolist() == [1, 2, 3]


def test_a_sobol_engine_holds_its_direction_numbers():
    engine = torch.quasirandom.SobolEngine(2)
    assert (engine.MAXBIT, engine.MAXDIM, engine.sobolstate.shape) == (30, 21201, (2, 30))
    assert (engine.sobolstate[:, :3] / 2**30).tolist() == [[0.5, 0.25, 0.125], [0.5, 0.75, 0.625]]


def test_which_tensors_dispatch_in_python():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2)
    tensors = x, torch.nn.Parameter(x), x.as_subclass(Tagged), FakeTensorMode().from_tensor(x)
    assert [private.dispatches_in_python(each) for each in tensors] == [False, False, False, True]


def test_a_view_knows_its_base_and_shares_its_version():
    base = torch.ones(2)
    view, before = base.expand(3, 2), base._version
    base.add_(1)
    assert (base._base, view._version) == (None, before + 1)
    assert view._base is base


def test_what_a_distribution_keeps_and_calls():
    class Own(td.Normal):
        def __init__(self):
            pass

    q = td.Normal(torch.zeros(2), 1.0, validate_args=True)
    assert set(vars(q)) == {"loc", "scale", "_batch_shape", "_event_shape", "_validate_args"}
    assert (q._batch_shape, q._event_shape) == ((2,), ())
    with pytest.raises(ValueError, match="support"):
        q._validate_sample(torch.tensor(torch.nan))
    assert vars(q._get_checked_instance(td.Normal)) == {}
    with pytest.raises(NotImplementedError):
        Own()._get_checked_instance(td.Normal)
    td.Distribution.set_default_validate_args(False)
    assert td.Distribution._validate_args is False


def test_what_the_discrete_classes_keep():
    q = td.Multinomial(2, logits=torch.zeros(3))
    assert {"total_count", "_categorical"} < set(vars(q))
    shapes = {"_batch_shape", "_event_shape"}
    assert set(vars(q._categorical)) - {"probs"} == {"logits", "_param", "_num_events", *shapes}
    assert q._categorical._param is q.logits
    assert (q._categorical._num_events, q._new(4).shape) == (3, (4,))


def test_what_a_module_keeps_and_calls():
    calls = []

    class Own(torch.nn.Sequential):
        _version = 7

        def _apply(self, fn, recurse=True):
            calls.append(fn(torch.ones(1)).dtype)
            return super()._apply(fn, recurse)

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
            calls.append((prefix, local_metadata["version"]))

    module = Own(layer := torch.nn.Linear(1, 1))
    assert module._modules["0"]._parameters["weight"] is layer.weight
    assert not (layer._forward_hooks or layer._forward_pre_hooks)
    layer.register_forward_hook(print), layer.register_forward_pre_hook(print)
    assert layer._forward_hooks and layer._forward_pre_hooks
    state = module.double().state_dict()
    module.load_state_dict(state)
    assert state._metadata[""] == {"version": 7}
    assert calls == [torch.float64, ("", 7)]


def test_what_a_module_calls_to_save_and_to_assign():
    assigns = []

    class Own(torch.nn.BatchNorm1d):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            destination._metadata[prefix[:-1]]["ours"] = list(self._buffers)

        def _load_from_state_dict(self, state_dict, prefix, local_metadata, *rest):
            assigns.append(local_metadata.get("assign_to_params_buffers"))

    model = torch.nn.Sequential(Own(1))
    assert "running_mean" in model.state_dict()._metadata["0"]["ours"]
    model.load_state_dict({}), model.load_state_dict({}, assign=True)
    assert assigns == [None, True]


def test_how_a_transform_and_its_inverse_hold_each_other():
    transform = td.ExpTransform()
    inverse = transform.inv
    assert inverse._inv is transform
    assert inverse.inv is transform
    transform._inv = None
    assert transform.inv is not inverse
    assert transform.inv.inv is transform


def test_whether_a_backward_pass_is_running():
    leaf, seen = torch.ones((), requires_grad=True), [private.is_in_backward()]
    leaf.register_hook(lambda _: seen.append(private.is_in_backward()))
    leaf.backward()
    assert seen == [False, True]


def test_what_the_build_sets():
    source = inspect.getsource(cpp_extension)
    assert "_maybe_write(path, content)" in inspect.getsource(cpp_extension._write_ninja_file)
    assert "return _import_module_from_library(" in inspect.getsource(cpp_extension._jit_compile)
    # An older torch never puts ccache before the compiler, and so has no such variable.
    assert ("TORCH_NO_COMPILER_WRAPPER" in source) == ("'ccache'" in source or '"ccache"' in source)


@pytest.mark.filterwarnings("ignore")
def test_the_kernels_see_every_watcher(native):
    serves, x, seen = _backend.extension().serves, torch.ones(2), []

    def look(tensor):
        seen.append(serves(x))
        return tensor + 1

    assert serves(x, torch.nn.Parameter(x), x.cfloat().conj().imag)
    torch.jit.trace(lambda t: look(t) if torch.jit.is_tracing() else t + 1, x)
    torch.vmap(look)(x)
    torch.func.functionalize(look)(x)
    make_fx(look, pre_dispatch=True)(x)
    with FlopCounterMode(display=False):
        assert serves(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        look(x)
    with forward_ad.dual_level():
        seen.append(serves(forward_ad.make_dual(x, x)))
        with pytest.raises(RuntimeError, match="Nested"), forward_ad.dual_level():
            pass
    assert seen == [False] * 7


def test_the_engine_carries_a_python_error_out_of_our_backward(native, monkeypatch):
    def fails(*_):
        raise KeyError("ours")

    loc = torch.zeros(2, requires_grad=True)
    loss = tr.Normal(loc, 1.0).log_prob(torch.ones(2)).sum()
    monkeypatch.setattr("torchreparam._ops.formulas.normal.OPS.log_prob.formula", fails)
    with pytest.raises(KeyError, match="ours"):
        torch.autograd.grad(loss, loc, create_graph=True)
