"""Categorical's values and gradients, against torch in float64."""

import math

import pytest
import torch
from devices import seeded_generator
from torch.autograd import gradcheck, gradgradcheck

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")

INF, NAN = math.inf, math.nan
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
FORMS = ["logits", "probs"]
# Both sides of a vector, of the short rows' limit, of a tile, and of splitting a row over threads.
CLASSES = [1, 2, 7, 18, 64, 65, 512, 513, 1500, 70_001]


def parameter(form, shape, dtype=torch.float64):
    entries = torch.randn(shape, dtype=torch.float64)
    return (2 * entries if form == "logits" else entries.exp()).to(dtype).requires_grad_()


def reference(form, tensor, value):
    """The log-prob and the entropy in float64."""
    wide = tensor.double()
    logs = wide.log_softmax(-1) if form == "logits" else (wide / wide.sum(-1, keepdim=True)).log()
    shape = torch.broadcast_shapes(value.shape, logs.shape[:-1])
    picked = logs.expand(*shape, -1).gather(-1, value.expand(shape).unsqueeze(-1)).squeeze(-1)
    if form == "probs" and tensor.dtype == torch.float16:
        picked = picked.clamp(min=math.log(2**-10))
    return picked, -(logs.exp() * logs).sum(-1)


def assert_close(actual, expected, dtype):
    """Within one rounding to `dtype`, and 16 of the working dtype's on the largest entry."""
    assert actual.dtype == dtype
    limits, working = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    scale = max(1, expected.abs().max().item()) if expected.numel() else 1
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=limits.eps, atol=16 * working.eps * scale
    )


def step(form, tensor, value, upstream=None):
    outputs = tr.Categorical(**{form: tensor}).log_prob_and_entropy(value)
    upstream = upstream or [torch.ones_like(each) for each in outputs]
    return *outputs, *torch.autograd.grad(outputs, tensor, upstream)


