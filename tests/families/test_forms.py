"""`Exp` and `Softplus` as a caller uses them, against the tensor made by hand."""

import copy
import io
import math
import pickle

import mpmath
import pytest
import torch
from form_table import clamp_by_hand
from torch import distributions as td
from torch.nn.functional import softplus
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
INF = math.inf

# A form, and the same by hand.
FORMS = {
    "exp": (tr.Exp, torch.exp),
    "clamped": (
        lambda raw: tr.Exp(raw, factor=0.5, clamp=(-1, 0.5)),
        lambda raw: (0.5 * clamp_by_hand(raw, -1, 0.5)).exp(),
    ),
    "negative": (
        lambda raw: tr.Exp(raw, factor=-0.5, clamp=(None, 0.5)),
        lambda raw: (-0.5 * clamp_by_hand(raw, None, 0.5)).exp(),
    ),
    "softplus": (tr.Softplus, softplus),
    "floor": (lambda raw: tr.Softplus(raw, floor=0.25), lambda raw: 0.25 + softplus(raw)),
}
each_form = pytest.mark.parametrize(("form", "by_hand"), FORMS.values(), ids=FORMS)
each_family = pytest.mark.parametrize("family", [tr.Normal, tr.TanhNormal, tr.LogNormal])


def raw_leaf():
    """Beyond each bound of the clamp, on each, and between them."""
    return T([-1.5, -1.0, 0.2, 0.5, 0.8], requires_grad=True)


def seeded(draw, *arguments):
    torch.manual_seed(1)
    return draw(*arguments)


def assert_same(found, right, *leaves):
    assert_close(found, right)
    assert_close(*(torch.autograd.grad(each.sum(), leaves) for each in (found, right)))


@each_form
@each_family
def test_one_that_is_built_once_sees_every_step(family, form, by_hand):
    raw, value = raw_leaf(), T(0.3)
    dist = family(0.1, form(raw))
    wide = dist.expand((2, 5))
    for _ in range(2):
        assert_same(dist.scale, by_hand(raw), raw)
        assert_same(dist.log_prob(value), family(0.1, by_hand(raw)).log_prob(value), raw)
        assert_same(seeded(wide.rsample), seeded(family(0.1, by_hand(raw)).rsample, (2,)), raw)
        raw.grad = torch.ones(5)
        torch.optim.SGD([raw], lr=0.25).step()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@each_family
def test_one_that_is_built_or_expanded_with_gradients_off_is_a_copy(family, mode):
    raw, value = raw_leaf(), T(0.3, requires_grad=True)
    right, live = family(0.1, softplus(raw.detach())), family(0.1, tr.Softplus(raw))
    with mode():
        copies = family(0.1, tr.Softplus(raw)), live.expand((5,))
    with torch.no_grad():
        raw.add_(1)
    for old in copies:
        assert not (old.scale.requires_grad or old.rsample().requires_grad)
        assert_same(old.log_prob(value), right.log_prob(value), value)


@pytest.mark.parametrize("family", [tr.Normal, tr.TanhNormal])
def test_log_scale_is_exp(family):
    raw = raw_leaf()
    pair = family(0.1, log_scale=raw), family(0.1, tr.Exp(raw))
    assert_close(*(seeded(each.rsample_and_log_prob) for each in pair), rtol=0, atol=0)
    assert repr(pair[0]) == repr(pair[1])


@each_family
def test_the_attribute_is_an_ordinary_tensor_and_a_read_changes_nothing(family):
    raw = raw_leaf()
    dist = family(torch.zeros(2, 1), tr.Softplus(raw))
    with torch.inference_mode():
        dist.scale.zero_()
    assert type(dist.scale) is torch.Tensor
    assert_same(dist.scale, softplus(raw).expand(2, 5), raw)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float16, torch.bfloat16, torch.float64])
@each_form
def test_raw_may_have_any_real_dtype(form, by_hand, dtype):
    raw = T([-2, 0, 1], dtype=dtype)
    result = dtype if dtype.is_floating_point else torch.float32
    dist, right = tr.Normal(0.0, form(raw)), td.Normal(0.0, by_hand(raw.double()))
    assert_close(dist.scale, right.scale.to(result))
    assert_close(dist.log_prob(T(3.0, dtype=result)), right.log_prob(T(3.0)).to(result))
    assert_close(dist.cdf(T(0.5, dtype=result)), right.cdf(T(0.5)).to(result))


def test_a_bound_may_be_beyond_the_dtype():
    dist = tr.Normal(0.0, tr.Exp(T([1.0], dtype=torch.float16), clamp=(-1e5, 1e5)))
    assert dist.scale.item() == pytest.approx(math.e, rel=1e-3)


