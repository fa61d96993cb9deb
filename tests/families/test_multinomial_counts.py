"""The Multinomial distribution, against SciPy, mpmath and torch in float64."""

import math
import pickle
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch
from devices import seeded_generator
from scipy import stats
from torch import distributions
from torch.autograd import gradcheck, gradgradcheck

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMS = ["logits", "probs"]


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_is_binomial(counts, total, prob):
    """A chi-square test over up to 60 bins of about equal probability."""
    law = stats.binom(total, prob)
    quantiles = stats.norm.ppf(np.linspace(0.001, 0.999, 60))
    edges = np.unique(np.floor(law.mean() + law.std() * quantiles).clip(0, total - 1))
    expected = np.diff([0, *law.cdf(edges), 1]) * len(counts)
    seen = np.bincount(np.searchsorted(edges, counts.cpu().numpy()), minlength=len(expected))
    assert stats.chisquare(seen, expected).pvalue > 1e-4


# Inversion gives way to rejection at a mean of 10, and the rarer side changes at one half.
@pytest.mark.parametrize(
    ("total", "prob"),
    [
        (1, 0.3),
        (5, 0.5),
        (19, 0.5),
        (20, 0.5),
        (100, 0.0999),
        (100, 0.1001),
        (100, 0.8999),
        (100, 0.9001),
        (1000, 0.4999),
        (1000, 0.5001),
        (10**6, 0.3),
        (10**12, 9.9e-12),
        (10**12, 1.1e-11),
        (10**12, 0.25),
    ],
)
def test_counts_of_two_classes_are_binomial(total, prob):
    counts = tr.Multinomial(total, doubles([prob, 1 - prob])).sample((200_000,))
    assert (counts.sum(-1) == total).all()
    assert_is_binomial(counts[:, 0], total, prob)


@pytest.mark.parametrize("form", FORMS)
def test_the_joint_law_of_small_counts(form):
    probs = doubles([0.2, 0, 0.5, 0.3, 0])
    dist = tr.Multinomial(6, **{form: probs.log() if form == "logits" else probs})
    outcomes, seen = dist.sample((50_000,)).unique(dim=0, return_counts=True)
    assert len(outcomes) == 28
    expected = stats.multinomial(6, probs.cpu().numpy()).pmf(outcomes.cpu().numpy()) * 50_000
    assert stats.chisquare(seen.cpu().numpy(), expected).pvalue > 1e-4


def test_a_rare_class_after_a_common_one_gets_its_share():
    counts = tr.Multinomial(10**15, doubles([1, 1e-17, 1e-14])).sample((20_000,))
    assert counts[:, 1].mean().item() == pytest.approx(0.01, rel=0.3)
    assert_is_binomial(counts[:, 2], 10**15, 1e-14)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_of_many_classes_gets_its_share(dtype):
    logits = torch.rand(700, 2).to(dtype).T
    counts = tr.Multinomial(30_000, logits=logits).sample()
    assert counts.dtype == dtype
    expected = 30_000 * logits.double().softmax(-1)
    assert (
        stats.chisquare(counts.double().cpu().numpy(), expected.cpu().numpy(), axis=-1).pvalue
        > 1e-4
    ).all()


def test_a_count_for_each_row():
    totals, probs = torch.tensor([[3], [4], [0]]), torch.rand(2, 5, dtype=torch.float64)
    dist = tr.Multinomial(totals, probs)
    counts, log_prob = dist.sample_and_log_prob((7,))
    assert dist.batch_shape == (3, 2)
    assert torch.equal(counts.sum(-1), totals.expand(7, 3, 2).double())
    for row, total in enumerate([3, 4]):
        theirs = distributions.Multinomial(total, probs)
        torch.testing.assert_close(log_prob[:, row], theirs.log_prob(counts[:, row]))
        torch.testing.assert_close(dist.mean[row], theirs.mean)
        torch.testing.assert_close(dist.variance[row], theirs.variance)
        expected = stats.multinomial(total, theirs.probs.cpu().numpy()).entropy()
        torch.testing.assert_close(dist.entropy()[row], torch.tensor(expected))
    assert (log_prob[:, 2] == 0).all() and (dist.entropy()[2] == 0).all()
    with pytest.raises(ValueError, match="support"):
        dist.log_prob(torch.ones(5))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("value_dtype", [torch.float32, torch.float64, torch.int64])
