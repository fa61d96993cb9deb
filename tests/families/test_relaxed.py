"""RelaxedOneHotCategorical beside torch's class. test_gumbel_softmax.py has its draws' law."""

import copy
import math
import pickle

import pytest
import torch
from devices import seeded_generator
from test_namesakes import assert_same_with_gradients
from test_ops import DTYPES, reseed
from torch import distributions as td
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T, INF, F64 = torch.tensor, math.inf, torch.float64
Ours, Theirs = tr.RelaxedOneHotCategorical, td.RelaxedOneHotCategorical
either = pytest.mark.parametrize("name", ["probs", "logits"])


def leaves(dtype=F64):
    return T(0.8, dtype=dtype, requires_grad=True), (torch.rand(3, 4) + 0.1).to(
        dtype
    ).requires_grad_()


def seeded(function, *arguments, **options):
    reseed()
    return function(*arguments, **options)


@either
def test_attributes_shapes_and_log_probs_are_torchs(name):
    tau, given = leaves()
    ours, theirs = (cls(tau, **{name: given}).expand((2, 3)) for cls in (Ours, Theirs))
    assert isinstance(ours, Theirs) and isinstance(ours.base_dist, type(theirs.base_dist))
    assert (ours.batch_shape, ours.event_shape, ours.support) == ((2, 3), (4,), theirs.support)
    assert ours.rsample((5,)).shape == ours.log_rsample((5,)).shape == (5, 2, 3, 4)
    raw = torch.randn(5, 1, 3, 4, dtype=F64, requires_grad=True)
    for of in (
        lambda q: q.logits,
        lambda q: q.probs,
        lambda q: q.log_prob(raw.softmax(-1)),
        lambda q: q.base_dist.log_prob(raw.log_softmax(-1)),
    ):
        assert_same_with_gradients(of(ours), of(theirs), [tau, given, raw])


@either
@pytest.mark.parametrize("method", ["sample", "rsample", "path_only"])
def test_a_draw_with_its_log_prob_has_torchs_gradient(name, method):
    tau, given = both = leaves()
    ours, still = Ours(tau, **{name: given}), method == "path_only"
    theirs = Theirs(tau.detach() if still else tau, **{name: given.detach() if still else given})
    fused = ours.sample_and_log_prob if method == "sample" else ours.rsample_and_log_prob
    value, log_prob = seeded(fused, (2,), **({"path_only": True} if still else {}))
    logits = given.log() if name == "probs" else given
    assert value.requires_grad == (method != "sample")
    assert_close(value, seeded(tr.gumbel_softmax, logits.expand(2, 3, 4), tau))
    assert_close(value.log(), seeded(ours.log_rsample, (2,)))
    assert_same_with_gradients(log_prob, theirs.log_prob(value), both)
    if still:  # so a hook on the draw sees all of it
        assert_same_with_gradients(log_prob, theirs.log_prob(value), [value])
    else:
        assert_same_with_gradients(ours.log_prob(value), log_prob, both)


def test_each_row_may_have_its_own_temperature():
    for logits in T([[0.0, 1.0]] * 2), T([0.0, 1.0]):
        q = Ours(T([[0.5], [2.0]]), logits=logits)
        assert q.sample().shape == (2, 2)
        assert_close(q.log_prob(T([0.25, 0.75])), T([-0.4558223, 0.6420478]))


def test_with_a_temperature_for_each_class_it_draws_but_does_not_score():
    tau, logits = T([0.5, 1.0, 2.0]), T([3.0, 4.0, 5.0])
    q = Ours(tau, logits=logits)
    assert_close(seeded(q.rsample), seeded(tr.gumbel_softmax, logits.log_softmax(-1), tau))
    with pytest.raises(ValueError, match="temperature"):
        q.log_prob(q.sample())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_it_scores_its_own_draws_where_they_underflow(dtype):
    tau, logits = T(0.03, requires_grad=True), T([0.0, 1.0, -2.0], dtype=dtype, requires_grad=True)
    q = Ours(tau, logits=logits)
    earlier, _ = seeded(q.rsample, (8000,)), q.rsample()
    value, right = seeded(q.rsample_and_log_prob, (8000,))
    found = q.log_prob(earlier)
    assert torch.equal(value, earlier) and found.dtype == dtype
    assert dtype == F64 or value.eq(0).any()
    assert found.double().mean().item() == pytest.approx(157.4, abs=4)  # 4 standard errors
    assert_close(found, right)
    slopes = [torch.autograd.grad(each.float().mean(), [tau, logits]) for each in (found, right)]
    assert_close(*slopes, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=0)


