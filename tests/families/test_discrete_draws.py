"""The law of Categorical's and multinomial's draws, and multinomial's log-probs."""

import itertools
import math

import mpmath
import pytest
import torch
from devices import generators, seeded_generator
from scipy import stats
from torch.autograd import gradcheck, gradgradcheck

import torchreparam as tr
from torchreparam._ops.rows import categorical as ops
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime import _backend

INF = math.inf
FORMS = ["logits", "input"]


def assert_follows(index, probs):
    """A chi-square test. A right sampler fails it once in 10,000 seeds."""
    seen = torch.bincount(index.flatten(), minlength=len(probs)).double()
    expected = probs.double() / probs.double().sum() * index.numel()
    assert seen[expected == 0].sum() == 0
    seen, expected = seen[expected > 0], expected[expected > 0]
    assert stats.chisquare(seen.cpu().numpy(), expected.cpu().numpy()).pvalue > 1e-4


def given(form, weights):
    return {form: weights.log() if form == "logits" else weights}


@pytest.mark.parametrize("classes", [2, 3, 18, 64, 65, 513, 5000, 100_000])
@pytest.mark.parametrize("form", FORMS)
def test_many_draws_from_one_row_follow_it(backend, form, classes):
    weights = (torch.rand(classes) + 0.5) * torch.linspace(1, 4, classes)
    weights[2::7] = 0
    draws = max(200_000, 20 * classes)
    found = tr.multinomial(**given(form, weights), num_samples=draws, replacement=True)
    assert_follows(found.indices, weights)
    expected = (weights.double() / weights.double().sum()).log()[found.indices].float()
    torch.testing.assert_close(found.log_prob, expected)


