"""The one-hot Categoricals beside torch's classes, which are given any mixture by hand."""

import copy
import math
import pickle

import pytest
import torch
from devices import seeded_generator
from scipy import stats
from test_namesakes import assert_same_with_gradients
from test_ops import DTYPES, LAYOUTS
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T, INF, F64 = torch.tensor, math.inf, torch.float64
Straight = tr.OneHotCategoricalStraightThrough
either = pytest.mark.parametrize("name", ["probs", "logits"])
mixtures = pytest.mark.parametrize("unimix", [0.0, 0.01, 1.0])


def parameter(shape=(3, 5), dtype=F64):
    return (torch.rand(shape) + 0.1).to(dtype).requires_grad_()


def mixed(name, given, unimix):
    given = given.double()
    probs = given.softmax(-1) if name == "logits" else given / given.sum(-1, keepdim=True)
    return (1 - unimix) * probs + unimix / probs.shape[-1]


@either
@mixtures
@pytest.mark.parametrize("ours", [tr.OneHotCategorical, Straight])
def test_attributes_and_scores_are_torchs(ours, name, unimix):
    given, other, theirs = parameter(), parameter((5,)), getattr(td, ours.__name__)
    pair = ours(**{name: given}, unimix=unimix), theirs(mixed(name, given, unimix))
    found, right = (each.expand((2, 3)) for each in pair)
    assert type(found) is ours and isinstance(found, theirs)
    assert (found.has_rsample, found.param_shape) == (right.has_rsample, right.param_shape)
    value = right.sample((4,))
    for of in (
        *(
            lambda q, each=each: getattr(q, each)
            for each in ("probs", "logits", "mean", "variance")
        ),
        lambda q: q.mode,
        lambda q: q.enumerate_support(),
        lambda q: q.log_prob(value),
        lambda q: q.entropy(),
        lambda q: td.kl_divergence(q, theirs(logits=other).expand((2, 3))),
        lambda q: td.kl_divergence(theirs(logits=other).expand((2, 3)), q),
    ):
        assert_same_with_gradients(of(found), of(right), [given, other])
    kl = tr.kl_divergence(found, ours(logits=other, unimix=unimix))
    exact = td.kl_divergence(right, theirs(mixed("logits", other, unimix)).expand((2, 3)))
    assert_same_with_gradients(kl, exact, [given, other])


@either
@mixtures
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_straight_through_draw_has_the_gradient_of_the_probabilities(name, unimix, dtype):
    for at, layout in enumerate(LAYOUTS.values()):
        shape = (2, 3, 2, [3, 32, 37, 600][at % 4])
        given = layout(parameter(shape, dtype).detach()).requires_grad_()
        wide, sample_shape = given.detach().double().requires_grad_(), (2,) * (at % 2)
        q = Straight(**{name: given}, unimix=unimix)
        value = q.rsample(sample_shape, generator=seeded_generator(1))
        assert torch.equal(value, q.sample(sample_shape, generator=seeded_generator(1)))
        assert (
            value.dtype == dtype and value.eq(1).sum(-1).eq(1).all() and value.sum(-1).eq(1).all()
        )
        upstream = torch.randn(value.shape).to(dtype)
        (found,) = torch.autograd.grad(value, given, upstream)
        probs = mixed(name, wide, unimix).expand(value.shape)
        (right,) = torch.autograd.grad(probs, wide, upstream.double())
        working = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        atol = 64 * working / shape[-1] + torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        assert_close(found.double(), right, rtol=torch.finfo(dtype).eps, atol=atol)


@mixtures
def test_second_derivatives_are_torchs(unimix):
    given, costs = parameter(), torch.randn(5, dtype=F64)
    value, log_prob = Straight(logits=given, unimix=unimix).rsample_and_log_prob()
    probs = mixed("logits", given, unimix)
    by_hand = value.detach() + (probs - probs.detach())
    pairs = (value, log_prob), (by_hand, td.OneHotCategorical(probs).log_prob(value.detach()))
    slopes = [
        torch.autograd.grad(((x @ costs).square() + y).sum(), given, create_graph=True)[0]
        for x, y in pairs
    ]
    assert_same_with_gradients(*slopes, [given])


@pytest.mark.parametrize("unimix", [0.0, 0.1])
def test_a_masked_class_has_a_gradient_of_zero(unimix):
    logits = T([0.0, 1.0, -INF], requires_grad=True)
    value = Straight(logits=logits, unimix=unimix).rsample()
    (found,) = torch.autograd.grad(value @ T([1.0, 2.0, 5.0]), logits)
    assert_close(found, (1 - unimix) * T([-0.1966119, 0.1966119, 0]))
    assert found[2] == 0


