"""`noise=` through the public methods. tests/kernels/test_chosen_noise.py has the noise itself."""

import numpy as np
import pytest
import torch
from devices import generators, seeded_generator
from scipy import special
from scipy.stats import qmc
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor

# The map from a Normal draw to the family's.
MAPS = {
    tr.Normal: td.identity_transform,
    tr.TanhNormal: td.TanhTransform(),
    tr.LogNormal: td.ExpTransform(),
}
METHODS = ["sample", "rsample", "sample_and_log_prob", "rsample_and_log_prob"]
each_family = pytest.mark.parametrize("family", MAPS)
each_method = pytest.mark.parametrize("method", [*METHODS, "path_only"])
each_kind = pytest.mark.parametrize("kind", ["antithetic", "sobol"])


def parameters(dtype=torch.float64):
    rows = [0.1, -0.2, 0.3], [0.5, 0.4, 0.6]
    return [torch.nn.Parameter(T(row, dtype=dtype)) for row in rows]


def wrapped(wrapper, family, loc, scale):
    if wrapper == "module":
        return tr.nn.Distribution(family, loc=loc, scale=scale)
    return tr.Independent(family(loc, scale), 1) if wrapper == "Independent" else family(loc, scale)


def call(dist, method, *arguments, **options):
    """The value, and the log-prob if the method has one."""
    if method == "path_only":
        return dist.rsample_and_log_prob(*arguments, path_only=True, **options)
    found = getattr(dist, method)(*arguments, **options)
    return found if method.endswith("log_prob") else (found,)


def on_torch(family, method, loc, scale, noise):
    value = MAPS[family](loc + scale * noise)
    value = value.detach() if method.startswith("sample") else value
    if method in METHODS[:2]:
        return (value,)
    normal = td.Normal(*(each.detach() if method == "path_only" else each for each in (loc, scale)))
    return value, td.TransformedDistribution(normal, MAPS[family]).log_prob(value)


def noise_of(family, value, loc, scale):
    return ((MAPS[family].inv(value) - loc) / scale).detach()


def assert_same(found, right, leaves):
    assert_close(found, right)
    for pair in zip(found, right, strict=True):
        assert pair[0].requires_grad == pair[1].requires_grad
        if pair[0].requires_grad:
            options = {"retain_graph": True, "materialize_grads": True}
            assert_close(*(torch.autograd.grad(y.sin().sum(), leaves, **options) for y in pair))


