"""Draws by way of Gammas: their law at any concentration, and their gradient, against mpmath."""

import functools
import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats
from test_fit import FALSE_ALARM, p_value
from torch import func
from torch.testing import assert_close

import torchreparam as tr
from torchreparam._ops.formulas.gamma_core import FOLLOW

pytestmark = pytest.mark.usefixtures("backend")
T, F32, F64 = torch.tensor, torch.float32, torch.float64
both_widths = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
DRAWS = 40_000
# The sampler changes its method at 1.
CONCENTRATIONS = [1e-4, 0.03, 0.999, 1.0, 1.7, 40.0, 1e4, 1e8]


def array(tensor):
    return tensor.detach().double().cpu().numpy()


def gamma_cdf(a, log_x):
    """Where x underflows, the first term of the series is all of it."""
    first = np.exp(a * log_x.clip(max=-30) - special.gammaln(a + 1))
    if a > 1e6:  # SciPy's has few digits here, and Wilson and Hilferty's has enough.
        return special.ndtr((np.expm1((log_x - math.log(a)) / 3) + 1 / (9 * a)) * 3 * math.sqrt(a))
    return np.where(log_x < -30, first, special.gammainc(a, np.exp(log_x)))


@pytest.mark.not_emulated
@both_widths
@pytest.mark.parametrize("a", CONCENTRATIONS)
def test_gamma_draws_follow_the_law(a, dtype):
    q = tr.Gamma(T(a, dtype=dtype), 1.0)
    logs = array(q.log_rsample((DRAWS,))) if a < 1 else np.log(array(q.sample((DRAWS,))))
    assert p_value(gamma_cdf(a, logs)) > FALSE_ALARM
    assert p_value(gamma_cdf(a + 0.05 * min(a, math.sqrt(a)), logs)) < FALSE_ALARM


@pytest.mark.not_emulated
@both_widths
@pytest.mark.parametrize(("a", "b"), [(0.3, 0.999), (1.0, 1.0), (0.2, 1e8), (1e8, 2e8), (2.0, 1e4)])
def test_beta_and_dirichlet_draws_follow_the_law(a, b, dtype):
    law = stats.norm(a / (a + b), math.sqrt(a * b / (a + b) ** 3)) if a > 1e6 else stats.beta(a, b)
    assert p_value(law.cdf(array(tr.Beta(T(a, dtype=dtype), b).sample((DRAWS,))))) > FALSE_ALARM
    shares = tr.Dirichlet(T([b / 4, a, 3 * b / 4], dtype=dtype)).sample((DRAWS,))
    assert p_value(law.cdf(array(shares[:, 1]))) > FALSE_ALARM


@pytest.mark.not_emulated
@both_widths
@pytest.mark.parametrize("df", [0.3, 1.999, 2.0, 30.0, 1e8])
def test_student_t_draws_follow_the_law(df, dtype):
    draws = tr.StudentT(T(df, dtype=dtype)).sample((DRAWS,))
    assert p_value(stats.t(df).cdf(array(draws))) > FALSE_ALARM


def exact_slope(a, t):
    """d log(x) / d log(a), from the derivative of the nearer tail's mass."""
    with mpmath.workdps(25):
        a, t = mpmath.mpf(a), mpmath.mpf(t)
        x, side = a * mpmath.exp(t), 1 if t >= 0 else -1
        if side < 0 and a < 1:
            mass = lambda a: x**a / mpmath.gamma(a + 1) * mpmath.hyp1f1(1, a + 1, x)  # noqa: E731
            return float(-a * mpmath.diff(mass, a) * mpmath.gamma(a) / x**a)
        gap, width = mpmath.log(x) - mpmath.psi(0, a), 1 / (abs(x - a) + mpmath.sqrt(x))

        def term(u):
            return (side * gap + u) * mpmath.exp(side * a * u - x * mpmath.expm1(side * u))

        width = min(width, 1) if side > 0 else width
        edges = [0, *(min(width * 4**k, 30 if side > 0 else 99) for k in range(5))]
        return float(a * mpmath.quad(term, sorted({*edges}), method="gauss-legendre"))