@pytest.mark.parametrize("unimix", [0.0, 0.2])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_draws_pass_a_chi_square_test(unimix, dtype):
    logits, count = T([64, 64, 62.5, -INF, 66, 60], dtype=dtype, requires_grad=True), 20_000
    found = Straight(logits=logits, unimix=unimix).rsample((count,)).detach().double().sum(0).cpu()
    expected = count * mixed("logits", logits.detach(), unimix).cpu()
    assert found[expected == 0].eq(0).all()
    assert stats.chisquare(found[expected > 0], expected[expected > 0]).pvalue > 1e-4


@mixtures
def test_a_draw_comes_with_its_score(unimix):
    given = parameter()
    q, right = (
        Straight(logits=given, unimix=unimix),
        td.OneHotCategorical(mixed("logits", given, unimix)),
    )
    for method in q.sample_and_log_prob, q.rsample_and_log_prob:
        value, log_prob = method((4,))
        assert_same_with_gradients(log_prob, right.log_prob(value.detach()), [given])
    value, log_prob = q.rsample_and_log_prob((4,), path_only=True)
    assert_close(log_prob, right.log_prob(value.detach()))
    assert torch.autograd.grad(log_prob.sum(), given)[0].eq(0).all()


def test_a_seed_draws_the_classes_of_a_categorical():
    logits = torch.randn(50, 7)
    one_hot, index = (
        cls(logits=logits).sample(generator=seeded_generator(1))
        for cls in (tr.OneHotCategorical, tr.Categorical)
    )
    assert torch.equal(one_hot.argmax(-1), index)


@mixtures
def test_after_a_step_of_its_logits_it_is_an_error_and_not_stale(unimix):
    logits = parameter()
    q = Straight(logits=logits, unimix=unimix)
    with torch.no_grad():
        old, before = Straight(logits=logits, unimix=unimix), q.entropy()
        logits *= 2
    assert_close(old.entropy(), before)
    with pytest.raises(RuntimeError, match="modified"):
        q.rsample()


def test_a_subclass_may_mix_by_hand_and_keep_a_unimix_of_its_own():
    def by_hand(base):
        class Mixed(base):
            def __init__(self, logits):
                super().__init__(logits=mixed("logits", logits, 0.01).log())
                self.unimix = 0.01

        return Mixed(logits).rsample()

    logits, costs = parameter(), torch.randn(3, 5, dtype=F64)
    values = by_hand(Straight), by_hand(td.OneHotCategoricalStraightThrough)
    assert_close(*(torch.autograd.grad(each, logits, costs) for each in values))


def test_a_subclass_that_overrides_sample_is_heard():
    class Greedy(Straight):
        def sample(self, sample_shape=()):
            return self.mode

    logits = parameter()
    value, log_prob = Greedy(logits=logits).rsample_and_log_prob()
    assert torch.equal(value.argmax(-1), logits.argmax(-1))
    assert_same_with_gradients(log_prob, logits.log_softmax(-1).amax(-1), [logits])
    assert torch.autograd.grad(value[:, 0].sum(), logits)[0].ne(0).all()


@mixtures
@pytest.mark.cpu_only
def test_a_copy_has_the_same_law(unimix):
    q = Straight(logits=parameter().detach().half(), unimix=unimix).expand((2, 3))
    for twin in copy.deepcopy(q), pickle.loads(pickle.dumps(q)):
        assert (type(twin), repr(twin), twin.sample().dtype) == (Straight, repr(q), torch.float16)
        assert_close(twin.entropy(), q.entropy())


def test_bad_input_is_an_error_that_names_it():
    logits = torch.zeros(3)
    for unimix in -0.1, 1.1, math.nan, T(0.1):
        with pytest.raises((ValueError, TypeError), match="unimix"):
            tr.OneHotCategorical(logits=logits, unimix=unimix)
    with pytest.raises(ValueError, match="logits"):
        tr.OneHotCategorical(logits=logits / 0, unimix=0.1)
    with pytest.raises(ValueError, match="support"):
        tr.OneHotCategorical(logits=logits).log_prob(logits)
    with pytest.raises(RuntimeError, match="value must end in the 3 classes"):
        tr.OneHotCategorical(logits=logits, validate_args=False).log_prob(T([0.0, 1.0]))
    with pytest.raises(NotImplementedError, match="StraightThrough"):
        tr.OneHotCategorical(logits=logits).rsample()