def assert_is(kind, noise):
    """`noise` has a row for each of a power of two of draws."""
    noise, count = noise.flatten(1).cpu(), len(noise)
    if kind == "antithetic":
        assert_close(noise[count // 2 :], -noise[: count // 2])
        assert noise.abs().float().unique().numel() >= noise.numel() // 2
        return
    cells = (special.ndtr(noise.numpy()) * count).astype(int)
    points = qmc.Sobol(noise.shape[1], scramble=False).random(count)
    assert np.array_equal(cells ^ cells[0], (points * count).astype(int))


@pytest.mark.parametrize("wrapper", ["bare", "Independent", "module"])
@each_method
@each_family
def test_a_tensor_is_the_noise_and_nothing_is_drawn(family, method, wrapper):
    leaves, generator = parameters(), seeded_generator(0)
    dist = wrapped(wrapper, family, *leaves)
    noises = [torch.randn(shape, dtype=torch.float64) for shape in [(4, 3), (4, 1), ()]]
    states = generators().get_rng_state(), generator.get_state()
    for noise, source in zip(noises, [None, generator, None], strict=True):
        for learned in ([], [noise.clone().requires_grad_()]):
            noise = learned[0] if learned else noise
            value, *scores = on_torch(family, method, *leaves, noise.expand(4, 3))
            scores = [each.sum(-1) if wrapper == "Independent" else each for each in scores]
            found = call(dist, method, (4,), noise=noise, generator=source)
            assert_same(found, (value, *scores), leaves + learned)
    assert_close((generators().get_rng_state(), generator.get_state()), states)


@pytest.mark.parametrize("wrapper", ["bare", "Independent", "module"])
@each_kind
@each_method
@each_family
def test_a_name_chooses_the_noise(family, method, kind, wrapper):
    leaves = parameters()
    found = call(wrapped(wrapper, family, *leaves), method, (8, 2), noise=kind)
    noise = noise_of(family, found[0], *leaves)
    assert_is(kind, noise)
    value, *scores = on_torch(family, method, *leaves, noise)
    scores = [each.sum(-1) if wrapper == "Independent" else each for each in scores]
    assert_same(found, (value, *scores), leaves)


@each_kind
@pytest.mark.parametrize("wrap", [lambda dist: dist, lambda dist: tr.nn.Joint([dist])])
def test_each_call_is_fresh_and_a_generator_repeats_it(wrap, kind):
    dist, state = wrap(tr.Normal(*parameters())), generators().get_rng_state()
    a, b, c = (dist.sample((4,), noise=kind, generator=seeded_generator(n))[0] for n in (1, 1, 2))
    assert torch.equal(a, b) and (a != c).all()
    assert torch.equal(generators().get_rng_state(), state)
    assert (dist.sample((4,), noise=kind)[0] != dist.sample((4,), noise=kind)[0]).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@each_family
def test_the_noises_dtype_does_not_change_the_draws(family, dtype):
    leaves, noise = parameters(dtype), torch.randn(4, 3, dtype=torch.float64)
    right = on_torch(family, METHODS[3], *(each.double() for each in leaves), noise)
    found = family(*leaves).rsample_and_log_prob((4,), noise=noise)
    assert_close(found, [each.to(dtype) for each in right])


@each_family
def test_a_buffer_of_noise_may_be_refilled_before_backward(family):
    leaves, buffer = parameters(), torch.randn(2, 3, dtype=torch.float64)
    right = on_torch(family, METHODS[3], *leaves, buffer[0].clone())
    dist = family(*leaves)
    found = dist.rsample_and_log_prob(noise=buffer[0])
    buffer.normal_()
    assert_same((*found, dist.log_prob(found[0])), (*right, right[1]), leaves)


@pytest.mark.parametrize("noise", ["antithetic", "sobol", T(0.5)], ids=str)
@pytest.mark.parametrize(("family", "loc"), [(tr.TanhNormal, 12.0), (tr.LogNormal, -200.0)])
def test_a_saturated_draw_is_still_known(family, loc, noise):
    loc = T(loc, requires_grad=True)
    dist = family(loc, 0.3)
    _, right = dist.rsample_and_log_prob((4,), noise=noise, generator=seeded_generator(0))
    value = dist.rsample((4,), noise=noise, generator=seeded_generator(0))
    assert_same([dist.log_prob(value)], [right], [loc])


@pytest.mark.parametrize(
    ("family", "loc", "slope"), [(tr.TanhNormal, 12.0, 2.0), (tr.LogNormal, -200.0, -1.0)]
)
@pytest.mark.parametrize("wrapper", ["bare", "Independent"])
def test_path_only_is_right_for_a_saturated_draw_of_learned_noise(wrapper, family, loc, slope):
    loc, noise = T([loc], requires_grad=True), T([0.5], requires_grad=True)
    dist = wrapped(wrapper, family, loc, 0.25)
    _, log_prob = dist.rsample_and_log_prob(noise=noise, path_only=True)
    assert_close(log_prob, dist.rsample_and_log_prob(noise=noise)[1])
    by_draw = T([slope - 0.5 / 0.25])
    assert_close(torch.autograd.grad(log_prob.sum(), [loc, noise]), (by_draw, by_draw * 0.25))


@each_family
def test_path_only_of_learned_noise_is_right_to_the_second_order_and_in_forward_mode(family):
    def ours(loc, raw, noise):
        return call(family(loc, tr.Softplus(raw)), "path_only", noise=noise)[1].sum()

    def theirs(loc, raw, noise):
        return on_torch(family, "path_only", loc, torch.nn.functional.softplus(raw), noise)[1].sum()

    point = (*parameters(), torch.randn(3, dtype=torch.float64))
    assert_close(*(torch.autograd.functional.hessian(each, point) for each in (ours, theirs)))
    assert_close(*(torch.func.jacfwd(each, 2)(*point) for each in (ours, theirs)))


class Passing(tr.Normal):
    def rsample(self, sample_shape=(), **options):
        self.calls = getattr(self, "calls", 0) + 1
        return super().rsample(sample_shape, **options)


class ForTorch(tr.Normal):
    def rsample(self, sample_shape=()):
        return super().rsample(sample_shape)


@each_kind
@each_method
def test_a_joints_members_are_parts_of_one_draw(method, kind):
    families = [tr.Normal, tr.TanhNormal, tr.Normal, tr.LogNormal, tr.Normal, tr.Normal]
    pairs = [parameters() for _ in families]
    members = [
        tr.nn.Normal(*pairs[0]),
        tr.Independent(tr.TanhNormal(*pairs[1]), 1),
        Passing(*pairs[2]),
        wrapped("module", tr.LogNormal, *pairs[3]),
        td.Normal(*pairs[4]),
        td.Independent(tr.Normal(*pairs[5]), 1),
    ]
    values, *total = call(tr.nn.Joint(members), method, (8,), noise=kind)
    noises = [noise_of(f, x, *pair) for f, x, pair in zip(families, values, pairs, strict=True)]
    assert_is(kind, torch.cat(noises, 1))
    rows = zip(families, pairs, noises, strict=True)
    right, *scores = zip(*(on_torch(f, method, *pair, z) for f, pair, z in rows), strict=True)
    right += tuple(torch.cat(each, 1).sum(1) for each in scores)
    assert_same((*values, *total), right, [each for pair in pairs for each in pair])


def test_a_joints_members_keep_their_dtypes_and_devices():
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    members = [tr.Normal(T(0.0, dtype=dtype), 1.0) for dtype in dtypes]
    members.append(tr.Normal(T(0.0, device="cpu"), torch.ones(2)))
    members.append(tr.Independent(Passing(torch.zeros(2), 1.0), 1))
    values = tr.nn.Joint(members).rsample((2,), noise="antithetic")
    assert [each.dtype for each in values[:4]] == dtypes
    assert all((each[0] == -each[1]).all() and each.all() for each in values)


def test_a_joint_knows_its_saturated_draws():
    joint = tr.nn.Joint([tr.TanhNormal(12.0, 0.3), tr.LogNormal(-200.0, 1.0)])
    values, log_prob = joint.rsample_and_log_prob((4,), noise="sobol")
    assert_close(joint.log_prob(values), log_prob)


@pytest.mark.parametrize("method", ["rsample", "rsample_and_log_prob"])
@pytest.mark.parametrize(
    "member",
    [
        lambda: tr.nn.Categorical(torch.ones(2)),
        lambda: td.Gamma(1.0, 1.0),
        lambda: tr.Independent(td.Gamma(torch.ones(2), 1.0), 1),
        lambda: ForTorch(0.0, 1.0),
        lambda: tr.nn.Distribution(ForTorch, loc=0.0, scale=1.0),
    ],
)
def test_a_joint_names_a_member_that_takes_no_noise(member, method):
    joint = tr.nn.Joint({"fine": tr.Normal(0.0, 1.0), "odd": member()})
    with pytest.raises(TypeError, match=r"member 'odd'.* takes no noise="):
        getattr(joint, method)((2,), noise="sobol")


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "path_only"])
@pytest.mark.parametrize("wrapper", ["bare", "Independent"])
def test_an_override_gets_the_noise_or_is_named(wrapper, method):
    leaves, noise = parameters(), torch.randn(3, dtype=torch.float64)
    dist = wrapped(wrapper, Passing, *leaves)
    value, log_prob = on_torch(tr.Normal, method, *leaves, noise)
    right = value, log_prob if wrapper == "bare" else log_prob.sum()
    assert_same(call(dist, method, noise=noise), right, leaves)
    assert getattr(dist, "base_dist", dist).calls == 1
    with pytest.raises(TypeError, match="rsample of ForTorch takes no noise="):
        call(wrapped(wrapper, ForTorch, *leaves), method, noise=noise)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("wrapper", ["Independent", "module"])