@pytest.mark.parametrize("family", [tr.Normal, tr.TanhNormal])
def test_an_assignment_replaces_the_form(family):
    raw, value = raw_leaf(), T(0.3)
    dist = family(0.1, tr.Exp(T(3.0), factor=2))
    for given, scale in [(tr.Softplus(raw), softplus), (raw + 2, lambda raw: raw + 2)]:
        dist.scale = given
        assert dist.batch_shape == (5,)
        assert_same(dist.log_prob(value), family(0.1, scale(raw)).log_prob(value), raw)


def test_a_form_that_is_assigned_with_gradients_off_is_a_copy():
    raw, dist = raw_leaf(), tr.Normal(0.0, 1.0)
    with torch.no_grad():
        dist.scale = tr.Softplus(raw)
        raw.add_(1)
    assert_close(dist.scale, softplus(raw_leaf()))
    assert not dist.rsample().requires_grad


def test_a_repr_shows_the_form():
    form = tr.Exp(torch.zeros(3), factor=0.5, clamp=(None, 2))
    shown = "Exp(torch.Size([3]), factor=0.5, clamp=(None, 2.0))"
    assert repr(form) == shown
    assert repr(tr.Normal(0.0, form)) == f"Normal(loc: torch.Size([3]), scale: {shown})"
    assert "scale: Softplus(2.0, floor=1.0)" in repr(tr.LogNormal(0.0, tr.Softplus(2.0, floor=1)))
    assert "scale: Softplus(() learned)" in repr(tr.nn.Normal(0.0, tr.Softplus(2.0)))


def test_the_entropy_is_right_where_a_softplus_underflows():
    raw = T(-120.0, requires_grad=True)
    entropy = tr.Normal(0.0, tr.Softplus(raw)).entropy()
    assert entropy.item() == pytest.approx(-118.5811, abs=1e-4)
    assert torch.autograd.grad(entropy, raw)[0] == 1


def exact(kind, x, factor=1, clamp=(-INF, INF), floor=0):
    """The log of the parameter, and its slope."""
    x = mpmath.mpf(x)
    if kind is tr.Exp:
        return factor * min(max(x, clamp[0]), clamp[1]), factor * (clamp[0] <= x <= clamp[1])
    value = floor + mpmath.log1p(mpmath.exp(x))
    return mpmath.log(value), 1 / (1 + mpmath.exp(-x)) / value


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("kind", "options", "more"),
    [
        (tr.Exp, {}, [INF]),
        (tr.Exp, {"factor": -0.5}, [-INF]),
        (tr.Exp, {"factor": 0.5, "clamp": (-30, 20)}, [-INF, INF]),
        (tr.Exp, {"factor": -2, "clamp": (-30, 20)}, [-INF, INF]),
        (tr.Softplus, {}, [INF]),
        (tr.Softplus, {"floor": 1e-3}, [-INF, INF]),
    ],
)
def test_the_log_is_right_at_the_extremes(kind, options, more, dtype):
    points = [-1e4, -800, -100, -41, -30.5, -30, -17, 0, 17, 20, 20.5, 41, 100, 1e4, *more]
    raw = T(points, dtype=dtype, requires_grad=True)
    logs, slopes = T([[*map(float, exact(kind, x, **options))] for x in points], dtype=dtype).T
    dist, half_log_tau = tr.Normal(0.0, kind(raw, **options)), math.log(math.tau) / 2
    for found in (
        dist.entropy() - 0.5,
        -dist.log_prob(raw.new_zeros(())),
        -dist.rsample_and_log_prob(noise=raw.new_zeros(()))[1],
    ):
        assert_close(found, logs + half_log_tau)
        is_finite = logs.isfinite()
        (gradient,) = torch.autograd.grad(found[is_finite].sum(), raw)
        assert_close(gradient[is_finite], slopes[is_finite])


@pytest.mark.parametrize("kind", [tr.Exp, tr.Softplus])
@each_family
def test_an_element_that_the_loss_leaves_out_has_a_gradient_of_0(family, kind):
    raw = T([0.0, INF, math.nan], requires_grad=True)
    dist = family(0.0, kind(raw), validate_args=False)
    for found in (dist.rsample(), *dist.rsample_and_log_prob(), dist.log_prob(T(0.5))):
        assert not torch.autograd.grad(found[0], raw, retain_graph=True)[0][1:].any()


