"""Bernoulli beside torch's class and mpmath. test_ops.py runs its ops over layouts and dtypes."""

import copy
import itertools
import math
import pickle

import mpmath
import pytest
import torch
from devices import seeded_generator
from scipy import stats
from test_namesakes import assert_same_with_gradients, outcome
from test_ops import DTYPES
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T, INF, F64 = torch.tensor, math.inf, torch.float64
either = pytest.mark.parametrize("name", ["probs", "logits"])


def with_gradients(function, *numbers, dtype=torch.float32):
    leaves = [T(each, dtype=dtype, requires_grad=True) for each in numbers]
    found = function(*leaves)
    return [found.item(), *(each.item() for each in torch.autograd.grad(found, leaves))]


def parameter(shape=(2, 3)):
    return torch.empty(shape, dtype=F64).uniform_(0.05, 0.95).requires_grad_()


def kl_of(p_name, q_name):
    return lambda p, q: tr.kl_divergence(tr.Bernoulli(**{p_name: p}), tr.Bernoulli(**{q_name: q}))


@pytest.mark.parametrize(
    ("function", "given", "right"),
    [
        (lambda p: tr.Bernoulli(p).log_prob(T(1.0)), [1e-10], [-23.02585, 1e10]),
        (lambda p: tr.Bernoulli(p).log_prob(T(0.0)), [1e-10], [-1e-10, -1]),
        (lambda p: tr.Bernoulli(p).log_prob(T(0.0)), [0.0], [0, -1]),
        (lambda p: tr.Bernoulli(p).log_prob(T(1.0)), [1.0], [0, 1]),
        (lambda x: tr.Bernoulli(logits=x).log_prob(T(1.0)), [INF], [0, 0]),
        (lambda x: tr.Bernoulli(logits=x).log_prob(T(0.0)), [INF], [-INF, -1]),
        (lambda x: tr.Bernoulli(logits=x).log_prob(T(0.0)), [-INF], [0, 0]),
        (lambda x: tr.Bernoulli(logits=x).entropy(), [INF], [0, 0]),
        (lambda x: tr.Bernoulli(logits=x).entropy(), [-INF], [0, 0]),
        (kl_of("logits", "logits"), [1.0, 20.0], [4.796625, -3.735627, 0.2689414]),
        (kl_of("logits", "logits"), [INF, INF], [0, 0, 0]),
        (kl_of("logits", "logits"), [INF, 0.0], [math.log(2), 0, -0.5]),
        (kl_of("logits", "logits"), [1.0, INF], [INF, 0, 0]),
        (kl_of("probs", "probs"), [0.5, 0.0], [INF, 0, 0]),
        (kl_of("logits", "probs"), [-INF, 0.0], [0, 0, 1]),
    ],
)
def test_an_edge_has_its_right_value_and_gradient(function, given, right):
    assert with_gradients(function, *given) == pytest.approx(right, rel=2e-6, abs=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_given_probability_has_the_floor_of_a_categorical(dtype):
    right = tr.Categorical(T([1.0, 0.0], dtype=dtype)).log_prob(T(1))
    for p, value in (0.0, 1.0), (1.0, 0.0):
        found = with_gradients(
            lambda x, value=value: tr.Bernoulli(x).log_prob(T(value, dtype=dtype)), p, dtype=dtype
        )
        assert found == pytest.approx([right.item(), 0], rel=2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("logit", [-80.0, -20.0, -3.0, -1e-3, 0.0, 0.5, 17.0, 60.0])
def test_a_logit_keeps_its_digits_in_both_tails(logit):
    def log_mass(x, value):
        return -mpmath.log1p(mpmath.exp(-x if value else x))

    def entropy(x):
        return -sum(mpmath.exp(log_mass(x, each)) * log_mass(x, each) for each in (0, 1))

    cases = [(lambda q: q.entropy(), entropy)] + [
        (lambda q, v=value: q.log_prob(T(v)), lambda x, v=value: log_mass(x, v))
        for value in (0.0, 1.0)
    ]
    for ours, exact in cases:
        with mpmath.workdps(80):
            right = [float(mpmath.diff(exact, logit, order)) for order in (0, 1)]
        found = with_gradients(lambda x, ours=ours: ours(tr.Bernoulli(logits=x)), logit)
        near_zero = 1e-7 if abs(logit) < 0.1 else 0
        assert found == pytest.approx(right, rel=2e-6, abs=near_zero)


@either
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_draws_pass_a_chi_square_test(name, dtype):
    probs, count = T([1e-3, 0.1, 0.3, 0.5, 0.51, 0.9, 0.995]), 40_000
    given = (probs if name == "probs" else probs.logit()).to(dtype)
    exact = given.double() if name == "probs" else given.double().sigmoid()
    q = tr.Bernoulli(**{name: given})
    for draws in q.sample((count,)), q.sample_and_log_prob((count,))[0]:
        assert draws.dtype == dtype and ((draws == 0) | (draws == 1)).all()
        excess = (draws.double().sum(0) - count * exact).square() / (count * exact * (1 - exact))
        assert stats.chi2.sf(excess.sum().item(), len(probs)) > 1e-4


def test_what_is_certain_is_always_drawn_and_a_seed_draws_more_ones_as_the_probability_rises():
    for q in tr.Bernoulli(T([0.0, 1.0])), tr.Bernoulli(logits=T([-INF, INF])):
        assert q.sample((5000,)).eq(T([0.0, 1.0])).all()
    low, high = (tr.Bernoulli(p).sample((999,), generator=seeded_generator(1)) for p in (0.4, 0.6))
    assert (low <= high).all() and (low < high).any()


@either
def test_attributes_and_shapes_are_torchs(name):
    given = parameter()
    for shape in (2, 3), (4, 2, 3):
        ours, theirs = (cls(**{name: given}).expand(shape) for cls in (tr.Bernoulli, td.Bernoulli))
        for each in "probs", "logits", "mean", "variance", "stddev", "mode", "_param":
            assert_same_with_gradients(getattr(ours, each), getattr(theirs, each), [given])
        assert_close(ours.enumerate_support(), theirs.enumerate_support())
        assert (ours.param_shape, ours.sample((5,)).shape) == (shape, (5, *shape))
    assert isinstance(ours, td.Bernoulli) and not ours.has_rsample
    assert repr(tr.Bernoulli(**{name: given})) == repr(td.Bernoulli(**{name: given}))
    assert tr.Bernoulli(**{name: 0.5 * (name == "probs")}).mode.isnan()


@pytest.mark.filterwarnings("error")
def test_kl_takes_either_form_and_torchs_class_on_either_side():
    p, q = parameter(), parameter((3,))
    for names in itertools.product(["probs", "logits"], repeat=2):

        def made(first, second, names=names):
            return first(**{names[0]: p}), second(**{names[1]: q})

        right = td.kl_divergence(*(each.expand((2, 3)) for each in made(*[td.Bernoulli] * 2)))
        for classes in [*itertools.product([tr.Bernoulli, td.Bernoulli], repeat=2)][:-1]:
            assert_same_with_gradients(td.kl_divergence(*made(*classes)), right, [p, q])
    poisson = td.Poisson(q)
    found, right = (td.kl_divergence(cls(q), poisson) for cls in (tr.Bernoulli, td.Bernoulli))
    assert_same_with_gradients(found, right, [q])


@either
@pytest.mark.device_assert
def test_it_refuses_what_torch_refuses_with_the_same_exception(name):
    odd = [T([0.5, each]) for each in (math.nan, INF, -0.5, 1.5, 0.0, 1.0)]
    for bad in *odd, "1", [1.0]:
        ours, theirs = (
            outcome(lambda cls=cls, bad=bad: cls(**{name: bad}).batch_shape)
            for cls in (tr.Bernoulli, td.Bernoulli)
        )
        assert ours == theirs, bad
    for value in *odd, torch.ones(3), torch.ones(2), 1.0:
        ours, theirs = (
            outcome(lambda cls=cls, value=value: cls(**{name: odd[-1]}).log_prob(value).shape)
            for cls in (tr.Bernoulli, td.Bernoulli)
        )
        assert ours == theirs, value
    with pytest.raises(ValueError, match=f"parameter {name}"):
        tr.Bernoulli(**{name: odd[0]})
    with pytest.raises(RuntimeError, match=name):
        tr.Bernoulli(**{name: odd[0]}, validate_args=False).sample().cpu()


def test_what_it_lacks_is_an_error_that_says_what_to_use():
    q = tr.Bernoulli(torch.full((3,), 0.5))
    for each in (
        q,
        tr.Independent(q, 1),
        tr.nn.Joint([tr.nn.Distribution(tr.Bernoulli, logits=0.0)]),
    ):
        for method in each.rsample, each.rsample_and_log_prob:
            with pytest.raises(NotImplementedError, match="reinforce"):
                method()
    with pytest.raises(TypeError, match="noise="):
        q.sample((2,), noise="antithetic")
    with pytest.raises(TypeError, match=r"logits .* no form"):
        tr.Bernoulli(logits=tr.Exp(T(0.0)))


@either
def test_it_follows_its_parameter_and_an_assignment(name):
    given, one = parameter(), T(1.0, dtype=F64)
    with torch.no_grad():
        q = tr.Bernoulli(**{name: given})
    for _ in range(2):
        assert_same_with_gradients(
            q.log_prob(one), td.Bernoulli(**{name: given}).log_prob(one), [given]
        )
        with torch.no_grad():
            given *= 0.5
    for other in "logits", "probs":
        setattr(q, other, given)
        assert_close(q.entropy(), td.Bernoulli(**{other: given}).entropy())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_of_the_attribute_that_was_not_given_counts(mode):
    with mode():
        p, q = tr.Bernoulli(logits=torch.zeros(2)), tr.Bernoulli(torch.full((2,), 0.5))
        p.probs[0], q.logits[0] = 0, -5
        assert p.sample((50,)).sum(0).ne(0).tolist() == [False, True]
        for each in q, copy.copy(q):
            assert_close(each.log_prob(T(1.0)), T([-5.0, 0.0]).sigmoid().log())


def test_a_gradient_to_the_attribute_that_was_not_given_is_torchs_or_an_error():
    q, one = tr.Bernoulli(parameter()), T(1.0, dtype=F64)
    logits = q.logits
    assert torch.autograd.grad(logits.sum(), logits)[0].eq(1).all()
    with pytest.raises(RuntimeError, match="don't compute from `logits`"):
        torch.autograd.grad((q.log_prob(one) + logits).sum(), logits)
    q.logits.register_hook(torch.zeros_like)
    with pytest.raises(RuntimeError, match="don't compute from `logits`"):
        q.log_prob(one)


@pytest.mark.cpu_only
def test_autocast_widens_its_scores_as_it_does_torchs():
    logits = torch.randn(2, 784).bfloat16()
    ours, theirs = (each.Independent(each.Bernoulli(logits=logits), 1) for each in (tr, td))
    with torch.autocast("cpu"):
        value, log_prob = ours.sample_and_log_prob()
        assert value.dtype == torch.bfloat16
        assert_close([log_prob, ours.log_prob(value)], [theirs.log_prob(value)] * 2)
        found = ours.entropy()
    assert_close(found, td.Bernoulli(logits=logits.float()).entropy().sum(-1))


def test_a_subclass_may_have_logits_of_its_own():
    class Shifted(tr.Bernoulli):
        @property
        def logits(self):
            return super().logits + 1

    assert_close(Shifted(logits=T(1.0)).log_prob(T(1.0)), T(2.0).sigmoid().log())


@either
@pytest.mark.cpu_only
def test_a_copy_has_the_same_law(name):
    q = tr.Bernoulli(**{name: parameter()}).expand((4, 2, 3))
    for twin in copy.deepcopy(q), pickle.loads(pickle.dumps(q)):
        assert repr(twin) == repr(q)
        assert_close(twin.entropy(), q.entropy())


@pytest.mark.parametrize("validate_args", [True, False])
def test_a_joint_scores_members_of_both_forms(validate_args):
    given = [{"probs": T([0.2, 0.9])}, {"logits": T([-1.0, 0.3, 2.0])}, {"logits": T(0.5)}]
    joint = tr.nn.Joint(
        [tr.nn.Distribution(tr.Bernoulli, **each, validate_args=validate_args) for each in given]
    )
    theirs = [td.Bernoulli(**each) for each in given]
    values, log_prob = joint.sample_and_log_prob((6,))
    right = sum(q.log_prob(x).reshape(6, -1).sum(1) for q, x in zip(theirs, values, strict=True))
    assert_close((log_prob, joint.log_prob(values)), (right, right))
    assert all(set(each.unique().tolist()) <= {0, 1} for each in joint.sample((6,)))
    assert_close(joint.entropy(), sum(q.entropy().sum() for q in theirs))
    prior = td.Bernoulli(T(0.25))
    kl = sum(
        td.kl_divergence(q.expand(q.batch_shape or (1,)), prior.expand(q.batch_shape or (1,))).sum()
        for q in theirs
    )
    assert_close(tr.kl_divergence(joint, tr.Bernoulli(0.25)), kl)