def test_it_matches_torch_at_small_counts(form, value_dtype):
    tensor = torch.rand(2, 1, 4) + 0.1
    families = tr.Multinomial, distributions.Multinomial
    ours, theirs = (family(5, **{form: tensor}).expand((2, 3)) for family in families)
    value = theirs.sample((6,)).to(value_dtype)
    assert ours.sample((6,)).shape == value.shape
    assert (ours.event_shape, ours.param_shape) == (theirs.event_shape, theirs.param_shape)
    torch.testing.assert_close(ours.log_prob(value), theirs.log_prob(value), atol=1e-5, rtol=0)
    for name in ("mean", "variance", "logits", "probs"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
    expected = distributions.Multinomial(5, **{form: tensor}).entropy().expand(2, 3)
    torch.testing.assert_close(ours.entropy(), expected)


@pytest.mark.parametrize(
    ("probs", "counts"),
    [
        ([0.5, 0.5], [5e5, 5e5]),
        ([0.25, 0.75], [2**40 + 2**20, 3 * 2**40]),
        ([0.25, 0.5, 0.25], [23, 24, 25]),
        ([0.125, 0.875], [10**6, 3]),
        ([1, 2**-40], [2**40, 1]),
        ([1, 2**-20], [1, 0]),
    ],
)
@pytest.mark.parametrize(("dtype", "digits"), [(torch.float32, 2e-7), (torch.float64, 1e-10)])
def test_the_log_prob_keeps_its_digits(probs, counts, dtype, digits):
    with mpmath.workdps(50):
        total, mass = int(sum(counts)), mpmath.fsum(probs)
        expected = mpmath.loggamma(total + 1) + mpmath.fsum(
            x * mpmath.log(p / mass) - mpmath.loggamma(x + 1)
            for x, p in zip(counts, probs, strict=True)
        )
        gradient = [
            float(x / mpmath.mpf(p) - total / mass) for x, p in zip(counts, probs, strict=True)
        ]
    weights = torch.tensor(probs, dtype=dtype, requires_grad=True)
    found = tr.Multinomial(total, weights).log_prob(torch.tensor(counts, dtype=dtype))
    found.backward()
    assert found.item() == pytest.approx(float(expected), rel=digits)
    assert weights.grad.tolist() == pytest.approx(gradient, rel=digits, abs=total * 1e-15)


@pytest.mark.parametrize("form", ["logits", "probs"])
@pytest.mark.parametrize(("total", "lead"), [(100, 0), (100, 12), (10**6, 25), (10**6, 0)])
def test_counts_that_are_mostly_zero_keep_their_digits(form, total, lead):
    """With a `lead`, two classes have nearly all the mass, and the others' is what decides."""
    logits = torch.randn(3, 1100)
    logits[:, [5, 1099]] += lead
    given = (logits if form == "logits" else logits.softmax(-1)).requires_grad_()
    multinomial = tr.Multinomial(total, **{form: given})
    counts = multinomial.sample()
    found = multinomial.log_prob(counts)
    (gradient,) = torch.autograd.grad(found.sum(), given)

    wide = given.detach().double().requires_grad_()
    logs = wide.log_softmax(-1) if form == "logits" else (wide / wide.sum(-1, keepdim=True)).log()
    seen = counts.double()
    right = (seen * logs - (seen + 1).lgamma()).sum(-1) + math.lgamma(total + 1)
    torch.testing.assert_close(found.double(), right, rtol=1e-6, atol=0)
    (slope,) = torch.autograd.grad(right.sum(), wide)
    torch.testing.assert_close(gradient.double(), slope, rtol=4e-6, atol=1e-6 * slope.abs().max())


def test_rounded_counts_pass_validation_and_too_many_do_not():
    dist = tr.Multinomial(10**9 + 1, torch.rand(7))
    assert dist.log_prob(dist.sample((200,))).isfinite().all()
    with pytest.raises(ValueError, match="support"):
        tr.Multinomial(10**7, torch.ones(2)).log_prob(torch.tensor([5e6, 5e6 + 1]))


@pytest.mark.not_emulated
def test_it_compiles_to_one_graph():
    def step(logits):
        return tr.Multinomial(9, logits=logits, validate_args=True).sample_and_log_prob((2,))

    logits = torch.randn(3, 5, requires_grad=True)
    counts, log_prob = torch.compile(step, fullgraph=True, backend="aot_eager")(logits)
    assert (counts.sum(-1) == 9).all()
    torch.testing.assert_close(
        log_prob, distributions.Multinomial(9, logits=logits).log_prob(counts)
    )


def test_a_log_prob_that_overflows_is_minus_infinity_and_keeps_its_gradient():
    lowest = torch.finfo(torch.float64).min
    logits = torch.tensor([0, lowest], dtype=torch.float64, requires_grad=True)
    found = tr.Multinomial(2, logits=logits).log_prob(torch.tensor([0.0, 2.0]).double())
    assert found == -math.inf
    assert torch.autograd.grad(found, logits)[0].tolist() == [-2, 2]


def test_masked_classes():
    logits = torch.tensor([0, 0, -math.inf], requires_grad=True)
    dist = tr.Multinomial(2, logits=logits)
    log_prob = dist.log_prob(torch.tensor([[2.0, 0, 0], [1, 0, 1]]))
    assert log_prob.tolist() == pytest.approx([math.log(0.25), -math.inf])
    assert torch.autograd.grad(log_prob[0], logits, retain_graph=True)[0].tolist() == [1, -1, 0]
    assert torch.autograd.grad(log_prob[1], logits)[0].isfinite().all()
    assert dist.entropy().item() == pytest.approx(1.5 * math.log(2))
    assert torch.autograd.grad(dist.entropy(), logits)[0].isfinite().all()
    weights = torch.tensor([1.0, 0.0], requires_grad=True)
    floored = tr.Multinomial(2, weights).log_prob(torch.ones(2))
    assert torch.autograd.grad(floored, weights)[0].tolist() == [0, -1]
    assert floored.item() == pytest.approx(math.log(2) - 43.66827)


@pytest.mark.parametrize("form", FORMS)
def test_derivatives_reach_the_parameter_and_the_value(form):
    def function(tensor, value):
        dist = tr.Multinomial(5, **{form: tensor}, validate_args=False)
        return dist.log_prob(value), dist.entropy()

    inputs = (torch.rand(2, 3).double() + 0.1, doubles([[[1, 40, 3]], [[7, 2, 0.5]]]))
    inputs = [each.requires_grad_() for each in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("batch", "value_batch"),
    [((), ()), ((3,), (4, 3)), ((3, 1), (3, 2)), ((3,), (0, 1)), ((0,), ())],
)
@pytest.mark.parametrize("classes", [3, 600])
def test_the_gradient_at_constant_counts_is_torchs(form, batch, value_batch, classes):
    tensor = (torch.rand(classes, *batch).double() + 0.1).movedim(0, -1).requires_grad_()
    value = torch.randint(60, (*value_batch, classes)).double().mul(0.5).clamp(min=5).sub(5)
    upstream = torch.randn(torch.broadcast_shapes(batch, value_batch)).double()
    results = []
    # torch's inner Categorical follows the default, and can't validate an empty batch.
    distributions.Distribution.set_default_validate_args(False)
    for family in (tr.Multinomial, distributions.Multinomial):
        log_prob = family(1, **{form: tensor}).log_prob(value)
        first = torch.autograd.grad(log_prob, tensor, upstream, retain_graph=True)
        (again,) = torch.autograd.grad(log_prob, tensor, upstream, create_graph=True)
        results.append([log_prob, first, torch.autograd.grad(again.square().sum(), tensor)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    logits = torch.randn(4, 700).to(dtype).requires_grad_()
    counts, log_prob = tr.Multinomial(200, logits=logits).sample_and_log_prob()
    expected = distributions.Multinomial(200, logits=logits.double()).log_prob(counts.double())
    assert torch.equal(log_prob, expected.to(dtype))
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), logits) for x in (log_prob, expected))
    )