@each_family
@pytest.mark.parametrize(
    "form",
    [tr.Exp(-INF), tr.Exp(INF, factor=-1), tr.Softplus(-INF), tr.Softplus(math.nan, floor=1)],
    ids=repr,
)
def test_validation_refuses_nan_and_an_infinity_that_gives_0(family, form):
    with pytest.raises(ValueError, match=r"parameter (log_)?scale"):
        family(0.0, form)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (tr.Softplus, {"floor": -1}, ValueError, "floor"),
        (tr.Softplus, {"floor": 1e-42}, ValueError, "floor"),
        (tr.Softplus, {"floor": math.nan}, ValueError, "floor"),
        (tr.Softplus, {"floor": T(1.0)}, TypeError, "floor must be a number"),
        (tr.Exp, {"factor": 0}, ValueError, "factor"),
        (tr.Exp, {"factor": INF}, ValueError, "factor"),
        (tr.Exp, {"clamp": (2, 1)}, ValueError, "clamp"),
        (tr.Exp, {"clamp": (math.nan, 1)}, ValueError, "clamp"),
        (tr.Exp, {"clamp": (None, -INF)}, ValueError, "clamp"),
        (tr.Exp, {"clamp": 2}, TypeError, "clamp must be a pair"),
        (tr.Exp, {"clamp": (T(0.0), 1)}, TypeError, "clamp must be a number"),
        (tr.Exp, {"raw": tr.Softplus(0.0)}, TypeError, "raw"),
    ],
)
def test_a_bad_option_is_named(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(**{"raw": 0.0, **options})


MISPLACED = [
    ("loc", lambda form: tr.Normal(form, 1.0)),
    ("loc", lambda form: tr.TanhNormal(form, 1.0)),
    ("loc", lambda form: tr.LogNormal(form, 1.0)),
    ("loc", lambda form: setattr(tr.Normal(0.0, 1.0), "loc", form)),
    ("log_scale", lambda form: tr.Normal(0.0, log_scale=form)),
    ("high", lambda form: tr.TanhNormal(0.0, 1.0, high=form)),
    ("value", lambda form: tr.Normal(0.0, 1.0, False).log_prob(form)),
    ("std", lambda form: tr.normal(0.0, form)),
    ("logits", lambda form: tr.Categorical(logits=form)),
    ("probs", lambda form: tr.Multinomial(2, probs=form)),
    ("logits", lambda form: tr.multinomial(logits=form)),
    ("loc", lambda form: tr.nn.Normal(form, 1.0)),
    ("log_scale", lambda form: tr.nn.Normal(0.0, log_scale=form)),
    ("probs", lambda form: tr.nn.Categorical(form)),
    ("probs", lambda form: tr.nn.Distribution(td.Bernoulli, probs=form)),
    ("scale", lambda form: tr.nn.Normal(0.0, lambda: form)),
]


@pytest.mark.parametrize(("name", "use"), MISPLACED, ids=[name for name, _ in MISPLACED])
def test_a_form_where_none_goes_is_an_error_that_names_both(name, use):
    with pytest.raises((TypeError, ValueError), match=rf"{name}.*(Softplus|form)"):
        use(tr.Softplus(-torch.ones(2)))


class Doubled(torch.nn.Module):
    def __init__(self, result):
        super().__init__()
        self.half_of = torch.nn.Parameter(result / 2)

    def forward(self):
        return 2 * self.half_of


class Widened(tr.Normal):
    def __init__(self, loc, scale):
        super().__init__(loc, 2 * scale)


# How raw is given, its key in a state_dict, and what raw is from that entry.
SOURCES = {
    "initial": (torch.clone, "raw.{}", 1),
    "fixed": (torch.clone, "raw.{}", 1),
    "parameter": (torch.nn.Parameter, "given.{}", 1),
    "callable": (Doubled, "given.{}.half_of", 2),
}
# A family, the name of its positive argument, and its other arguments.
FAMILIES = {
    "nn.Normal": (tr.Normal, "scale", {"loc": 0.1}),
    "TanhNormal": (tr.TanhNormal, "scale", {"loc": 0.1}),
    "LogNormal": (tr.LogNormal, "scale", {"loc": 0.1}),
    "subclass": (Widened, "scale", {"loc": 0.1}),
    "torch's": (td.Gamma, "rate", {"concentration": 2.0}),
}


def module_of(kind, source, form, raw):
    family, name, others = FAMILIES[kind]
    arguments = {name: form(SOURCES[source][0](raw.detach())), **others}
    fixed = [name] if source == "fixed" else []
    if kind == "nn.Normal":
        return tr.nn.Normal(**arguments, fixed=fixed)
    return tr.nn.Distribution(family, **arguments, fixed=fixed)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_module_applies_the_form_at_every_use(kind, source):
    (family, name, others), (_, key, times) = FAMILIES[kind], SOURCES[source]
    (form, by_hand), value = FORMS["clamped"], torch.full((5,), 0.3)
    module = module_of(kind, source, form, raw_leaf())
    held = module.state_dict(keep_vars=True)[key.format(name)]
    assert_close(held * times, raw_leaf())
    assert any(held is each for each in module.parameters()) == (source != "fixed")

    def right():
        return family(**others, **{name: by_hand(held * times)}).log_prob(value)

    with torch.no_grad():
        old, before = module(), right()
        held.sub_(0.125)
    assert_close(old.log_prob(value), before)
    assert not old.log_prob(value).requires_grad
    joint = tr.nn.Joint([module, tr.Normal(0.0, 1.0)])
    both = joint.log_prob([value, T(0.0)]) + math.log(math.tau) / 2
    for found, wanted in [(module.log_prob(value), right()), (both, right().sum())]:
        if source == "fixed":
            assert_close(found, wanted)
        else:
            assert_same(found, wanted, held)


@pytest.mark.not_emulated
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_module_is_saved_and_copied_with_its_form(kind, source):
    (family, name, others), (form, by_hand), value = FAMILIES[kind], FORMS["floor"], T(0.3)
    module = module_of(kind, source, form, raw_leaf())
    loaded, file = module_of(kind, source, form, torch.zeros(5)), io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    twins = [loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))]
    for each in module.state_dict().values():
        each.zero_()
    right = family(**others, **{name: by_hand(raw_leaf())}).log_prob(value)
    for twin in twins:
        assert_close(twin.log_prob(value), right)