@functools.cache
def slopes():
    """Out to the 1e-9 quantiles, and on both sides of each border between methods."""
    points = []
    for a in 2.0**-10, 0.25, 1.0, 3.96875, 4.0, 7.96875, 8.0, 60.0, 1e6:
        ends = special.gammaincinv(a, 1e-9), special.gammainccinv(a, 1e-9)
        borders = [each * by for each in (2, 4, a, a * math.e, a / math.e) for by in (0.99, 1.01)]
        inside = [x for x in (*borders, special.gammaincinv(a, 0.2)) if ends[0] < x < ends[1]]
        points += [(a, math.log(x / a) if x > 0 else -20 / a) for x in (*ends, *inside)]
    points = np.array(points, np.float32).tolist()
    return points, [exact_slope(*each) for each in points]


@pytest.mark.parametrize(("dtype", "bound"), [(F32, 1e-5), (F64, 1e-10)], ids=str)
def test_a_draws_gradient_is_that_of_its_quantile(dtype, bound):
    points, right = slopes()
    a, t = T(points, dtype=dtype).T
    (followed,) = FOLLOW((a.requires_grad_(), t), (), a.shape, dtype)
    (found,) = torch.autograd.grad((followed + a.log()).sum(), a)
    assert_close((found * a).double(), T(right, dtype=F64), rtol=bound, atol=0)


def test_the_gradient_at_a_known_draw():
    a = T(2.5, requires_grad=True)
    (t,) = FOLLOW((a, T(math.log(1.5 / 2.5))), (), (), F32)
    assert torch.autograd.grad(a * t.exp(), a)[0].item() == pytest.approx(0.8177937, rel=2e-6)


@pytest.mark.not_emulated
def test_a_draw_that_underflows_keeps_its_log_and_its_log_prob():
    a = T(0.01, requires_grad=True)
    q = tr.Gamma(a, 1.0)
    mean, value = q.log_rsample((400_000,)).mean(), q.rsample((400_000,))
    assert mean.item() == pytest.approx(-100.5609, abs=0.7)
    assert torch.autograd.grad(mean, a)[0].item() == pytest.approx(10001.62, abs=70)
    assert value.min() == torch.finfo(F32).tiny
    assert q.log_prob(value).mean().item() == pytest.approx(94.9458, abs=0.7)


@pytest.mark.not_emulated
def test_tiny_concentrations_put_their_mass_at_the_corners():
    x = tr.Beta(5e-4, 5e-4).sample((400_000,))
    assert ((x > 0.1) & (x < 0.9)).float().mean().item() == pytest.approx(0.001098, abs=2e-4)
    shares = tr.Dirichlet(T([4e-4] * 4)).sample((200_000,))
    assert (shares.amax(-1) > 0.9).float().mean().item() == pytest.approx(0.99737, abs=5e-4)
    assert shares.max() <= 1


@pytest.mark.not_emulated
def test_the_gradient_of_a_lopsided_betas_mean():
    a, b = T(66000.0, requires_grad=True), T(1.5, requires_grad=True)
    found = torch.autograd.grad(tr.Beta(a, b).rsample((200_000,)).mean(), (a, b))
    assert_close(torch.stack(found), T([3.44337e-10, -1.515083e-5]), rtol=0.01, atol=0)


SATURATING = {
    "gamma": lambda a: tr.Gamma(a, 2.0),
    "beta": lambda a: tr.Beta(a, a.flip(0)),
    "dirichlet": tr.Dirichlet,
}


