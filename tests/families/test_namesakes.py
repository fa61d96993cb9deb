"""Every family beside torch's class of the same name, and copied and pickled."""

import copy
import itertools
import math
import pickle

import pytest
import torch
from family_table import every_family, families
from form_table import FORMS, make_argument
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
with_namesake = families(lambda family: family.has_namesake)
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def outcome(function, *arguments):
    """Its result, or the type of its exception."""
    try:
        return function(*arguments)
    except (ValueError, RuntimeError, TypeError, AttributeError) as error:
        return type(error)


def assert_same_with_gradients(ours, theirs, leaves):
    def results(y):
        if not y.requires_grad:
            return [y]
        options = {"retain_graph": True, "materialize_grads": True}
        return y, *torch.autograd.grad(y.sin().sum(), leaves, **options)

    assert_close(results(ours), results(theirs), rtol=1e-10, atol=1e-10)


@with_namesake
def test_it_is_a_subclass_with_the_same_description(family):
    ours, theirs = family.pair("scale", family.raws("scale", (3,)))
    assert isinstance(ours, family.theirs)
    assert type(ours) is getattr(tr.distributions, family.theirs.__name__)
    for name in "arg_constraints", "support", "has_rsample", "has_enumerate_support":
        assert repr(getattr(ours, name)) == repr(getattr(theirs, name))


@with_namesake
@pytest.mark.parametrize("shapes", [[(), ()], [(3,), ()], [(), (3,)], [(2, 1), (3,)], [(0,), (1,)]])
def test_shapes_and_dtypes_are_torchs(family, shapes):
    def described(q, values):
        results = {name: getattr(q, name) for name in (*family.parameters, "mean", "stddev")}
        for name, shape in itertools.product(("sample", "rsample"), [(), (4,)]):
            results[name, shape] = getattr(q, name)(shape)
        for at, value in enumerate(values):
            results["log_prob", at] = q.log_prob(value)
        results["entropy"] = q.entropy()
        if family.has_kl:
            results["kl"] = td.kl_divergence(q, q)
        found = {key: (each.shape, each.dtype) for key, each in results.items()}
        return found | {"shapes": (q.batch_shape, q.event_shape)}

    sizes = itertools.product([(), (4, 1, 1)], [F32, F64])
    values = [make_argument(family.value, "scale", *each) for each in sizes]
    for dtypes in [(F32, F32), (F64, F64), (F32, F64), (F64, F32), (BF16, F32), (F32, BF16)]:
        each_one = zip(family.kinds, itertools.cycle(shapes), itertools.cycle(dtypes))
        given = [make_argument(kind, "scale", shape, dtype) for kind, shape, dtype in each_one]
        if family.noise is None and given[0].dtype == BF16:
            continue  # torch has no sampler for it
        found = described(family.ours(*given), values)
        assert found == described(family.exact(*given), values), dtypes


@with_namesake
def test_numbers_take_the_dtype_of_a_tensor_beside_them(family):
    for given in (0.5, 2), (torch.ones(3, dtype=F64), 2), (1, torch.ones(3, dtype=F16)):
        ours, theirs = family.ours(*given), family.theirs(*given)
        for name in family.parameters:
            assert_close(getattr(ours, name), getattr(theirs, name))
        assert ours.rsample().dtype == theirs.mean.dtype


@with_namesake
@pytest.mark.parametrize("form", FORMS)
def test_attributes_and_tails_are_torchs(family, form):
    raws = family.raws(form, (2, 7))
    ours, theirs = family.pair(form, raws)
    for name in *family.parameters, "mean", "variance", "stddev", "mode":
        assert_same_with_gradients(getattr(ours, name), getattr(theirs, name), raws)
    value = make_argument(family.value, form, (3, 1, 7), F64).requires_grad_()
    mass = torch.linspace(0.01, 0.98, 7, dtype=F64, requires_grad=True)
    for name, given in ("cdf", value), ("icdf", mass):
        found, right = (outcome(getattr(each, name), given) for each in (ours, theirs))
        if isinstance(right, type):
            assert found is right is NotImplementedError
        else:  # torch's Gamma has no gradient from its CDF to its concentration.
            leaves = raws[1:] if family.ours is tr.Gamma else raws
            assert_same_with_gradients(found, right, [given, *leaves])
    assert_same_with_gradients(ours.perplexity(), theirs.perplexity(), raws)


@every_family
@pytest.mark.parametrize("form", FORMS)
def test_expand_widens_the_batch_and_keeps_the_law(family, form):
    raws = family.raws(form, (3,))
    small, theirs = family.pair(form, raws)
    ours, value = small.expand((2, 3)), make_argument(family.value, form, (3,), F64)
    assert (type(ours), ours.batch_shape, small.batch_shape) == (family.ours, (2, 3), (3,))
    assert all(getattr(ours, name).shape == (2, 3) for name in family.parameters)
    assert_same_with_gradients(ours.log_prob(value), theirs.expand((2, 3)).log_prob(value), raws)
    assert (torch.ne(*ours.sample())).all()
    assert outcome(small.expand, (2, 4)) is outcome(theirs.expand, (2, 4)) is RuntimeError


