"""KL, Independent, TanhNormal and path-only gradients, beyond their rows in test_ops.py."""

import copy
import math
import pickle
import warnings
from pathlib import Path

import mpmath
import pytest
import torch
from devices import seeded_generator
from family_table import squashed
from scipy import integrate
from torch import distributions as td

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def leaves(*values, dtype=torch.float32):
    return [T(each, dtype=dtype, requires_grad=True) for each in values]


def close_to(exact, rel):
    return pytest.approx(float(exact), rel=rel, abs=0)


def test_kl_where_a_ratio_of_scales_is_out_of_range():
    assert tr.kl_divergence(tr.Normal(0, 1e-25), tr.Normal(0, 1)).item() == pytest.approx(57.06463)
    p_scale, q_scale = leaves(1e-30, 1e30)
    kl = tr.kl_divergence(tr.Normal(0, p_scale), tr.Normal(0, q_scale))
    assert kl.item() == pytest.approx(60 * math.log(10) - 0.5)
    found = torch.autograd.grad(kl, (p_scale, q_scale))
    assert [each.item() for each in found] == [close_to(-1e30, 1e-6), close_to(1e-30, 1e-6)]
    tiny = [tr.Normal(1, log_scale=each) for each in (-200, -201)]
    assert tr.kl_divergence(*tiny).item() == pytest.approx(math.exp(2) / 2 - 1.5)
    for p, q in ((math.inf, 1.0), (1.0, math.inf), (1e30, 1e-30)):
        assert tr.kl_divergence(tr.Normal(0, p), tr.Normal(0, q)) == math.inf


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("form", ["scale", "log_scale"])
@pytest.mark.parametrize("gap", [1e-6, -1e-4, 0.01, 0.049, -0.06, 0.12, -0.13, 0.18, 0.6])
@pytest.mark.parametrize("size", [1.0, 3e-20])
def test_the_kl_of_close_normals_keeps_its_digits(dtype, form, gap, size):
    spreads = (size * (1 + gap), size) if form == "scale" else (gap + size, size)
    p, q = leaves(*spreads, dtype=dtype)
    kl = tr.kl_divergence(*(tr.Normal(torch.ones_like(p), **{form: each}) for each in (p, q)))
    with mpmath.workdps(60):
        a, b = mpmath.mpf(p.item()), mpmath.mpf(q.item())
        ratio = a / b if form == "scale" else mpmath.exp(a - b)
        rel = 64 * torch.finfo(dtype).eps
        assert kl.item() == close_to((ratio**2 - 1) / 2 - mpmath.log(ratio), rel)
        slope = (ratio**2 - 1) / (a if form == "scale" else 1)
        assert torch.autograd.grad(kl, p)[0].item() == close_to(slope, rel)


@pytest.mark.parametrize("wrap", [tr.Independent, td.Independent])
@pytest.mark.parametrize("family", [tr.Normal, td.Normal])
def test_the_rules_are_registered_with_no_ambiguity(wrap, family):
    loc, scale = torch.randn(4, 3, 2), torch.rand(2) + 0.5
    exact = td.kl_divergence(td.Normal(loc, scale), td.Normal(0.0, 2.0)).sum((1, 2))
    back = td.kl_divergence(td.Normal(0.0, 2.0), td.Normal(loc, scale)).sum((1, 2))
    p = tr.Independent(tr.Independent(tr.Normal(loc, scale), 1), 1)
    q = wrap(family(0.0, 2.0).expand((3, 2)), 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(td.kl_divergence(p, q), exact)
        torch.testing.assert_close(td.kl_divergence(q, p), back)
    with pytest.raises(NotImplementedError, match="event dimensions"):
        td.kl_divergence(p, wrap(family(loc, scale), 1))


@pytest.mark.parametrize("dims", [0, 1, 2])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: tr.Normal(x, 2.0), lambda x: td.Normal(x, 2.0)),
        (lambda x: tr.Categorical(logits=x), lambda x: td.Categorical(logits=x)),
        (lambda x: td.Laplace(x, 2.0), lambda x: td.Laplace(x, 2.0)),
    ],
)
def test_independent_is_torchs(ours, theirs, dims):
    x = torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True)
    p, reference = tr.Independent(ours(x), dims), td.Independent(theirs(x), dims)
    draws = [p.sample_and_log_prob((2,), generator=seeded_generator(1)) for _ in "ab"]
    value, log_prob = draws[0]
    assert torch.equal(value, draws[1][0])

    def results(q, wrap, family, score):
        found = [score, q.log_prob(value), q.log_prob(value.flatten()[0].expand(q.event_shape))]
        found += [q.entropy(), td.kl_divergence(q, wrap(family(x.cos()), dims))]
        found.append(q.expand((6, *q.batch_shape)).log_prob(value[0]))
        return found, [
            torch.autograd.grad(each.sin().sum() + 0 * x.sum(), x, retain_graph=True)
            for each in found
        ]

    torch.testing.assert_close(
        results(p, tr.Independent, ours, log_prob),
        results(reference, td.Independent, theirs, reference.log_prob(value)),
    )


