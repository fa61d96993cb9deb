"""Eager plain torch, whose gradients are by hand, against the formulas under autograd.

Each test runs as on a CPU, which may look at values, and as on a GPU, which may not.
"""

import gc
import itertools
import math
import weakref
from contextlib import nullcontext

import pytest
import torch
from form_table import FORMS
from op_table import ROWS
from torch._dynamo import compiled_autograd
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import torchreparam as tr
from benchmarks.cliffs.op import make_inputs
from benchmarks.cliffs.ops import OPS as STEPS
from torchreparam._ops.engine import by_hand
from torchreparam._ops.engine.elementwise import OPS
from torchreparam._ops.formulas import location_scale
from torchreparam._ops.rows import categorical_kl, counts

INF, NAN = math.inf, math.nan
BY_HAND = [row for row in ROWS if row.name in {op.name for op in OPS if op.by_hand}]
DTYPES = [torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def plain(fresh_globals):
    torch.distributions.Distribution.set_default_validate_args(False)
    with tr.use_backend("torch"):
        yield


@pytest.fixture(params=["looks", "blind"])
def sight(request, monkeypatch):
    monkeypatch.setattr(by_hand, "_FEW", 0)
    if request.param == "blind":
        for module in (by_hand, location_scale, categorical_kl, counts):
            monkeypatch.setattr(module, "can_look", lambda tensor: False)


def step(call, arguments, upstream=None):
    torch.manual_seed(1)
    arguments = [each.clone().requires_grad_() for each in arguments]
    outputs = call(*arguments)
    used = [each for each in outputs if each.requires_grad]
    upstream = [torch.ones_like(each) if upstream is None else upstream(each) for each in used]
    return *outputs, *torch.autograd.grad(used, arguments, upstream, materialize_grads=True)


def by_formula(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(by_hand, "_are_ordinary", lambda tensors: False)
        return step(*arguments)


def every_other(output):
    return (torch.arange(output.numel()) % 2).to(output).view(output.shape)


@pytest.mark.parametrize("row", BY_HAND, ids=lambda row: row.name)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_agrees_with_the_formula_in_every_form(sight, monkeypatch, row, dtype):
    for form in FORMS:
        arguments = row.arguments(form, [(5, 7), (7,), (5, 1)], dtype)
        bounds = arguments[2:] if row.family.name == "tanh_normal" else []

        def call(*given, form=form, bounds=bounds):
            return row.ours(form, (2,), *given, *bounds)

        given = call, arguments[: len(arguments) - len(bounds)], every_other
        found, expected = step(*given), by_formula(monkeypatch, *given)
        assert_close(found, expected, rtol=200 * torch.finfo(dtype).eps, atol=1e-5)
        if row.draws:
            outputs = 1 if row.op == "rsample" else 2
            assert all(map(torch.equal, found[:outputs], expected[:outputs]))


def test_a_squashed_draw_between_huge_bounds():
    q = tr.TanhNormal(torch.tensor([-3.0, 0.0, 3.0]), 1e-3, low=0.0, high=3e38)
    expected = 3e38 * torch.tensor([-6.0, 0.0, 6.0]).sigmoid()
    assert_close(q.rsample_and_log_prob()[0], expected, rtol=0.02, atol=0)


def extremes(dtype):
    info = torch.finfo(dtype)
    sizes = [info.tiny * 64, info.tiny**0.6, 1.0, 1 + info.eps, 1.3, info.max**0.6, info.max / 1.5]
    return [0.0, 1.0, -info.max / 1.5, info.max / 1.5, INF], [0.0, *sizes, INF, NAN]


@pytest.mark.parametrize("form", ["scale", "log_scale"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("op", ["log_prob", "kl"])
def test_it_agrees_with_the_kernels_at_the_extremes(sight, op, dtype, form):
    def call(a, b, *scales):
        q = tr.Normal(b, **{form: scales[0]})
        return [
            tr.kl_divergence(tr.Normal(a, **{form: scales[1]}), q) if scales[1:] else q.log_prob(a)
        ]

    locs, scales = extremes(dtype)
    cases = itertools.product(locs, locs, *[scales] * (2 if op == "kl" else 1))
    a, b, *scales = torch.tensor([*cases], dtype=dtype).unbind(1)
    arguments = [a, b, *(each if form == "scale" else each.log() for each in scales)]
    found = step(call, arguments)
    with tr.use_backend("native"):
        expected = step(call, arguments)
    info = torch.finfo(dtype)
    # The kernels' gradient of a KL to a q of infinite scale is NaN, and ours may be its limit.
    has_slope = scales[0].isfinite() | (op != "kl")
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        ours, theirs = (each[has_slope] if at else each for each in (ours, theirs))
        assert_close(ours, theirs, rtol=1024 * info.eps, atol=info.tiny, equal_nan=True)
    assert not any(each.any() for each in step(call, arguments, torch.zeros_like)[1:])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kl_of_close_log_scales_keeps_its_digits(dtype):
    x = torch.logspace(-18, -2, 33, dtype=torch.float64).to(dtype)
    x = torch.cat([x, -x])
    found = tr.kl_divergence(tr.Normal(0.0, log_scale=x), tr.Normal(0.0, log_scale=x * 0))
    exact = sum((2 * x.double()) ** power / math.factorial(power) for power in range(2, 12)) / 2
    assert_close(found, exact.to(dtype), rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_gradient_of_a_kl_to_an_infinite_scale_is_its_limit(dtype):
    def call(*given):
        return [tr.kl_divergence(tr.Normal(*given[:2]), tr.Normal(*given[2:]))]

    found = step(call, torch.tensor([1, 2, 0, INF], dtype=dtype))
    assert [each.item() for each in found] == [INF, 0, -0.5, 0, 0]


ROW_CALLS = {
    "scores": lambda p, _: tr.Categorical(logits=p).log_prob_and_entropy(torch.tensor([[0], [2]])),
    "kl": lambda p, q: [tr.kl_divergence(tr.Categorical(logits=p), tr.Categorical(logits=q))],
    "counts": lambda p, _: [tr.Multinomial(logits=p).log_prob(torch.tensor([3.0, 0, 2]))],
    "many counts": lambda p, _: [tr.Multinomial(logits=p).log_prob(torch.tensor([3e7, 0, 2e7]))],
    "negative counts": lambda p, _: [tr.Multinomial(logits=p).log_prob(torch.tensor([1, -1, 2]))],
}
ORDINARY_ROWS = [[0.3, -1, 2], [0, 0, 0], [40, 0, -200], [1e30, 1e30, 1e30]]
MASKED_ROWS = [[0, -INF, 1], [-INF, 1, 2], [3e38, -3e38, 1e38]]


@pytest.mark.parametrize("name", ROW_CALLS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rows", [ORDINARY_ROWS, ORDINARY_ROWS + MASKED_ROWS], ids=len)
def test_rows_agree_with_the_formula(sight, monkeypatch, name, dtype, rows):
    pairs = torch.tensor([*itertools.product(rows, rows)], dtype=dtype).unbind(1)
    assert_close(step(ROW_CALLS[name], pairs), by_formula(monkeypatch, ROW_CALLS[name], pairs))


@pytest.mark.parametrize("name", ROW_CALLS)
def test_a_row_that_is_left_out_has_no_gradient(sight, name):
    rows = torch.tensor([[-INF] * 3, [NAN, 0, 0], [INF, 0, 0], *MASKED_ROWS])
    assert not any(
        each.any() for each in step(ROW_CALLS[name], [rows, rows], torch.zeros_like)[-2:]
    )


EDITED_CALLS = {
    "log_prob": lambda D, a, b: D.Normal(a, 0.5).log_prob(b),
    "kl": lambda D, a, b: D.kl_divergence(D.Normal(a, b), D.Normal(b, a)),
    "entropy": lambda D, a, b: D.Categorical(logits=a).entropy() * b.sum(),
    "rows' kl": lambda D, a, b: D.kl_divergence(D.Categorical(logits=a), D.Categorical(logits=b)),
    "counts": lambda D, a, b: D.Multinomial(logits=a).log_prob(a.new_ones(3)) * b.sum(),
}


@pytest.mark.parametrize("name", EDITED_CALLS)
@pytest.mark.parametrize("saving", ["plain", "offloaded", "checkpoint"])
def test_an_edit_before_backward_changes_no_derivative(name, saving):
    leaf = torch.tensor([[0.5, 1, 2], [1.5, 0.7, 0.9]], dtype=torch.float64, requires_grad=True)

    def loss(x):
        a, b = x[0] * 2, x[1] * 2
        score = EDITED_CALLS[name](tr, a, b)
        a.mul_(3), b.add_(1)
        return score.sin().sum()

    def derivatives(total):
        (first,) = torch.autograd.grad(total, leaf, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), leaf)

    with torch.autograd.graph.save_on_cpu() if saving == "offloaded" else nullcontext():
        ours = checkpoint(loss, leaf, use_reentrant=False) if saving == "checkpoint" else loss(leaf)
    theirs = EDITED_CALLS[name](torch.distributions, *(leaf * 2)).sin().sum()
    assert_close(derivatives(ours), derivatives(theirs))


def test_a_constant_scale_may_be_annealed_before_backward():
    loc, scale = torch.zeros(3, requires_grad=True), torch.full((3,), 2.0)
    value, log_prob = tr.Normal(loc, scale).rsample_and_log_prob()
    scale.mul_(0.9)
    assert torch.autograd.grad((value + log_prob).sum(), loc)[0].tolist() == [1] * 3


def test_the_graph_does_not_hold_the_inputs():
    value, loc = torch.ones(3), torch.zeros(3, requires_grad=True)
    loss, alive = tr.Normal(loc, 1.0).log_prob(value).sum(), weakref.ref(value)
    del value
    gc.collect()
    assert alive() is None and torch.autograd.grad(loss, loc)[0].tolist() == [1] * 3


def test_a_second_derivative_under_a_checkpoint():
    loc = torch.zeros(3, requires_grad=True)
    score = checkpoint(
        lambda x: tr.Normal(x, 0.5).log_prob(torch.ones(3)).sum(), loc, use_reentrant=False
    )
    (first,) = torch.autograd.grad(score, loc, create_graph=True)
    assert torch.autograd.grad(first.sum(), loc)[0].tolist() == [-4] * 3


def test_a_checkpoint_may_hold_a_large_inference_tensor():
    with torch.inference_mode():
        teacher = torch.zeros(300, 300)

    def loss(x):
        return tr.kl_divergence(tr.Categorical(logits=teacher), tr.Categorical(logits=x)).sum()

    student = torch.randn(300, 300, requires_grad=True)
    checkpoint(loss, student, use_reentrant=False).backward()
    assert_close(student.grad, student.softmax(-1) - 1 / 300)


def test_compiled_autograd_takes_it_in_one_graph():
    loc = torch.zeros(5000, requires_grad=True)
    value, log_prob = tr.Normal(loc, log_scale=loc * 0).rsample_and_log_prob()
    loss = (tr.Normal(0.0, 1.0).log_prob(value) - log_prob).sum()
    torch.compiler.reset()
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    assert_close(loc.grad, -value.detach())


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += not function.is_view and function is not torch.ops.aten.promote_types.default
        return function(*arguments, **(options or {}))


# On a CPU and on the meta device, which takes a GPU's way and refuses any read-back.
MOST_CALLS = {
    "rsample": (4, 4),
    "log_prob": (24, 26),
    "both": (20, 20),
    "kl": (39, 40),
    "squashed": (61, 59),
    "categorical": (45, 49),
    "categorical_kl": (34, 46),
    "permutation": (68, 147),
    "counts": (120, 97),
}


@pytest.mark.parametrize("name", MOST_CALLS)
def test_the_aten_calls_of_a_step(name):
    for device, most in zip(("cpu", "meta"), MOST_CALLS[name], strict=True):
        inputs = make_inputs(STEPS[name], 10_000, torch.float32, "contiguous")
        inputs = [each.detach().to(device).requires_grad_() for each in inputs]
        upstream = [torch.ones_like(each) for each in STEPS[name].ours(*inputs)]
        with Calls() as calls:
            torch.autograd.grad(STEPS[name].ours(*inputs), inputs, upstream)
        assert calls.count <= most