@with_namesake
@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_repr_shows_each_parameter_as_torch_does(family, shape):
    ours, theirs = family.pair("scale", [each.detach() for each in family.raws("scale", shape)])
    # That of a transformed distribution is empty, for its base has the parameters.
    shown = repr(getattr(theirs, "base_dist", theirs)).partition("(")[2]
    if family.ours is tr.Beta:  # and so is that of torch's Beta
        shown = repr(td.Kumaraswamy(theirs.concentration1, theirs.concentration0)).partition("(")[2]
    assert repr(ours) == f"{family.theirs.__name__}({shown}"


@with_namesake
@pytest.mark.device_assert
@pytest.mark.parametrize("validate_args", [None, True, False])
def test_it_refuses_what_torch_refuses_with_the_same_exception(family, validate_args):
    def built(cls, given):
        return cls(*given, validate_args=validate_args).batch_shape

    def scored(cls, method, value):
        return getattr(cls(*good, validate_args=validate_args), method)(value).shape

    good, both = [torch.ones(3)] * len(family.kinds), (family.ours, family.theirs)
    odd = [torch.tensor([1, each, 1]) for each in (math.nan, math.inf, -math.inf, 0.0, -1.0)]
    for bad, at in itertools.product([*odd, torch.ones(2), "1", [1.0]], range(len(good))):
        ours, theirs = (outcome(built, cls, [*good[:at], bad, *good[at + 1 :]]) for cls in both)
        if family.ours is tr.StudentT and validate_args is False and theirs is ValueError:
            theirs = ours if torch.is_tensor(bad) else theirs  # torch's inner Chi2 is not told
        assert ours == theirs, (at, bad)
    values = [*odd, torch.ones(2), *[1.0] * (validate_args is not False)]
    for method, value in itertools.product(("log_prob", "cdf"), values):
        ours, theirs = (outcome(scored, cls, method, value) for cls in both)
        assert ours == theirs, (method, value)


@families(lambda family: family.has_namesake and family.has_kl)
@pytest.mark.filterwarnings("error")  # torch warns of a rule that is ambiguous
@pytest.mark.parametrize("divergence", [tr.kl_divergence, td.kl_divergence], ids=["tr", "td"])
def test_kl_takes_torchs_class_on_either_side(family, divergence):
    raws = family.raws("softplus", (3,)), family.raws("log_variance", (2, 1))
    ps, qs = family.pair("softplus", raws[0]), family.pair("log_variance", raws[1])
    for p, q in itertools.product(ps, qs):
        exact = td.kl_divergence(ps[1], qs[1])
        assert_same_with_gradients(divergence(p, q), exact, [*raws[0], *raws[1]])


@with_namesake
@pytest.mark.filterwarnings("error")
def test_kl_with_another_family_is_torchs_or_missing_as_there(family):
    raws, one = family.raws("softplus", (3,)), torch.ones(3, dtype=F64)
    ours, theirs = family.pair("softplus", raws)
    kinds = td.Normal, td.Laplace, td.LogNormal, td.Gumbel, td.Gamma, td.Beta, td.Uniform, td.Pareto
    others = [kind(one / 2, one * 2) for kind in kinds] + [td.Exponential(one)]
    others += [td.TransformedDistribution(td.Laplace(one, one), [td.ExpTransform()])]
    mirrored = [getattr(tr.distributions, kind.__name__)(one / 2, one * 2) for kind in kinds]
    pairs = [*zip(others, others, strict=True), *zip(mirrored, others, strict=False)]
    for (other, their_other), order in itertools.product(pairs, (1, -1)):
        found = outcome(tr.kl_divergence, *(ours, other)[::order])
        expected = outcome(td.kl_divergence, *(theirs, their_other)[::order])
        if isinstance(expected, type):
            assert found is expected, (other, order)
        elif expected.isfinite().all():
            assert_same_with_gradients(found, expected, raws)
        else:
            assert_close(found, expected)


@every_family
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda q: pickle.loads(pickle.dumps(q))], ids=["deepcopy", "pickle"]
)
def test_a_copy_has_the_same_law_and_its_own_parameters(family, copied):
    for form in FORMS:
        raws = family.raws(form, (5,))
        ours, theirs = family.pair(form, raws)
        ours.rsample()
        value = make_argument(family.value, form, (2, 5), F64)
        expected, twin = theirs.log_prob(value), copied(ours)
        assert (type(twin), repr(twin)) == (family.ours, repr(ours))
        with torch.no_grad():
            raws[0].add_(1)
        assert_close(twin.log_prob(value), expected)
        assert twin.log_prob(value).requires_grad
        assert not torch.allclose(ours.log_prob(value), expected)