def test_the_gradient_at_a_low_temperature_is_that_of_the_closed_form():
    """The log-prob of an own draw is 2 log τ - Σ log value, and a term of the noise alone."""
    tau, logits = T(0.01, requires_grad=True), T([0.0, 1.0, -2.0], requires_grad=True)
    q = Ours(tau, logits=logits)
    right = 2 * tau.log() - seeded(q.log_rsample, (50,)).sum(-1)
    found = q.log_prob(seeded(q.rsample, (50,)))
    slopes = [torch.autograd.grad(each.mean(), [tau, logits]) for each in (found, right)]
    assert_close(*slopes, rtol=1e-4, atol=0)
    path_only = q.rsample_and_log_prob((50,), path_only=True)[1].sum()
    assert all(each.isfinite().all() for each in torch.autograd.grad(path_only, [tau, logits]))


def test_after_an_edit_a_draw_is_scored_by_its_value():
    tau, logits = (each.detach() for each in leaves())
    q = Ours(tau, logits=logits)
    for edit in (
        lambda value: value.copy_(value.flip(-1)),
        lambda _: tau.mul_(2),
        lambda _: setattr(q.base_dist, "temperature", 0.9),
    ):
        value = q.sample()
        edit(value)
        right = Theirs(torch.as_tensor(q.temperature, dtype=F64), logits=logits).log_prob(
            value.clone()
        )
        assert_close(q.log_prob(value), right)


@pytest.mark.cpu_only
def test_a_checkpoint_may_draw_and_score():
    tau, logits = both = leaves(torch.float32)

    def step(logits):
        q = Ours(tau / 40, logits=logits)
        return q.log_prob(q.rsample((9,))) + q.log_prob(torch.full((4,), 0.25))

    found, right = seeded(checkpoint, step, logits, use_reentrant=False), seeded(step, logits)
    assert_close(*([y, *torch.autograd.grad(y.sum(), both)] for y in (found, right)))


@either
def test_with_a_masked_class_it_is_the_law_of_the_others(name):
    tau, given = both = leaves()
    masked = torch.cat([given, given.new_full((3, 1), 0 if name == "probs" else -INF)], -1)
    q = Ours(tau, **{name: masked})
    value, log_prob = q.rsample_and_log_prob((2,))
    assert value[..., -1].eq(0).all() and q.log_rsample()[..., -1].eq(-INF).all()
    right = Theirs(tau, **{name: given}).log_prob(value[..., :-1])
    for found in log_prob, q.log_prob(value), q.log_prob(value * 1):
        assert_same_with_gradients(found, right, both)
    assert q.log_prob(torch.full((5,), 0.2, dtype=F64)).eq(-INF).all()


def test_a_module_learns_its_temperature_and_knows_its_draws():
    tau = tr.Exp(torch.nn.Parameter(T(-4.0)))
    q = tr.nn.Distribution(Ours, temperature=tau, logits=T([0.0, 1.0, -2.0]))
    for _ in range(2):
        log_prob = q.log_prob(seeded(q.rsample, (20,)))
        assert_close(log_prob, seeded(q.rsample_and_log_prob, (20,))[1])
        assert all(
            each.isfinite().all() for each in torch.autograd.grad(log_prob.sum(), [*q.parameters()])
        )
    value, total = tr.Independent(q().expand((6,)), 1).rsample_and_log_prob(
        generator=seeded_generator(1)
    )
    assert (value.shape, total.shape) == ((6, 3), ())


@pytest.mark.cpu_only
def test_a_copy_has_the_same_law():
    q, value = Ours(*leaves()).expand((2, 3)), torch.full((4,), 0.25, dtype=F64)
    for twin in copy.deepcopy(q), pickle.loads(pickle.dumps(q)):
        assert repr(twin) == repr(q) and twin.rsample().shape == (2, 3, 4)
        assert_close(twin.log_prob(value), q.log_prob(value))


def test_bad_input_is_an_error_that_names_it():
    logits = torch.zeros(2, 3)
    for tau in 0.0, -1.0, math.nan, T([[1.0], [0.0]]):
        with pytest.raises(ValueError, match="temperature"):
            Ours(tau, logits=logits)
    with pytest.raises(RuntimeError, match="temperature"):
        Ours(torch.ones(2), logits=logits)
    q = Ours(1.0, logits=logits)
    with pytest.raises(ValueError, match="support"):
        q.log_prob(torch.ones(3))
    with pytest.raises(TypeError, match="noise="):
        q.rsample((2,), noise="antithetic")
    with pytest.raises(NotImplementedError, match="estimate it"):
        q.entropy()