@pytest.mark.parametrize("draws", [(), (3,), (20,)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_match_float64(form, dtype, draws):
    for classes in CLASSES:
        batch = (37,) if classes < 2000 else (2,)
        tensor, value = (
            parameter(form, (*batch, classes), dtype),
            torch.randint(classes, draws + batch),
        )
        upstream = [torch.randn(value.shape).to(dtype), torch.randn(batch).to(dtype)]
        expected = reference(form, tensor, value)
        expected += torch.autograd.grad(expected, tensor, [each.double() for each in upstream])
        for ours, theirs in zip(step(form, tensor, value, upstream), expected, strict=True):
            assert_close(ours, theirs, dtype)


@pytest.mark.parametrize("classes", [5, 70])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("method", ["log_prob", "entropy", "both", "sample_and_log_prob"])
def test_derivatives_of_any_order_and_mode(method, form, classes):
    value = torch.randint(classes, (3, 2))

    def function(tensor):
        dist = tr.Categorical(**{form: tensor})
        if method == "sample_and_log_prob":
            return dist.sample_and_log_prob((3,), generator=seeded_generator(1))[1]
        if method == "both":
            return dist.log_prob_and_entropy(value)
        return dist.entropy() if method == "entropy" else dist.log_prob(value)

    inputs = (parameter(form, (2, classes)),)
    constant = method != "sample_and_log_prob"  # forward mode draws from torch's stream
    assert gradcheck(
        function, inputs, check_batched_grad=True, check_forward_ad=constant, fast_mode=classes > 5
    )
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("batch", "value_shape"),
    [
        ((), ()),
        ((), (5, 2)),
        ((3,), ()),
        ((3,), (4, 1)),
        ((3, 1), (3, 4)),
        ((1,), (6,)),
        ((2, 1, 3), (5, 1, 4, 3)),
        ((0,), (2, 0)),
        ((3,), (0, 3)),
        ((0, 1), (0, 2)),
    ],
)
@pytest.mark.parametrize("classes", [6, 100])
def test_values_broadcast_with_the_batch(batch, value_shape, classes):
    logits, value = parameter("logits", (*batch, classes)), torch.randint(classes, value_shape)
    expected = reference("logits", logits, value)
    expected += torch.autograd.grad(sum(each.sum() for each in expected), logits)
    for ours, theirs in zip(step("logits", logits, value), expected, strict=True):
        assert_close(ours, theirs, torch.float64)


LAYOUTS = {
    "all but the last position": lambda x: torch.cat([x, x[:, :1]], 1)[:, :-1],
    "a chunk": lambda x: torch.cat([x, x], -1).chunk(2, -1)[1],
    "transposed": lambda x: x.permute(2, 0, 1).contiguous().permute(1, 2, 0),
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda x: torch.cat([x.new_ones(1), x.flatten()])[1:].view(x.shape),
    "expanded rows": lambda x: x[:, :1].expand(x.shape),
    "expanded classes": lambda x: x[..., :1].expand(x.shape),
    "lazily negated": torch._neg_view,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("classes", [3, 16, 600])
def test_strides_change_nothing(layout, dtype, classes):
    odd = LAYOUTS[layout](torch.randn(5, 11, classes, dtype=dtype)).requires_grad_()
    results = []
    for logits in (odd, odd.detach().resolve_neg().contiguous().requires_grad_()):
        torch.manual_seed(1)
        value = tr.Categorical(logits=logits).sample((2,))
        results.append((value, *step("logits", logits, value.mT.contiguous().mT)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("form", "row", "index", "log_prob", "gradient"),
    [
        ("probs", [1, 1e-12], 1, -27.63102, [-1, 1e12]),
        ("probs", [1, 0], 1, -43.66827, [0, 0]),
        ("probs", [0.25, 0.75], 0, math.log(0.25), [3, -1]),
        ("probs", [3e38, 3e38], 0, -math.log(2), [1 / 6e38, -1 / 6e38]),
        ("probs", [2**-100, 3 * 2**-100], 0, math.log(0.25), [0.75 * 2**100, -0.25 * 2**100]),
        ("logits", [1e7, 1e7 + 1], 1, -0.3132617, [-0.2689414, 0.2689414]),
        ("logits", [3e38, -3e38], 0, 0, [0, 0]),
        ("logits", [0, -INF], 1, -INF, [-1, 1]),
    ],
)
@pytest.mark.parametrize("padding", [0, 1000])
def test_extreme_rows(form, row, index, log_prob, gradient, padding):
    masked = [-INF if form == "logits" else 0] * padding
    tensor = torch.tensor(masked + row, dtype=torch.float32, requires_grad=True)
    found = tr.Categorical(**{form: tensor}).log_prob(torch.tensor(padding + index))
    found.backward()
    assert found.item() == pytest.approx(log_prob, rel=1e-6)
    assert tensor.grad[padding:].tolist() == pytest.approx(gradient, rel=1e-5, abs=1e-44)
    assert tensor.grad.isfinite().all()


@pytest.mark.parametrize("padding", [0, 1000])
def test_a_nearly_certain_class_keeps_its_log_prob(padding):
    dist = tr.Categorical(logits=torch.tensor([0.0] + [-20.0] * (1 + padding)))
    expected = -math.log1p((1 + padding) * math.exp(-20))
    assert dist.log_prob(torch.tensor(0)).item() == pytest.approx(expected, rel=1e-5)


def test_subnormal_weights_are_weights():
    dist = tr.Categorical(torch.tensor([1.0, 3.0]) * 2**-140)
    assert dist.log_prob(torch.tensor(0)).item() == pytest.approx(math.log(0.25), rel=1e-6)
    assert dist.entropy().item() == pytest.approx(0.5623351, rel=1e-6)


@pytest.mark.parametrize(
    ("dtype", "floor"),
    [(torch.float16, 2**-10), (torch.bfloat16, 2**-63), (torch.float64, 2**-511)],
)
def test_the_floor_of_a_probability_follows_the_dtype(dtype, floor):
    dist = tr.Categorical(torch.tensor([1, 0], dtype=dtype))
    expected = torch.tensor(math.log(floor), dtype=dtype)
    torch.testing.assert_close(dist.log_prob(torch.tensor(1)), expected)
    torch.testing.assert_close(dist.logits[1], expected)


@pytest.mark.parametrize("mask", [-INF, -1e30, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("padding", [1, 1000])
def test_a_masked_class_adds_nothing_to_the_entropy(mask, padding):
    logits = torch.tensor([1, 0] + [mask] * padding, requires_grad=True)
    entropy = tr.Categorical(logits=logits).entropy()
    assert entropy.item() == pytest.approx(0.5822031)
    for create_graph in (False, True):
        (gradient,) = torch.autograd.grad(
            2 * entropy, logits, create_graph=create_graph, retain_graph=True
        )
        assert gradient.tolist() == pytest.approx([-0.393224, 0.393224] + [0] * padding, abs=1e-6)
    assert torch.autograd.grad(gradient[0], logits)[0].isfinite().all()


@pytest.mark.parametrize("padding", [1, 1000])
def test_a_zero_weight_has_the_gradient_of_the_floored_formula(padding):
    weights = torch.tensor([2.0, 1.0] + [0.0] * padding, requires_grad=True)
    probs = weights.double() / weights.double().sum()
    expected = -(probs * probs.clamp(min=2**-63).log()).sum()
    entropy = tr.Categorical(weights).entropy()
    assert_close(entropy, expected, torch.float32)
    assert_close(*(torch.autograd.grad(x, weights)[0] for x in (entropy, expected)), torch.float32)


def test_bfloat16_over_a_vocabulary_is_rounded_once():
    logits = torch.randn(4, 128_256).bfloat16()
    logits[:, 5] = 9.25
    expected = logits.double().log_softmax(-1)[:, 5]
    assert torch.equal(tr.Categorical(logits=logits).log_prob(torch.tensor(5)), expected.bfloat16())


@pytest.mark.not_emulated
def test_the_gradient_of_many_draws_keeps_its_digits():
    logits = torch.tensor([0.0, 1.0], requires_grad=True)
    value = torch.zeros((), dtype=torch.long).expand(5_000_000)
    log_prob = tr.Categorical(logits=logits, validate_args=False).log_prob(value)
    log_prob.backward(torch.tensor(0.1).expand(value.shape))
    expected = 500_000 / (1 + math.exp(-1))
    assert logits.grad.tolist() == pytest.approx([expected, -expected], rel=1e-6)


def test_many_draws_from_one_row_need_no_table_of_both():
    # Their product would be 4 TB.
    logits = torch.zeros(1, 1, 10**6, requires_grad=True)
    tr.Categorical(logits=logits).log_prob(torch.arange(10**6).view(1, 1000, 1000)).sum().backward()
    assert logits.grad.abs().max() < 1e-5


@pytest.mark.parametrize("classes", [3, 700])
@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.device_assert
def test_bad_input_is_an_error_whatever_validation_says(classes, validate):
    error = ValueError if validate else RuntimeError
    for index in (-1, classes, 2**40, NAN, INF):
        with pytest.raises(error, match="value"):
            tr.Categorical(torch.ones(classes), validate_args=validate).log_prob(
                torch.tensor(index)
            )
    for form, fill, last in [
        ("probs", 0, 0),
        ("probs", 1, NAN),
        ("probs", 0, NAN),
        ("probs", 1, INF),
        ("probs", 1, -1e-3),
        ("probs", -1, -1),
        ("logits", -INF, -INF),
        ("logits", 0, NAN),
        ("logits", -INF, NAN),
        ("logits", 0, INF),
    ]:
        tensor = torch.ones(9, classes)
        tensor[8], tensor[8, -1] = fill, last
        for draws in (1, 20):
            with pytest.raises(error, match=form):
                tr.Categorical(**{form: tensor}, validate_args=validate).sample((draws,))


@pytest.mark.parametrize("classes", [3, 700])
@pytest.mark.device_assert
def test_without_validation_a_row_with_no_mass_gives_nan_and_a_negative_weight_an_error(classes):
    for form, fill in [("probs", 0), ("probs", NAN), ("logits", -INF), ("logits", NAN)]:
        tensor = torch.ones(2, classes)
        tensor[1] = fill
        dist = tr.Categorical(**{form: tensor}, validate_args=False)
        for result in dist.log_prob_and_entropy(torch.tensor(0)):
            assert result.isnan().tolist() == [False, True]
    dist = tr.Categorical(torch.linspace(-0.1, 1, classes), validate_args=False)
    for call in (dist.entropy, lambda: dist.log_prob(torch.tensor(1)), lambda: dist.probs):
        with pytest.raises(RuntimeError, match="negative"):
            call()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: tr.Categorical(), ValueError, "Either"),
        (lambda _: tr.Categorical(torch.ones(2), torch.ones(2)), ValueError, "Either"),
        (lambda _: tr.Categorical(torch.tensor(1.0)), ValueError, "probs"),
        (lambda _: tr.Categorical(logits=torch.ones(2, 0)), ValueError, "logits"),
        (lambda _: tr.Categorical([0.5, 0.5]), TypeError, "probs"),
        (lambda _: tr.Categorical(torch.ones(2, dtype=torch.cfloat)), TypeError, "probs"),
        (lambda dist: dist.log_prob(1), ValueError, "value"),
        (lambda dist: dist.log_prob(torch.zeros(3)), RuntimeError, "value"),
        (lambda dist: dist.log_prob(torch.zeros(2, device="meta")), RuntimeError, "device"),
        (lambda dist: dist.sample((-1,)), RuntimeError, "sample_shape"),
        (lambda dist: dist.sample(3), TypeError, "sample_shape"),
        (lambda dist: dist.sample(generator=1), TypeError, "generator"),
        (lambda dist: dist.sample((2**50,)), RuntimeError, "allocate"),
        (lambda dist: dist.sample((2**40, 2**40)), RuntimeError, "allocate|overflow"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(tr.Categorical(torch.ones(2, 4), validate_args=False))
