"""The KL of two Categoricals, against torch in float64."""

import itertools
import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.distributions import Categorical as TorchCategorical
from torch.distributions import kl_divergence

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
MASKED = {"logits": -INF, "probs": 0.0}
each_pair_of_forms = pytest.mark.parametrize(
    "forms", list(itertools.product(MASKED, repeat=2)), ids="-".join
)
short_and_long = pytest.mark.parametrize("classes", [5, 67])


def parameter(form, shape, dtype=torch.float64):
    entries = torch.randn(shape, dtype=torch.float64)
    return (entries if form == "logits" else entries.exp()).to(dtype)


def kl(forms, p, q, families=(tr.Categorical, tr.Categorical)):
    sides = zip(families, forms, (p, q), strict=True)
    return kl_divergence(*(cls(**{form: x}, validate_args=False) for cls, form, x in sides))


def step(forms, p, q, upstream=None, **options):
    p, q = p.detach().requires_grad_(), q.detach().requires_grad_()
    value = kl(forms, p, q, **options)
    upstream = torch.ones_like(value) if upstream is None else upstream.to(value.dtype)
    return value, *torch.autograd.grad(value, (p, q), upstream)


def assert_matches_torch(forms, p, q):
    """Within one rounding of each result, and 32 of the working dtype's on its largest entry."""
    dtype = torch.promote_types(p.dtype, q.dtype)
    upstream = torch.randn(torch.broadcast_shapes(p.shape, q.shape)[:-1]).to(dtype)
    expected = step(forms, p.double(), q.double(), upstream, families=[TorchCategorical] * 2)
    working = torch.finfo(torch.promote_types(dtype, torch.float32))
    for ours, theirs, own in zip(
        step(forms, p, q, upstream), expected, (dtype, p.dtype, q.dtype), strict=True
    ):
        assert ours.dtype == own
        scale = max(1, theirs.abs().max().item()) if theirs.numel() else 1
        torch.testing.assert_close(
            ours, theirs.to(own), rtol=torch.finfo(own).eps, atol=32 * working.eps * scale
        )


@pytest.mark.parametrize("dtype", DTYPES)
@each_pair_of_forms
def test_values_and_gradients_match_float64(forms, dtype):
    shapes = itertools.product([1, 8, 25], [1, 2, 7, 18, 64, 65, 511, 512, 513, 1028])
    for shape in [*shapes, (2, 70_001)]:
        assert_matches_torch(forms, *(parameter(form, shape, dtype) for form in forms))


@pytest.mark.parametrize("classes", [1, 3, 18, 72, 515])
@each_pair_of_forms
def test_batch_shapes_broadcast(forms, classes):
    batches = [((), (37,)), ((3, 1), (11,)), ((2, 1, 5), (2, 4, 5)), ((1,), ()), ((0,), ())]
    for pair, dtype in itertools.product(batches, [torch.float32, torch.bfloat16]):
        for order in (pair, pair[::-1]):
            sides = zip(forms, order, strict=True)
            assert_matches_torch(forms, *(parameter(f, (*b, classes), dtype) for f, b in sides))


@short_and_long
def test_dtypes_promote(classes):
    for dtypes in itertools.permutations(DTYPES, 2):
        sides = (parameter("logits", (9, classes), dtype) for dtype in dtypes)
        assert_matches_torch(("logits", "logits"), *sides)


@pytest.mark.parametrize("prior", [False, True])
@pytest.mark.parametrize("shape", [(3001, 18), (41, 1025), (3, 70_001)])
def test_neither_threads_nor_strides_change_the_bits(backend, shape, prior):
    if backend == "torch":
        pytest.skip("torch's sums depend on both")
    forms = ("logits", "probs")
    p = parameter("logits", shape, torch.float32)
    q = parameter("probs", shape[prior:], torch.float32)
    torch.set_num_threads(1)
    expected = step(forms, p, q)
    for threads in (2, 7):
        torch.set_num_threads(threads)
        found = step(forms, p.t().contiguous().t(), torch.stack([q, q * NAN], -1)[..., 0])
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@short_and_long
@each_pair_of_forms
def test_first_and_second_derivatives(forms, classes):
    inputs = [parameter(forms[0], (2, classes)), parameter(forms[1], (classes,))]
    inputs = [each.requires_grad_() for each in inputs]
    assert gradcheck(
        lambda *x: kl(forms, *x), inputs, check_forward_ad=True, check_batched_grad=True
    )
    assert gradgradcheck(lambda *x: kl(forms, *x), inputs, fast_mode=True)


@pytest.mark.parametrize("side", [0, 1])
@short_and_long
def test_one_side_may_be_constant(classes, side):
    forms, inputs = ("logits", "logits"), [torch.randn(9, classes), torch.randn(9, classes)]
    expected = step(forms, *inputs)[1 + side]
    inputs[side].requires_grad_()
    value = kl(forms, *inputs)
    value += 1  # the result is the caller's to edit
    value.sum().backward()
    torch.testing.assert_close(inputs[side].grad, expected, rtol=0, atol=0)