@pytest.mark.parametrize("name", SATURATING)
@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize("dtype", [F32, F64, torch.float16, torch.bfloat16], ids=str)
def test_a_saturated_draw_scores_later_as_it_did_at_once(name, method, dtype):
    a = T([2e-3, 0.5, 3.0, 0.02], dtype=dtype, requires_grad=True)
    q = SATURATING[name](a)
    torch.manual_seed(1)
    right = getattr(q, f"{method}_and_log_prob")((50,))[1]
    torch.manual_seed(1)
    value = getattr(q, method)((50,))
    q.rsample()
    assert value.min() == torch.finfo(dtype).tiny and (name != "beta" or value.max() < 1)
    found, weight = q.log_prob(value), 1e-3 if dtype == torch.float16 else 1  # to stay in range
    assert found.isfinite().all()
    assert_close(found, right)
    gradients = [
        torch.autograd.grad(weight**2 * each.double().sum(), a, retain_graph=True)
        for each in (found, right)
    ]
    assert_close(*gradients, rtol=max(1e-4, 2 * torch.finfo(dtype).eps), atol=1e-4)


@pytest.mark.not_emulated
@pytest.mark.parametrize("name", SATURATING)
@pytest.mark.parametrize("size", [2e-3, 3.0, 1e7])
@pytest.mark.parametrize("way", ["fused", "path_only", "later"])
def test_the_mean_log_prob_has_the_entropys_gradient(name, size, way):
    log_a = (T([1.0, 2.0, 0.5]) * size).log().requires_grad_()
    q, count = (
        SATURATING[name](log_a.expand(40_000, 3).T.exp() if name != "dirichlet" else log_a.exp()),
        40_000,
    )
    shape = (count,) if name == "dirichlet" else ()
    if way == "later":
        log_prob = q.log_prob(q.rsample(shape))
    else:
        log_prob = q.rsample_and_log_prob(shape, path_only=way == "path_only")[1]
    (found,) = torch.autograd.grad(log_prob.double().sum() / count, log_a, retain_graph=True)
    (right,) = torch.autograd.grad(-q.entropy().sum() / (1 if shape else count), log_a)
    # A path-only gradient has no term to cancel its noise, which grows as the root of the size.
    noise = 0.05 * (math.sqrt(size) if way == "path_only" and size > 1 else 1)
    assert_close(found, right, rtol=0, atol=noise + 0.03 * right.abs().max().item())


def mean_square(a):
    torch.manual_seed(1)
    return tr.Gamma(a, 2.0).rsample((20_000,)).square().mean()


def by_autograd(a):
    (first,) = torch.autograd.grad(mean_square(a.requires_grad_()), a, create_graph=True)
    return torch.autograd.grad(first, a)[0]


def forward(function):
    return lambda a: func.jvp(function, (a,), (torch.ones_like(a),))[1]


@pytest.mark.not_emulated
@pytest.mark.parametrize("outer", [func.grad, forward])
@pytest.mark.parametrize("inner", [func.grad, forward])
def test_the_second_derivative_is_right_in_any_two_modes(outer, inner):
    right = by_autograd(T(2.5, dtype=F64))
    assert right.item() == pytest.approx(0.5, abs=0.01)
    assert_close(outer(inner(mean_square))(T(2.5, dtype=F64)), right)


@pytest.mark.cpu_only
def test_a_third_derivative_by_nested_forward_modes_is_refused():
    with pytest.raises(NotImplementedError, match="reverse mode"):
        forward(forward(forward(mean_square)))(T(2.5))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("randomness", "distinct"), [("same", 2), ("different", 10)])
def test_vmap_randomness(randomness, distinct):
    draw = func.vmap(lambda x: tr.Gamma(T(3.0), x).rsample((2,)), randomness=randomness)
    assert draw(torch.ones(5)).unique().numel() == distinct
    each = func.vmap(lambda a: tr.Gamma(a, 1.0).sample(), randomness="different")(T([1e4, 1e6]))
    assert_close(each, T([1e4, 1e6]), rtol=0.05, atol=0)


@pytest.mark.parametrize("name", [*SATURATING, "student_t"])
def test_a_generator_is_used_alone_and_noise_is_refused(name):
    q = SATURATING.get(name, tr.StudentT)(T([0.5, 3.0]))
    state = torch.get_rng_state()
    first, again, other = (
        q.rsample((4,), generator=torch.Generator(q.mean.device).manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and (first != other).all()
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(TypeError, match="noise"):
        q.rsample((2,), noise="antithetic")