@pytest.mark.parametrize(("saved", "loading"), [("initial", "fixed"), ("fixed", "initial")])
def test_raw_means_the_same_learned_or_fixed(saved, loading):
    module = module_of("nn.Normal", loading, tr.Softplus, torch.zeros(5))
    module.load_state_dict(module_of("nn.Normal", saved, tr.Softplus, raw_leaf()).state_dict())
    assert_close(module.scale, softplus(raw_leaf()))


def test_a_module_refuses_a_computed_raw():
    with pytest.raises(ValueError, match="scale was computed"):
        tr.nn.Normal(0.0, tr.Softplus(raw_leaf() * 2))


def test_an_argument_with_no_constraint_is_learned_through_its_form():
    module = tr.nn.Distribution(td.RelaxedBernoulli, temperature=tr.Softplus(-1.0), logits=0.0)
    assert_same(module.temperature, softplus(module.raw.temperature), module.raw.temperature)


@pytest.mark.parametrize("make", [tr.Normal, tr.nn.Normal], ids=["plain", "modules"])
def test_the_members_of_a_joint_have_a_form_each(make):
    raws, (forms, by_hand) = [raw_leaf() for _ in FORMS], zip(*FORMS.values(), strict=True)
    if make is tr.nn.Normal:
        raws = [raw.detach() for raw in raws]
    members = [make(torch.ones(5), form(raw)) for form, raw in zip(forms, raws, strict=True)]
    if make is tr.nn.Normal:
        raws = [each.raw.scale for each in members]
    joint, prior = tr.nn.Joint(members), td.Normal(0.0, 2.0)

    def right():
        return td.Normal(1.0, torch.cat([f(raw) for f, raw in zip(by_hand, raws, strict=True)]))

    assert_same(joint.entropy(), right().entropy().sum(), *raws)
    assert_same(tr.kl_divergence(joint, prior), td.kl_divergence(right(), prior).sum(), *raws)
    values, log_prob = joint.sample_and_log_prob()
    assert_same(log_prob, right().log_prob(torch.cat(values)).sum(), *raws)


def test_a_gradient_stays_finite_where_one_over_a_softplus_squared_is_huge():
    raw = T(-30.0, requires_grad=True)
    (found,) = torch.autograd.grad(tr.Normal(0.0, tr.Softplus(raw)).log_prob(T(1.0)), raw)
    assert found.item() == pytest.approx(math.exp(60), rel=1e-5)


@pytest.mark.parametrize("fixed", [(), ("scale",)])
def test_a_scale_that_was_saved_with_no_form_does_not_load_under_one(fixed):
    with pytest.raises(RuntimeError, match=r"raw\.scale was saved with no form"):
        tr.nn.Normal(0.0, tr.Softplus(0.0)).load_state_dict(
            tr.nn.Normal(0.0, 3.0, fixed=fixed).state_dict()
        )
