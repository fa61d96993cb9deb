"""The densities of the Gamma and its kin where large terms cancel or a value is extreme."""

import math
from pathlib import Path

import mpmath
import pytest
import torch
from mpmath import log, loggamma
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor


def psi(x):
    return mpmath.psi(0, x)


def log_beta(*a):
    return sum(map(loggamma, a)) - loggamma(sum(a))


def dirichlet_kl(p, q):
    terms = sum((a - b) * (psi(a) - psi(sum(p))) for a, b in zip(p, q, strict=True))
    return log_beta(*q) - log_beta(*p) + terms


def dirichlet_entropy(*a):
    return log_beta(*a) - sum((each - 1) * (psi(each) - psi(sum(a))) for each in a)


def student_log_prob(x, df, scale):
    return (
        -(df + 1) / 2 * mpmath.log1p((x / scale) ** 2 / df)
        - log_beta(df / 2, 0.5)
        - log(df * scale**2) / 2
    )


def shares(*a):
    return tr.Dirichlet(torch.stack(a))


# Ours, the textbook's formula, and the points to compare them at.
CASES = {
    "gamma_log_prob": (
        lambda x, a, r: tr.Gamma(a, r).log_prob(x),
        lambda x, a, r: a * log(r) + (a - 1) * log(x) - r * x - loggamma(a),
        [
            (1, 4e6, 4e6),
            (1 + 2**-11, 2**22, 2**22),
            (1e-30, 1e-4, 1e-12),
            (1e20, 3, 2),
            (2, 1e-20, 1),
        ],
    ),
    "gamma_entropy": (
        lambda a, r: tr.Gamma(a, r).entropy(),
        lambda a, r: a - log(r) + loggamma(a) + (1 - a) * psi(a),
        [(4e6, 4e6), (1e-4, 1), (1e12, 1e-9), (1, 1)],
    ),
    "gamma_kl": (
        lambda a, r, b, s: tr.kl_divergence(tr.Gamma(a, r), tr.Gamma(b, s)),
        lambda a, r, b, s: (
            (a - b) * psi(a) - loggamma(a) + loggamma(b) + b * log(r / s) + a * (s - r) / r
        ),
        [(4e6, 4e6, 4e6 + 64, 4e6), (1e-4, 1, 1, 1), (1e7, 1e7, 0.1, 0.3), (2, 1e20, 3, 1e-20)],
    ),
    "beta_log_prob": (
        lambda x, a, b: tr.Beta(a, b).log_prob(x),
        lambda x, a, b: (a - 1) * log(x) + (b - 1) * mpmath.log1p(-x) - log_beta(a, b),
        [(0.25, 2**22, 3 * 2**22), (1e-6, 1.5, 1e6), (1e-30, 5e-4, 5e-4), (1 - 2**-16, 66000, 1.5)],
    ),
    "beta_entropy": (
        lambda a, b: tr.Beta(a, b).entropy(),
        dirichlet_entropy,
        [(4e6, 8e6), (1.5, 1e6), (5e-4, 2e-3), (1, 1)],
    ),
    "beta_kl": (
        lambda a, b, c, d: tr.kl_divergence(tr.Beta(a, b), tr.Beta(c, d)),
        lambda *a: dirichlet_kl(a[:2], a[2:]),
        [(4e6, 4e6, 4e6 + 4096, 4e6), (1.5, 1e6, 2, 3e6), (1e-3, 2e-3, 1, 1), (1e6, 3e6, 1, 1)],
    ),
    "student_log_prob": (
        lambda x, df, scale: tr.StudentT(df, 0.0, scale).log_prob(x),
        student_log_prob,
        [(1.5, 3e6, 1), (1e20, 3, 1), (1e30, 0.5, 1e-20), (1e-3, 1e-4, 1), (30, 1e12, 2)],
    ),
    "student_entropy": (
        lambda df: tr.StudentT(df).entropy(),
        lambda n: (n + 1) / 2 * (psi((n + 1) / 2) - psi(n / 2)) + log(n) / 2 + log_beta(n / 2, 0.5),
        [(3e6,), (1e-3,), (1,), (2,)],
    ),
    "dirichlet_log_prob": (
        lambda *a: shares(*a).log_prob(a[0].new_tensor([0.25, 0.25, 0.5])),
        lambda *a: (a[0] + a[1] - 2) * log(0.25) + (a[2] - 1) * log(0.5) - log_beta(*a),
        [(2**22, 2**22, 2**23), (1e-4, 2e-4, 3), (1, 1, 1)],
    ),
    "dirichlet_entropy": (
        lambda *a: shares(*a).entropy(),
        dirichlet_entropy,
        [(4e6, 1e6, 2e6), (1e-3, 2, 1e5), (1e-3, 2e-3, 1e-3)],
    ),
    "dirichlet_kl": (
        lambda *a: tr.kl_divergence(shares(*a[:3]), shares(*a[3:])),
        lambda *a: dirichlet_kl(a[:3], a[3:]),
        [(4e6, 4e6, 8e6, 4e6 + 4096, 4e6, 8e6), (1e-3, 2, 1e5, 1, 1, 1)],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_values_and_gradients_against_mpmath(name, dtype):
    """A gradient is taken to the log of its argument, and is held to the size of the largest."""
    ours, exact, points = CASES[name]
    allowed = 64 * torch.finfo(dtype).eps
    for point in points:
        leaves = [T(float(each), dtype=dtype, requires_grad=True) for each in point]
        found = ours(*leaves)
        slopes = [
            (g * x).item() for g, x in zip(torch.autograd.grad(found, leaves), leaves, strict=True)
        ]
        with mpmath.workdps(80):
            at = [mpmath.mpf(each.item()) for each in leaves]
            right = float(exact(*at))
            right_slopes = [
                float(
                    (exact(*at[:i], x * (1 + mpmath.mpf(1e-30)), *at[i + 1 :]) - exact(*at)) * 1e30
                )
                for i, x in enumerate(at)
            ]
        assert found.item() == pytest.approx(right, rel=allowed, abs=allowed), point
        size = 1 + max(map(abs, right_slopes))
        if name.endswith("log_prob"):  # One rounding of the value moves its own slope by this.
            slopes, right_slopes = (each[name[0] in "gb" :] for each in (slopes, right_slopes))
        assert slopes == pytest.approx(right_slopes, abs=allowed * size), point


def test_a_small_kl_of_large_concentrations_keeps_its_digits():
    found = tr.kl_divergence(tr.Gamma(4e6, 4e6), tr.Gamma(4e6 + 64, 4e6))
    assert found.item() == pytest.approx(0.000511997, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "at", "log_prob", "slope"),
    [
        (lambda: tr.Beta(1.0, 4.0), 0.0, math.log(4), -3),
        (lambda: tr.Beta(4.0, 1.0), 1.0, math.log(4), 3),
        (lambda: tr.Gamma(1.0, 2.0), 0.0, math.log(2), -2),
        (lambda: tr.Gamma(2.0, 2.0), 0.0, -math.inf, math.inf),
        (lambda: tr.Beta(0.5, 2.0), 0.0, math.inf, -math.inf),
        (lambda: tr.Dirichlet(T([1.0, 4.0])), [0.0, 1.0], math.log(4), [0.0, 3.0]),
    ],
)
def test_an_edge_of_the_support(make, at, log_prob, slope):
    value = T(at, requires_grad=True)
    found = make().log_prob(value)
    assert_close(found, T(log_prob))
    assert_close(torch.autograd.grad(found, value)[0], T(slope).float())


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_density_at_0_jumps_as_a_concentration_passes_1(create_graph):
    a = torch.ones(3, requires_grad=True)
    for found, right in [
        (
            tr.Gamma(a, 2.0).log_prob(T([1.0, 0.0, 0.0])),
            [math.log(2) + 0.5772157, -math.inf, -math.inf],
        ),
        (tr.Beta(a, 1.0).log_prob(T([0.5, 0.0, 1.0])), [1 - math.log(2), -math.inf, 1]),
        (tr.Dirichlet(a).log_prob(T([1.0, 0.0, 0.0])), [1.5, -math.inf, -math.inf]),
    ]:
        assert found.isfinite().all()
        assert_close(torch.autograd.grad(found.sum(), a, create_graph=create_graph)[0], T(right))


def test_a_form_that_underflows_keeps_its_log():
    raw = T(-120.0, requires_grad=True)
    for found, right in [
        (tr.Gamma(2.0, tr.Softplus(raw)).entropy(), 121.577216),
        (tr.Gamma(tr.Exp(raw), 1.0).log_prob(T(1.0)), -121.0),
        (tr.Beta(tr.Exp(raw), tr.Exp(raw)).log_prob(T(0.5)), -120 + math.log(2)),
        (tr.StudentT(1.0, 0.0, tr.Exp(raw)).log_prob(T(1.0)), -120 - math.log(math.pi)),
    ]:
        assert found.item() == pytest.approx(right, rel=1e-6)
        assert torch.autograd.grad(found, raw)[0].item() == pytest.approx(
            -math.copysign(1, right), rel=1e-4
        )


def test_an_infinite_df_is_a_normal():
    q, normal = tr.StudentT(math.inf, 1.0, 2.0), td.Normal(1.0, 2.0)
    assert_close((q.log_prob(T(4.0)), q.entropy()), (normal.log_prob(T(4.0)), normal.entropy()))
    assert_close((q.mean, q.variance), (normal.mean, normal.variance))


def test_the_moments_of_a_student_t_are_torchs_where_they_do_not_exist():
    df = T([0.5, 1.0, 1.5, 2.0, 3.0])
    ours, theirs = tr.StudentT(df, 1.0, 2.0), td.StudentT(df, 1.0, 2.0)
    assert_close((ours.mean, ours.variance), (theirs.mean, theirs.variance), equal_nan=True)


PAIR = [0.5, 3.0]
STORED = {
    "gamma": lambda: td.Gamma(T(PAIR).exp(), 2.0),
    "beta": lambda: td.Beta(T(PAIR), 2.0).expand((3, 2)),
    "dirichlet": lambda: td.Dirichlet(T(PAIR).exp()).expand((3,)),
    "student_t": lambda: td.StudentT(T(PAIR), 1.0, 2.0),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", STORED)
def test_one_that_was_stored_in_format_1_opens_with_its_law(name):
    """The fixture is never made again."""
    fixture = Path(__file__).parents[1] / "fixtures" / "gammas_format_1.pt"
    found, right = torch.load(fixture, weights_only=False)[name], STORED[name]()
    assert type(found) is getattr(tr, type(right).__name__)
    assert (found.batch_shape, found.event_shape) == (right.batch_shape, right.event_shape)
    value = right.sample((20,))
    assert_close(found.log_prob(value), right.log_prob(value), rtol=1e-5, atol=1e-4)