def test_independent_sums_inside_the_kernel():
    loc = torch.randn(4, 3, requires_grad=True)
    with tr.use_backend("native"):
        q, policy = (tr.Independent(each(loc, 1.0), 1) for each in (tr.Normal, tr.TanhNormal))
        sums = [q.log_prob(loc), q.rsample_and_log_prob()[1], td.kl_divergence(q, q)]
        sums += [policy.log_prob(loc.tanh()), policy.sample_and_log_prob()[1]]
    assert all("torchreparam" in each.grad_fn.name() and each.shape == (4,) for each in sums)


class Shifted(tr.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + 100

    def entropy(self):
        return super().entropy() + 100


def test_independent_honours_a_subclass():
    q, plain = (tr.Independent(each(torch.zeros(3), 1.0), 1) for each in (Shifted, tr.Normal))
    value, log_prob = q.rsample_and_log_prob()
    for found, base in ((log_prob, plain.log_prob(value)), (q.entropy(), plain.entropy())):
        torch.testing.assert_close(found, base + 300)


def test_a_saturated_action_has_a_finite_log_prob_and_the_right_gradient():
    (loc,) = leaves(10.0)
    log_prob = tr.TanhNormal(loc, 1.0).rsample_and_log_prob((400_000,))[1].double().mean()
    assert log_prob.item() == pytest.approx(17.19477, abs=0.01)
    assert torch.autograd.grad(log_prob, loc)[0].item() == pytest.approx(2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("loc", [-1e4, -60.0, 500.0])
def test_far_out_draws_stay_in_bounds_with_finite_gradients(dtype, loc):
    parameters = leaves(loc, 0.5, dtype=dtype)
    q = tr.TanhNormal(parameters[0], log_scale=parameters[1], low=0.1, high=0.7)
    for value, log_prob in (
        q.rsample_and_log_prob((50,)),
        q.rsample_and_log_prob((50,), path_only=True),
        q.sample_and_log_prob((50,)),
    ):
        assert q.support.check(value).all()
        assert log_prob.isfinite().all()
        found = torch.autograd.grad((value + log_prob).float().mean(), parameters)
        assert all(each.isfinite() for each in found)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bounds", [(-1.0, 1.0), (0.0, 3.0)])
def test_a_value_on_a_bound_scores_as_the_nearest_inside(dtype, bounds):
    (loc,) = leaves(10.0, dtype=dtype)
    q, edges = tr.TanhNormal(loc, 1.0, low=bounds[0], high=bounds[1]), T(bounds, dtype=dtype)
    log_prob = q.log_prob(edges)
    assert log_prob.isfinite().all()
    assert torch.equal(log_prob, q.log_prob(edges.nextafter(edges.flip(0))))
    assert torch.autograd.grad(log_prob.sum(), loc)[0].isfinite()


@pytest.mark.parametrize(("loc", "low"), [(1e-12, -1.0), (-20.0, 0.0)])
def test_a_value_near_zero_keeps_its_digits(loc, low):
    q = tr.TanhNormal(loc, abs(loc) * 1e-3, low=low)
    with mpmath.workdps(60):
        exact = low + (1 - low) * (1 + mpmath.tanh(loc)) / 2
    assert q.median.item() == close_to(exact, 1e-3)
    value, log_prob = q.rsample_and_log_prob((100,))
    assert value.median().item() == close_to(exact, 0.02)
    torch.testing.assert_close(q.log_prob(value), log_prob, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("loc", "scale", "low", "high"), [(0.3, 0.7, -1, 1), (-1, 1.2, 2, 7)])
def test_the_density_integrates_to_one(loc, scale, low, high):
    q = tr.TanhNormal(T(loc, dtype=torch.float64), scale, low=low, high=high)
    mass, _ = integrate.quad(
        lambda x: q.log_prob(T(x, dtype=torch.float64)).exp(), low, high, limit=200
    )
    assert mass == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize("method", ["rsample", "sample"])
def test_a_draws_log_prob_is_that_of_torchs_transformed_distribution(method):
    parameters = leaves([0.0, 1.5, -2.0], 0.8, -2.0, [0.5, 1.0, 3.0], dtype=torch.float64)
    q = tr.TanhNormal(*parameters[:2], low=parameters[2], high=parameters[3])
    value, log_prob = getattr(q, f"{method}_and_log_prob")((200,))
    found = [
        (each, torch.autograd.grad(each.sum(), parameters, retain_graph=True))
        for each in (log_prob, squashed(*parameters).log_prob(value))
    ]
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def test_tanh_normal_expands_copies_and_pickles():
    q = tr.TanhNormal(torch.randn(3), log_scale=0.1, high=T([[2.0], [3.0]])).expand((4, 2, 3))
    value = q.sample((5,))
    assert value.shape == (5, *q.loc.shape) == (5, *q.median.shape) == (5, 4, 2, 3)
    for clone in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert torch.equal(clone.log_prob(value), q.log_prob(value.clone()))
    assert b"torchreparam._" not in pickle.dumps(q)


def test_format_1_opens():
    saved = torch.load(
        Path(__file__).parents[1] / "fixtures" / "tanh_normal_format_1.pt", weights_only=False
    )
    assert (type(saved), saved.event_shape) == (tr.Independent, (2,))
    q = saved.base_dist
    found = [each.tolist() for each in (q.loc, q.scale, q.low, q.high)]
    assert found == [[1, 2], [1, 1], [0, 0], [3, 4]]


PATH_ONLY = {
    "normal": lambda loc, scale: tr.Normal(loc, scale),
    "log_scale": lambda loc, scale: tr.Normal(loc, log_scale=scale.log()),
    "tanh": lambda loc, scale: tr.TanhNormal(loc, scale),
    "subclass": lambda loc, scale: Shifted(loc, scale),
    "torch's": lambda loc, scale: td.Laplace(loc, scale),
    "transformed": lambda loc, scale: td.TransformedDistribution(
        td.Normal(0 * loc.detach(), 1), td.AffineTransform(loc, scale)
    ),
}


def reverse_kl_gradients(make, target, path_only, draws):
    """One estimate from each draw."""
    parameters = [torch.full((draws, 1), each).double().requires_grad_() for each in (0.25, 0.5)]
    q = tr.Independent(make(*parameters), 1)
    value, log_prob = q.rsample_and_log_prob(path_only=path_only)
    target = make(*(T(each).double() for each in target))
    loss = (log_prob - target.log_prob(value[:, 0])).sum()
    return torch.cat(torch.autograd.grad(loss, parameters), 1)


@pytest.mark.parametrize("make", PATH_ONLY.values(), ids=PATH_ONLY)
def test_path_only_has_the_same_mean_and_vanishes_at_the_target(make):
    draws = 100_000
    full, path = (reverse_kl_gradients(make, (-0.5, 0.75), each, draws) for each in (False, True))
    error = ((full.var(0) + path.var(0)) / draws).sqrt()
    assert ((full.mean(0) - path.mean(0)).abs() < 5 * error).all()
    assert reverse_kl_gradients(make, (0.25, 0.5), True, 1000).abs().max() < 1e-10
    assert reverse_kl_gradients(make, (0.25, 0.5), False, 1000).abs().max() > 1


def test_path_only_keeps_the_value_that_a_transforms_cache_gives():
    def log_prob(path_only):
        torch.manual_seed(1)
        q = td.TransformedDistribution(td.Normal(12.0, 1.0), td.TanhTransform(cache_size=1), False)
        return tr.Independent(q, 0).rsample_and_log_prob(path_only=path_only)[1]

    assert log_prob(True) == log_prob(False)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tr.TanhNormal(0, 1, low=1, high=1), ValueError, "low < high"),
        (lambda: tr.TanhNormal(0, 1, high=math.inf), ValueError, "finite"),
        (lambda: tr.TanhNormal(0, 1, low=T([0.0, 2.0])), ValueError, "low < high"),
        (lambda: tr.TanhNormal(torch.ones(3), 1, low=torch.zeros(2)), RuntimeError, r"low \(2,\)"),
        (lambda: tr.TanhNormal(0, -1), ValueError, "scale"),
        (lambda: tr.TanhNormal(0, 1).log_prob(T(1.5)), ValueError, "between low and high"),
        (lambda: tr.TanhNormal(torch.ones(3), 1).log_prob(torch.zeros(2)), ValueError, "value"),
        (lambda: tr.Independent(tr.Normal(0, 1), 1), ValueError, "reinterpreted_batch_ndims"),
        (lambda: tr.Independent(tr.Normal(0, 1), -1), ValueError, "reinterpreted_batch_ndims"),
        (lambda: tr.Independent(tr.nn.Normal(0, 1), 0), TypeError, "call a module"),
        (lambda: tr.kl_divergence(tr.Normal(0, 1), 3), TypeError, "'q' must be"),
        (
            lambda: tr.kl_divergence(*(tr.Normal(torch.ones(n), 1) for n in (2, 3))),
            RuntimeError,
            "q",
        ),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.not_emulated
def test_a_whole_objective_compiles_with_no_graph_break():
    torch.compiler.reset()
    joint = tr.nn.Joint([tr.nn.Normal(torch.randn(3), 0.5), tr.nn.Normal(1.0, 2.0)])

    def loss():
        weights = joint.rsample()
        policy = tr.Independent(tr.TanhNormal(weights[0], log_scale=weights[1]), 1)
        kl = tr.kl_divergence(tr.Normal(weights[0], 1.0), tr.Normal(0.0, 2.0)).sum()
        return policy.rsample_and_log_prob()[1] + kl + tr.kl_divergence(joint, tr.Normal(0.0, 1.0))

    torch.compile(loss, fullgraph=True, backend="aot_eager")().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in joint.parameters())