def test_a_wrapper_does_not_drop_noise_that_its_family_cannot_take(wrapper, method):
    with pytest.raises(TypeError, match="Cauchy takes no noise="):
        call(wrapped(wrapper, td.Cauchy, *parameters()), method, (2,), noise="sobol")


@pytest.mark.parametrize(
    ("sample_shape", "noise", "error", "message"),
    [
        ((2,), "Sobol", ValueError, "noise must be"),
        ((2,), 0.5, TypeError, "noise must be"),
        ((2,), np.zeros(3), TypeError, "noise must be"),
        ((2,), T([1, 2, 3]), TypeError, "noise must be"),
        ((2,), torch.zeros(2), (TypeError, ValueError), "noise"),
        ((), torch.zeros(2, 3), (TypeError, ValueError), "noise"),
        ((), "sobol", ValueError, "sample_shape"),
        ((3,), "antithetic", ValueError, "even"),
        ((2, 7068), "sobol", ValueError, "21201"),
    ],
)
def test_bad_noise_is_an_error_that_says_so(sample_shape, noise, error, message):
    dists = [family(*parameters()) for family in MAPS]
    for dist in [*dists, tr.Independent(dists[0], 1), tr.nn.Joint(dists[:1])]:
        for method in [*METHODS, "path_only"]:
            with pytest.raises(error, match=message):
                call(dist, method, sample_shape, noise=noise)