def test_a_class_masked_on_both_sides():
    p, q = torch.tensor([1, 0, -INF]), torch.tensor([0, 0, -INF])
    expected = [0.1109441, [0.196612, -0.196612, 0], [-0.231059, 0.231059, 0]]
    for ours, right in zip(step(("logits", "logits"), p, q), expected, strict=True):
        torch.testing.assert_close(ours, torch.tensor(right), rtol=0, atol=1e-6)


@pytest.mark.parametrize("classes", [5, 1100])
@each_pair_of_forms
def test_classes_masked_in_p_put_no_nan_in_any_derivative(forms, classes):
    p, q = (parameter(form, (3, classes)) for form in forms)
    p[:, :-3], q[1:, :-3] = MASKED[forms[0]], MASKED[forms[1]]
    value, *gradients = step(forms, p, q)
    torch.testing.assert_close(value, kl(forms, p, q, [TorchCategorical] * 2))
    alone = step(forms, p[1:, -3:], q[1:, -3:])[1:]
    torch.testing.assert_close([each[1:, -3:] for each in gradients], alone)
    inputs = p.requires_grad_(), q.requires_grad_()
    first = torch.autograd.grad(kl(forms, *inputs).sum(), inputs, create_graph=True)
    torch.testing.assert_close(first, gradients)
    second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
    assert all(each.isfinite().all() for each in second)


@short_and_long
@each_pair_of_forms
def test_a_class_masked_in_q_alone_gives_a_constant_inf(forms, classes):
    p, q = (parameter(form, (2, classes), torch.float32) for form in forms)
    q[0, 1] = MASKED[forms[1]]
    value, *gradients = step(forms, p, q)
    assert value[0] == INF
    assert not any(each[0].any() for each in gradients)
    torch.testing.assert_close([each[1] for each in (value, *gradients)], step(forms, p[1], q[1]))


@short_and_long
def test_rare_weights_stop_at_the_floor(classes):
    p, q = torch.zeros(classes), torch.zeros(classes)
    p[:3], q[:3] = torch.tensor([0.5, 0.5, 1e-30]), torch.tensor([1, 1e-30, 1e-30])
    value, of_p, of_q = step(("probs", "probs"), p, q)
    assert value.item() == pytest.approx(30.5 * math.log(2))
    half_gap = 31.5 * math.log(2)
    torch.testing.assert_close(of_p[:3], torch.tensor([-half_gap, half_gap, -value.item() - 1]))
    torch.testing.assert_close(of_q[:3], torch.tensor([0, 0.5, 0.5]))


@pytest.mark.parametrize(
    ("p", "q", "right"),
    [([0.0, 0.0], [0.0, -200.0], 100 - math.log(2)), ([1e7, 1e7 + 1], [-1e7, -1e7], 0.1109441)],
)
def test_extreme_logits(p, q, right):
    value = kl(("logits", "logits"), torch.tensor(p), torch.tensor(q))
    assert value.item() == pytest.approx(right, rel=1e-6, abs=2e-7)


@pytest.mark.parametrize("side", [0, 1])
@short_and_long
@each_pair_of_forms
def test_an_invalid_row_gives_nan(forms, classes, side):
    inputs = [parameter(form, (4, classes)) for form in forms]
    inputs[side][0], inputs[side][1, 2], inputs[side][2, 2] = MASKED[forms[side]], NAN, INF
    assert kl(forms, *inputs).isnan().tolist() == [True, True, True, False]


@pytest.mark.parametrize(
    ("p", "q", "message"),
    [
        (torch.ones(3), torch.ones(4), "same number of classes"),
        (torch.ones(2, 3), torch.ones(4, 3), "broadcast"),
        (torch.tensor([2.0, -1.0]), torch.ones(2), "negative weight"),
        (torch.ones(70), torch.arange(-1.0, 69), "negative weight"),
    ],
)
@pytest.mark.device_assert
def test_bad_input_is_a_clear_error(p, q, message):
    with pytest.raises(RuntimeError, match=message):
        kl(("probs", "probs"), p, q)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("theirs", [0, 1])
@each_pair_of_forms
def test_either_side_may_be_torchs(forms, theirs):
    inputs = [parameter(form, (3, 4)) for form in forms]
    for form, each in zip(forms, inputs, strict=True):
        each[:, 0] = MASKED[form]
    families = [tr.Categorical, tr.Categorical]
    families[theirs] = TorchCategorical
    torch.testing.assert_close(step(forms, *inputs, families=families), step(forms, *inputs))


def test_an_expanded_distribution_keeps_its_batch_shape_and_its_mask():
    p = tr.Categorical(torch.tensor([0.5, 0.5]))
    assert kl_divergence(p.expand((2, 3)), p).tolist() == [[0] * 3] * 2
    q = TorchCategorical(torch.tensor([1.0, 0.0]))
    q.entropy()  # makes its logits
    assert kl_divergence(p, q.expand((2,))).tolist() == [INF, INF]


def test_it_compiles_as_one_graph():
    p, q = tr.Categorical(logits=torch.randn(3, 4)), TorchCategorical(logits=torch.randn(4))
    expected = kl_divergence(p, q)
    compiled = torch.compile(lambda: kl_divergence(p, q), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(), expected)
