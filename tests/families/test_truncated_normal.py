"""TruncatedNormal against mpmath, however far its interval is from `loc` and however narrow."""

import functools
import math
from pathlib import Path

import mpmath
import pytest
import torch
from scipy import stats
from torch import distributions as td
from torch.testing import assert_close
from truncation import Exact

import torchreparam as tr

T, INF = torch.tensor, math.inf
# loc, scale, low and high. They lie on both sides of each switch between methods.
CASES = T(
    [
        (0, 1, -INF, INF),
        (0.25, 1e-6, -1, 1),
        (0, 1, 0, INF),
        (1, 1, 0, INF),
        (0.5, 2, -INF, -1),
        (0, 1, -0.58, 0.58),
        (0, 1, -0.6, 0.6),
        (0, 1, 2, 2.3),
        (0, 1, 2, 2.35),
        (0, 1, -5.5, -5),
        (0, 1, 7, INF),
        (0, 1, 14, 16),
        (0, 1, 20, 25),
        (0, 1, -INF, -40),
        (4, 0.25, -1, 1),
        (-1e3, 0.01, 0, 1),
        (1e10, 1e-5, -1, 0),
        (0.3, 1e6, -1, 1),
        (3, 1, 0, 1e-6),
        (5e-21, 1, 0, 1e-20),
        (-100, 1, 0, 1e-4),
        (-100, 1, 0, 0.02),
    ],
    device="cpu",
).tolist()
NOISE = [2.0**-32, 2.0**-20, 2.0**-9, 0.25, 1.0, -0.875, -(2.0**-6), -(2.0**-32)]

every_case = pytest.mark.parametrize(
    "case", [*map(tuple, CASES)], ids=lambda case: "_".join(f"{x:.3g}" for x in case)
)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def built(loc, scale, low, high, **options):
    return tr.TruncatedNormal(loc, scale, low=low, high=high, **options)


def leaves(case, dtype, count=1):
    return [torch.full((count,), each, dtype=dtype, requires_grad=True) for each in case]


def with_slopes(function, case):
    """Its value and its derivative to each parameter, by central differences in 200 digits."""
    with mpmath.workdps(200):
        step, found = mpmath.mpf(10) ** -55, [function(Exact(*case))]
        for at, each in enumerate(case):
            up, down = (
                function(Exact(*case[:at], each + sign * step, *case[at + 1 :])) for sign in (1, -1)
            )
            found.append((up - down) / 2 / step)
        return [*map(float, found)]


def units(case):
    """The law's own spread, and the sizes that a log-prob's four derivatives usually have."""
    with mpmath.workdps(200):
        spread, scale = float(mpmath.sqrt(Exact(*case).variance())), case[1]
    return spread, T([spread / scale**2, 1 / scale, 1 / spread, 1 / spread], dtype=torch.float64)


def assert_near(found, right, unit, dtype, roundings=40):
    right = T(right, dtype=torch.float64)
    limits = torch.finfo(dtype)
    excess = (found.double() - right).abs() / (right.abs() + unit + limits.tiny) / limits.eps
    assert (excess <= roundings).all(), (found, right, excess)


def slopes(result, given):
    found = torch.autograd.grad(result.sum(), given, retain_graph=True, materialize_grads=True)
    return torch.stack(found, -1)


def drawn(op, given, noise):
    return getattr(tr.TruncatedNormal._ops, op)(given, (), noise.shape, noise.dtype, 0, None, noise)


@functools.cache
def exact_draws(case):
    """For each noise: the draw, its log-prob, and that with the draw held still."""
    found = []
    guesses = drawn("rsample", leaves(case, torch.float64), T(NOISE, dtype=torch.float64))[0]
    for noise, guess in zip(NOISE, guesses.tolist(), strict=True):
        with mpmath.workdps(200):
            share = noise / 2 if noise > 0 else 1 + mpmath.mpf(noise) / 2
            still = Exact(*case).quantile(share, guess)

        def moved(law, share=share, still=still):  # One step of Newton's is right to first order.
            return still + (share - law.cdf(still)) / mpmath.exp(law.log_prob(still))

        functions = moved, lambda law: law.log_prob(moved(law)), lambda law: law.log_prob(still)  # noqa: B023
        found.append([with_slopes(each, case) for each in functions])
    return T(found, dtype=torch.float64, device="cpu").unbind(1)