@pytest.mark.device_assert
def test_without_validation_bad_rows_and_counts_have_their_edge_values():
    def log_prob(probs, counts):
        return tr.Multinomial(2, doubles(probs), validate_args=False).log_prob(doubles(counts))

    assert log_prob([1, 1], [3, -1]) == -math.inf
    assert log_prob([1, 1], [1, math.nan]).isnan()
    assert log_prob([[0, 0], [1, math.nan]], [[[1, 1]], [[0, 0]]]).isnan().all()
    with pytest.raises(RuntimeError, match="negative"):
        log_prob([2, -1], [1, 1])


def test_sample_and_log_prob_has_the_score_gradient_of_a_draw_that_may_be_edited():
    logits = torch.randn(4, dtype=torch.float64, requires_grad=True)
    counts, log_prob = tr.Multinomial(50, logits=logits).sample_and_log_prob()
    expected = counts - 50 * logits.softmax(-1)
    assert not counts.requires_grad
    counts.zero_()
    torch.testing.assert_close(torch.autograd.grad(log_prob, logits)[0], expected)


def test_seeding_and_odd_shapes():
    dist = tr.Multinomial(1000, torch.rand(3, 9))
    torch.manual_seed(5)
    assert torch.equal(dist.sample(), dist.sample(generator=seeded_generator(5)))
    assert dist.sample((0,)).shape == (0, 3, 9)
    assert tr.Multinomial(4, torch.ones(0, 2)).sample().shape == (0, 2)
    assert tr.Multinomial(4, torch.ones(1)).sample((2,)).tolist() == [[4], [4]]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize(
    ("total", "probs", "message"),
    [
        (-1, [1, 1], "total_count"),
        (2**53 + 1, [1, 1], "total_count"),
        (torch.tensor([1, -1]), [1, 1], "total_count"),
        (torch.tensor(1.5), [1, 1], "total_count"),
        (torch.tensor(math.nan), [1, 1], "total_count"),
        (3, [0, 0], "no mass"),
        (3, [1, math.nan], "NaN"),
        (3, [2, -1], "negative"),
    ],
)
@pytest.mark.device_assert
def test_bad_input_is_an_error_whatever_validation_says(total, probs, message, validate):
    with pytest.raises(ValueError if validate else RuntimeError, match=message):
        tr.Multinomial(total, doubles(probs), validate_args=validate).sample()


def test_a_total_of_the_wrong_type_or_shape_is_refused():
    with pytest.raises(NotImplementedError, match="total_count"):
        tr.Multinomial(2.0, torch.ones(2))
    with pytest.raises(RuntimeError, match="total_count"):
        tr.Multinomial(torch.tensor([1, 2, 3]), torch.ones(2, 2))


def test_pickles_load():
    saved = pickle.loads((FIXTURES / "multinomial_format_1.pickle").read_bytes())
    for dist in (saved, pickle.loads(pickle.dumps(saved))):
        assert dist.mean.tolist() == [[1, 3], [2, 6]]
        assert dist.sample().sum(-1).tolist() == [4, 8]
    with pytest.raises(ValueError, match="format 2"):
        saved.__setstate__({**saved.__getstate__(), "format": 2})