@pytest.mark.parametrize("classes", [2, 18, 64, 65, 1100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_one_draw_from_each_of_many_rows_follows_them(backend, dtype, classes):
    logits = (torch.rand(classes) + torch.linspace(0, 1, classes)).to(dtype)
    index = tr.Categorical(logits=logits.expand(20_000, -1)).sample()
    assert_follows(index, logits.double().softmax(-1))


def test_draws_are_independent_across_rows_and_draws(backend):
    index = tr.Categorical(torch.ones(2, 3)).sample((20_000, 2)).flatten(1)
    assert_follows((index * torch.tensor([27, 9, 3, 1])).sum(-1), torch.ones(81))


def test_small_weights_after_a_large_one_are_drawn(backend):
    weights = torch.tensor([1] + [1e-8] * 50_000)
    in_the_tail = (tr.Categorical(weights).sample((1_000_000,)) > 0).sum()
    assert abs(in_the_tail - 500) < 4 * math.sqrt(500)


@pytest.mark.not_emulated
def test_more_classes_than_float32_can_count(backend):
    weights = torch.zeros(2**24 + 4, dtype=torch.bfloat16)
    weights[[2**24 + 1, 2**24 + 3]] = 1
    index, log_prob = tr.Categorical(weights, validate_args=False).sample_and_log_prob((40,))
    assert index.unique().tolist() == [2**24 + 1, 2**24 + 3]
    assert (log_prob == torch.tensor(-math.log(2)).bfloat16()).all()


@pytest.mark.not_emulated
def test_more_elements_than_int32_can_count(native):
    classes = 2**31 + 1000
    dist = tr.Categorical(logits=torch.zeros(1).expand(classes), validate_args=False)
    index, log_prob = dist.sample_and_log_prob((2000,))
    assert_follows(index * 10 // classes, torch.ones(10))
    torch.testing.assert_close(log_prob, torch.full((2000,), -math.log(classes)))


@pytest.mark.parametrize("classes", [4, 64, 100, 3000])
@pytest.mark.parametrize("draws", [1, 20])
@pytest.mark.parametrize("is_logits", [False, True])
def test_the_extreme_uniforms_pick_the_outermost_unmasked_classes(
    backend, classes, draws, is_logits
):
    first, last = classes // 4, classes - classes // 4 - 1
    weights = torch.zeros(50, classes)
    weights[:, first : last + 1] = torch.rand(50, last + 1 - first) + 0.01
    rows = Rows(weights.log() if is_logits else weights, is_logits)
    for uniform, expected in [(0, first), (2**-53, first), (1 - 2**-53, last), (1, last)]:
        uniforms = torch.full((draws, 50), uniform, dtype=torch.float64)
        if backend == "native":
            (index,) = _backend.extension(uniforms.device.type, _backend.ROWS).classes_at(
                rows.tensor, int(is_logits), uniforms
            )
        else:
            index = ops.classes_at(rows, 0, uniforms)
        assert index.unique().tolist() == [expected]


@pytest.mark.parametrize("classes", [5, 100, 3000])
def test_a_draw_depends_on_the_seed_alone(backend, classes):
    logits = torch.randn(3, classes)
    dist = tr.Categorical(logits=logits)
    copies = tr.Categorical(logits=logits.expand(40, 3, -1).contiguous())

    def seeded(draw, **arguments):
        torch.manual_seed(3)
        return draw(**arguments)

    expected = seeded(dist.sample, sample_shape=(40,))
    assert torch.equal(seeded(copies.sample), expected)
    assert torch.equal(seeded(dist.expand((40, 3)).sample), expected)
    assert torch.equal(seeded(copies.sample_and_log_prob)[0], expected)
    assert not torch.equal(copies.sample(), expected)
    state = generators().get_rng_state()
    assert torch.equal(copies.sample(generator=seeded_generator(3)), expected)
    assert torch.equal(generators().get_rng_state(), state)


@pytest.mark.parametrize(
    ("shape", "draws"), [((5000, 18), 1), ((50, 3000), 3), ((1, 200_000), 2), ((1, 2000), 50_000)]
)
@pytest.mark.cpu_only
def test_no_bit_depends_on_the_thread_count(native, shape, draws):
    logits, results = torch.randn(shape, requires_grad=True), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        dist = tr.Categorical(logits=logits)
        index, log_prob = dist.sample_and_log_prob((draws,))
        outputs = [log_prob, dist.entropy(), tr.multinomial(logits=logits, num_samples=4).log_prob]
        gradient = torch.autograd.grad(outputs, logits, [torch.ones_like(x) for x in outputs])
        results.append([index, *outputs, *gradient, tr.Multinomial(999, logits=logits).sample()])
    assert all(map(torch.equal, *results))


def ordered_log_probs(weights, order):
    """Each draw's log-prob among the classes that are left, in arbitrary precision."""
    left, result = dict(enumerate(weights)), []
    for index in order:
        total = mpmath.fsum(left.values())
        result.append(float(mpmath.log(left.pop(index) / total)))
    return result


@pytest.mark.parametrize("draws", [2, 3, 4])
@pytest.mark.parametrize("form", FORMS)
def test_ordered_draws_without_replacement_follow_their_law(backend, form, draws):
    weights = torch.tensor([1.0, 0.0, 2.0, 3.0, 0.5])
    index, _ = tr.multinomial(**given(form, weights.expand(40_000, -1)), num_samples=draws)
    probs = torch.zeros(5**draws)
    for order in itertools.permutations([0, 2, 3, 4], draws):
        code = sum(each * 5**place for place, each in enumerate(order))
        probs[code] = math.exp(sum(ordered_log_probs(weights.tolist(), order)))
    assert_follows((index * 5 ** torch.arange(draws)).sum(-1), probs)


def test_without_replacement_from_long_rows_the_second_draw_follows_its_law(backend):
    weights = torch.linspace(1, 5, 600, dtype=torch.float64)
    weights[550] = 1500
    probs = weights / weights.sum()
    index, _ = tr.multinomial(weights.expand(8000, -1), 2)
    odds = probs / (1 - probs)
    assert_follows(index[:, 1], probs * (odds.sum() - odds))


def test_classes_far_below_the_largest_are_still_drawn_at_random(backend):
    logits = torch.tensor([-1e30, 0, -1e30, -1e30]).expand(3000, -1)
    index, log_prob = tr.multinomial(logits=logits, num_samples=2)
    assert_follows(index[:, 1], torch.tensor([1, 0, 1, 1]))
    torch.testing.assert_close(log_prob, torch.tensor([0, -math.log(3)]).expand(3000, -1))


@pytest.mark.parametrize(
    "logits",
    [
        [0.0, -30.0, -31.0, -200.0, -201.0],
        [1e7, 1e7 + 1, 1e7 - 2],
        [0.5, -INF, 1.0, -INF, 0.0],
        [math.sin(k) for k in range(700)],
    ],
)
def test_each_log_prob_is_conditional_on_the_earlier_draws(backend, logits):
    tensor = torch.tensor(logits, requires_grad=True)
    index, log_prob = tr.multinomial(logits=tensor, num_samples=int(tensor.isfinite().sum()))
    expected = ordered_log_probs([mpmath.exp(x) for x in tensor.tolist()], index.tolist())
    assert log_prob.tolist() == pytest.approx(expected, rel=1e-6, abs=1e-7)

    wide, upstream = tensor.double(), torch.randn(len(index))
    total = 0
    for chosen, weight in zip(index, upstream, strict=True):
        total = total + weight * wide.log_softmax(-1)[chosen]
        wide = wide.index_fill(0, chosen, -INF)
    found = torch.autograd.grad(log_prob, tensor, upstream)
    torch.testing.assert_close(found, torch.autograd.grad(total, tensor))


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(("classes", "draws"), [(5, 3), (5, 5), (530, 11)])
@pytest.mark.parametrize("form", FORMS)
def test_multinomials_derivatives(backend, form, classes, draws, replacement):
    def function(tensor):
        generator = seeded_generator(0)
        return tr.multinomial(
            **{form: tensor}, num_samples=draws, replacement=replacement, generator=generator
        ).log_prob

    inputs = ((torch.rand(2, 1, classes, dtype=torch.float64) + 0.1).requires_grad_(),)
    assert gradcheck(function, inputs, fast_mode=classes > 5, check_batched_grad=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_and_floored_weights_without_replacement(backend, dtype):
    weights = torch.tensor([0.0, 2.0, 0.0, 2.0], dtype=dtype, requires_grad=True)
    index, log_prob = tr.multinomial(weights, 2)
    log_prob.sum().backward()
    assert log_prob.dtype == dtype
    expected = torch.full((4,), -0.75, dtype=dtype)
    expected[index] = torch.tensor([0.25, -0.25], dtype=dtype)
    torch.testing.assert_close(weights.grad, expected)


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_takes_any_batch_shape(backend, batch, replacement):
    found = tr.multinomial(torch.ones(*batch, 4), 2, replacement)
    assert found.indices.shape == found.log_prob.shape == (*batch, 2)
    assert found.indices.dtype == torch.int64


@pytest.mark.parametrize(
    ("weights", "arguments", "error", "message"),
    [
        ([1.0, 0.0, 0.0], (2,), RuntimeError, "num_samples"),
        ([1.0, 1.0], (3,), RuntimeError, "num_samples"),
        ([1.0, 1.0], (0,), RuntimeError, "num_samples"),
        ([1.0, 1.0], (1.5,), TypeError, "num_samples"),
        ([1.0, 1.0], (1, "yes"), TypeError, "replacement"),
        ([1.0, 1.0, -1.0], (2,), RuntimeError, "negative"),
        ([1.0, 1.0, math.nan], (2,), RuntimeError, "NaN"),
        ([1.0, 1.0, INF], (2,), RuntimeError, "inf"),
        ([0.0, 0.0], (2,), RuntimeError, "no mass"),
        (1.0, (), ValueError, "input"),
    ],
)
@pytest.mark.device_assert
def test_multinomial_refuses_bad_input(backend, weights, arguments, error, message):
    with pytest.raises(error, match=message):
        tr.multinomial(torch.tensor(weights), *arguments)


@pytest.mark.device_assert
def test_the_bindings_refuse_what_would_take_them_out_of_bounds(native):
    rows, index = torch.ones(2, 3), torch.zeros(2, dtype=torch.long)
    kernels = _backend.extension(rows.device.type, _backend.ROWS)
    distinct = ops.LOG_PROB | ops.DRAWS_LAST | ops.DISTINCT
    for call in (
        lambda: kernels.score_classes(rows, ops.LOG_PROB, None, None),
        lambda: kernels.score_classes(rows, ops.LOG_PROB, index[:1], None),
        lambda: kernels.score_classes(rows, distinct, index.expand(2, 2), None),
        lambda: kernels.score_classes(rows.long(), ops.ENTROPY, None, None),
        lambda: kernels.score_classes(rows[:, :0], ops.ENTROPY, None, None),
        lambda: kernels.score_classes(rows.to("meta"), ops.ENTROPY, None, None),
        lambda: kernels.draw_classes(rows, 0, (-1, 2), None, None),
        lambda: kernels.draw_classes(rows, ops.DRAWS_LAST, (2,), None, None),
        lambda: kernels.draw_classes(rows, distinct, (2, 4), None, None),
        lambda: kernels.draw_classes(rows, distinct ^ ops.LOG_PROB, (2, 2), None, None),
        lambda: kernels.classes_at(rows, distinct, torch.rand(2, 2)),
        lambda: kernels.draw_counts(rows, False, index - 1, None),
        lambda: kernels.draw_counts(rows, False, index[:1], None),
        lambda: kernels.counts_log_prob(rows, False, rows[:1]),
        lambda: kernels.counts_log_prob(rows, False, rows[:, :2]),
        lambda: kernels.counts_log_prob(rows, False, rows.long()),
        lambda: kernels.counts_log_prob(rows, False, rows.clone().requires_grad_()),
    ):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            call()


@pytest.mark.parametrize("classes", [3, 100])
@pytest.mark.device_assert
def test_an_index_edited_behind_autograds_back_is_an_error(native, classes):
    index = torch.zeros(2, dtype=torch.long)
    log_prob = tr.Categorical(logits=torch.ones(2, classes, requires_grad=True)).log_prob(index)
    index.data.fill_(10**9)
    with pytest.raises(RuntimeError, match="class indices"):
        log_prob.sum().backward()