@every_case
@every_dtype
def test_a_draw_its_log_prob_and_their_gradients_are_mpmaths(backend, case, dtype):
    given, noise = leaves(case, dtype, len(NOISE)), T(NOISE, dtype=dtype)
    (spread, usual), (values, totals, scores) = units(case), exact_draws(case)
    value, total = drawn("rsample_and_log_prob", given, noise)
    _, score = drawn("sample_and_log_prob", given, noise)
    assert_near(value, values[:, 0].tolist(), spread, dtype, 8)
    assert_near(slopes(value, given), values[:, 1:].tolist(), usual * spread, dtype)
    for found, right in (total, totals), (score, scores):
        assert_near(found, right[:, 0].tolist(), 4, dtype, 16)
        assert_near(slopes(found, given), right[:, 1:].tolist(), usual * 8, dtype)


@every_case
@every_dtype
def test_the_other_methods_and_their_gradients_are_mpmaths(backend, case, dtype):
    given, (spread, usual) = leaves(case, dtype), units(case)
    q = built(*given)
    value = q.icdf(T(0.3, dtype=dtype)).detach()
    for found, function, unit in [
        (q.log_prob(value), lambda law: law.log_prob(value.item()), 1),
        (q.cdf(value), lambda law: law.cdf(value.item()), 1),
        (q.entropy(), Exact.entropy, 1),
        (q.mean, Exact.mean, spread),
        (q.variance, Exact.variance, 8 * spread**2),
        (q.icdf(T(0.75, dtype=dtype)), lambda law: law.quantile(0.75, value.item()), spread),
    ]:
        right, *derivatives = with_slopes(function, case)
        assert_near(found, right, unit, dtype)
        assert_near(slopes(found, given), derivatives, 8 * usual * unit, dtype)


@every_dtype
def test_a_draw_close_to_a_bound_of_0_keeps_its_digits(backend, dtype):
    case = (1.0, 1.0, 0.0, INF)
    (value,) = drawn("rsample", leaves(case, dtype), T(NOISE[:3], dtype=dtype))
    assert_near(value, exact_draws(case)[0][:3, 0].tolist(), 0, dtype, 8)


def test_bounds_that_are_out_of_reach_leave_a_normals_gradient(backend):
    loc, scale = T(0.25, requires_grad=True), T(1e-6, requires_grad=True)
    _, log_prob = built(loc, scale, -1.0, 1.0).rsample_and_log_prob((1000,))
    to_loc, to_scale = torch.autograd.grad(log_prob.mean(), [loc, scale])
    assert to_loc == 0 and to_scale.item() == pytest.approx(-1e6, rel=1e-5)


def test_the_cases_that_other_libraries_get_wrong(backend):
    draws = built(0.0, 1.0, 20.0, 25.0).rsample((200_000,)).double()
    assert draws.mean().item() == pytest.approx(20.04975, abs=5e-4)
    assert draws.std().item() == pytest.approx(0.0496313, rel=0.02)
    loc = T(4.0, requires_grad=True)
    log_prob = built(loc, 0.25, -1.0, 1.0).log_prob(T(0.875))
    assert log_prob.item() == pytest.approx(-2.246971, abs=2e-6)
    assert torch.autograd.grad(log_prob, loc)[0].item() == pytest.approx(-1.671143, abs=2e-6)


@pytest.mark.parametrize("case", [CASES[at] for at in (0, 2, 4, 5, 8, 10, 13, 15, 18, 21)], ids=str)
def test_draws_follow_the_law(backend, case):
    loc, scale, low, high = case
    draws = built(*T(case, dtype=torch.float64)).sample((20_000,)).cpu()
    law = stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)
    assert stats.kstest(draws, law.cdf).pvalue > 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_draws_stay_inside_and_gradients_stay_finite(backend, dtype):
    loc = (torch.randn(20_000) * 10 ** (3 * torch.rand(20_000))).to(dtype).requires_grad_()
    raw = (torch.rand(20_000) * 12 - 6).to(dtype).requires_grad_()
    q = built(loc, tr.Exp(raw), -0.3, 0.7)
    value, log_prob = q.rsample_and_log_prob()
    assert ((value >= q.low) & (value <= q.high)).all()
    results = [log_prob, q.entropy(), q.mean, slopes(value + log_prob + q.entropy(), [loc, raw])]
    assert all(each.isfinite().all() for each in results)


def test_what_lies_outside_or_on_the_bounds(backend):
    given = leaves((0.5, 2.0, -1.0, INF), torch.float32)
    q = built(*given, validate_args=False)
    log_prob = q.log_prob(T([-INF, -1.5, INF]))
    assert (log_prob == -INF).all() and (slopes(log_prob[:2], given) == 0).all()
    assert q.log_prob(T(-1.0)).isfinite() and q.log_prob(T(math.nan)).isnan()
    shares = q.cdf(T([-INF, -2.0, -1.0, INF]))
    assert shares.tolist() == [0, 0, 0, 1] and slopes(shares, given).isfinite().all()
    ends = q.icdf(T([0.0, 1.0, -0.1, 1.1]))
    assert_close(ends, T([-1.0, INF, math.nan, math.nan]), equal_nan=True)
    assert built(0.0, 1e-3, -1.0, 2.0).icdf(T([0.0, 1.0])).tolist() == [-1, 2]
    share = T([0.0], requires_grad=True)
    assert_close(slopes(q.icdf(share), [share])[0], (-q.log_prob(T(-1.0))).exp().detach())


def test_the_quantile_reaches_the_smallest_shares(backend):
    shares = T([1e-300, 1e-60, 1e-40, 1e-20], dtype=torch.float64)
    q = tr.TruncatedNormal(shares.new_zeros(()), 1.0, high=0.0)
    assert_close(q.icdf(shares), torch.special.ndtri(shares / 2), rtol=1e-14, atol=0)


def test_a_scale_of_0_draws_the_mode(backend):
    q = built(T([-3.0, -1.0, 0.5, 3.0]), 0.0, -1.0, 1.0, validate_args=False)
    assert q.sample().tolist() == q.mode.tolist() == [-1, -1, 0.5, 1]
    assert tr.Independent(q, 1).deterministic_sample.equal(q.mode)


@pytest.mark.parametrize("ends", [(-INF, INF), (0.0, INF), (-INF, 0.0), (-1.0, 2.0)])
def test_the_support_has_a_transform(ends):
    q = built(0.0, 1.0, *ends)
    assert q.log_prob(td.biject_to(q.support)(T([-3.0, 0.0, 3.0]))).isfinite().all()
    assert q.support.check(q.mode)


def test_a_support_with_some_infinite_bounds_has_no_transform():
    with pytest.raises(NotImplementedError, match="SomeInfiniteBounds"):
        td.biject_to(built(0.0, 1.0, 0.0, T([INF, 1.0])).support)


def test_bounds_that_are_wider_than_the_draws_are_rounded_for_every_method(backend):
    q = built(T(5.0).bfloat16(), T(0.1).bfloat16(), T([0.1]), T([0.3]))
    value = q.sample((100,)).float()
    rounded = built(q.loc.float(), q.scale.float(), *(T(x).bfloat16().float() for x in (0.1, 0.3)))
    assert value.max() > 0.3 and q.support.check(value).all()
    assert_close(q.log_prob(value), rounded.log_prob(value))


def test_a_bound_in_the_place_of_validate_args_is_refused():
    with pytest.raises(TypeError, match="low= and high="):
        tr.TruncatedNormal(0.0, 1.0, 0.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: built(0.0, 1.0, 1.0, 1.0), "low < high"),
        (lambda: built(0.0, 1.0, math.nan, 1.0), "low < high"),
        (lambda: built(0.0, 1.0, INF, INF), "low < high"),
        (lambda: built(0.0, 1.0, T([0.0, 2.0]), 1.0), "low < high"),
        (lambda: built(0.0, 1.0, 1.0, 1.0 + 1e-9), "low < high in torch.float32"),
        (lambda: built(0.0, 1.0, 0.0, 1e39), "high=1e.39 must be in the range"),
        (lambda: built(0.0, -1.0, 0.0, 1.0), "scale"),
        (lambda: built(0.0, 1.0, 0.0, 1.0).log_prob(T(1.5)), "between low and high"),
        (lambda: tr.nn.Joint([built(0.0, 1.0, 0.0, 1.0)]).log_prob([T(1.5)]), "between low and"),
    ],
)
def test_bad_input_is_named(backend, call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_bounds_in_the_wrong_order_give_nan_with_validation_off(backend):
    q = built(T([-2.0, 0.0, 2.0]), 1.0, T(1.0), T(-1.0), validate_args=False)
    assert all(each.isnan().all() for each in (*q.rsample_and_log_prob(), q.entropy(), q.mean))


@pytest.mark.cpu_only
def test_one_that_was_stored_in_format_1_opens_with_its_law():
    """The fixture is never made again."""
    fixture = Path(__file__).parents[1] / "fixtures" / "truncated_format_1.pt"
    stored = torch.load(fixture, weights_only=False)
    module = tr.nn.Distribution(tr.TruncatedNormal, loc=0.0, scale=1.0, low=0.0)
    module.load_state_dict(stored["state_dict"])
    right = stats.truncnorm(-0.25, INF, 0.5, 2.0).logpdf(1.0)
    for each in stored["distribution"], stored["module"], module:
        assert each.log_prob(T(1.0)).item() == pytest.approx(right)
