"""Inputs on which torch's Normal overflows, rounds away or gives NaN, and their right values."""

import itertools
import math
import os

import mpmath
import pytest
import torch
from torch import distributions as td

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
T = torch.tensor


def leaves(*values, dtype=torch.float32):
    return [T(each, dtype=dtype, requires_grad=True) for each in values]


def assert_is(found, exact, ulps=8):
    """Close to an mpmath number, or infinite where that is out of the dtype's range."""
    info = torch.finfo(found.dtype)
    expected = T(float(exact), dtype=torch.float64).to(found.dtype)
    tolerance = info.eps * (1 if info.bits == 16 else ulps)
    torch.testing.assert_close(found.detach(), expected, rtol=tolerance, atol=info.smallest_normal)


def test_listed_values():
    assert tr.Normal(0, 1e20).log_prob(T(1e20)).item() == pytest.approx(-47.47064)
    zero, tiny = T(0, dtype=torch.float16), T(1e-4, dtype=torch.float16)
    assert tr.Normal(zero, tiny).log_prob(zero).item() == pytest.approx(8.29, abs=0.004)
    assert tr.Normal(0, 1).cdf(T(-6.0)).item() == pytest.approx(9.865876e-10, abs=0, rel=1e-6)
    assert tr.Normal(0, 1).log_cdf(T(-20.0)).item() == pytest.approx(-203.91716)
    assert tr.Normal(0, log_scale=-110).entropy().item() == pytest.approx(-108.58106)


@pytest.mark.parametrize("method", ["rsample_and_log_prob", "sample_and_log_prob"])
@pytest.mark.parametrize("log_scale", [-20, -110])
def test_log_prob_of_a_draw_that_rounds_to_loc(method, log_scale):
    value, log_prob = getattr(tr.Normal(1.0, log_scale=log_scale), method)((400_000,))
    assert value.eq(1).all()
    assert log_prob.double().mean().item() == pytest.approx(-log_scale - 1.41894, abs=0.005)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_log_prob_and_its_gradient_at_every_magnitude(dtype):
    info = torch.finfo(dtype)
    scales = [info.smallest_normal * 64, info.smallest_normal**0.6, info.max**0.6, info.max / 3]
    for size, (z, shift) in itertools.product(scales, [(0, 0), (2, 0), (-0.25, 1), (5, -2.5)]):
        arguments = leaves((z + shift) * size, shift * size, size, dtype=dtype)
        value, loc, scale = (mpmath.mpf(each.item()) for each in arguments)
        found = tr.Normal(*arguments[1:]).log_prob(arguments[0])
        z = (value - loc) / scale
        assert_is(found, mpmath.log(mpmath.npdf(z) / scale))
        exact = (-z / scale, z / scale, (z * z - 1) / scale)
        for each, right in zip(torch.autograd.grad(found, arguments), exact, strict=True):
            assert_is(each, right)


@pytest.mark.parametrize(
    ("dtype", "log_scale", "value"),
    [
        (torch.float32, -110, 0),
        (torch.float32, -300, 0),
        (torch.float32, -95, 1e-40),
        (torch.float32, 89, 3e38),
        (torch.float32, 200, 1),
        (torch.float64, -800, 0),
        (torch.float64, -720, 1e-312),
        (torch.float64, 710, 1e308),
        (torch.float16, -30, 0),
    ],
)
def test_log_prob_where_the_scale_is_out_of_range(dtype, log_scale, value):
    value, spread = leaves(value, log_scale, dtype=dtype)
    found = tr.Normal(-value.detach(), log_scale=spread).log_prob(value)
    z = 2 * mpmath.mpf(value.item()) / mpmath.exp(log_scale)
    assert_is(found, mpmath.log(mpmath.npdf(z)) - log_scale)
    assert_is(torch.autograd.grad(found, spread)[0], z * z - 1, ulps=16)


def test_what_is_finite_or_infinite_in_torch_stays_so():
    special = [-math.inf, -1e30, -1.0, 0.0, 1e-30, 2.0, 1e30, math.inf]
    value, loc, scale = torch.cartesian_prod(T(special), T(special), T(special[4:])).unbind(1)
    ours = tr.Normal(loc, scale).log_prob(value)
    theirs = td.Normal(loc.double(), scale.double()).log_prob(value.double()).float()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_float64_parameters_keep_their_range_beside_a_float32_value():
    loc, scale = leaves(0, 1e50, dtype=torch.float64)
    found = tr.Normal(loc, scale).log_prob(torch.ones(3))
    assert found.dtype == torch.float32
    assert_is(found[0], mpmath.log(mpmath.npdf(1, 0, 1e50)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("z", [-1e4, -60, -37, -12.5, -6, -1, 0, 3, 7])
def test_cdf_and_log_cdf_in_the_tails(dtype, z):
    (value,) = leaves(1 + 3 * z, dtype=dtype)
    q = tr.Normal(T(1, dtype=dtype), T(3, dtype=dtype))
    with mpmath.workdps(60):
        z = (mpmath.mpf(value.item()) - 1) / 3
        ulps = 8 * (1 + z * z) if dtype == torch.float64 else 1  # the condition number
        assert_is(q.cdf(value), mpmath.ncdf(z), float(min(ulps, 1e5)))
        assert_is(q.log_cdf(value), mpmath.log(mpmath.ncdf(z)), float(min(ulps, 400)))
        slope = mpmath.npdf(z) / mpmath.ncdf(z) / 3
        assert_is(torch.autograd.grad(q.log_cdf(value), value)[0], slope, float(min(ulps, 2e4)))


@pytest.mark.parametrize("method", ["cdf", "log_cdf"])
def test_an_infinite_bound_has_no_gradient(method):
    parameters = leaves(0.5, 2.0)
    found = getattr(tr.Normal(*parameters), method)(T([-math.inf, math.inf]))
    assert found.tolist() == ([0, 1] if method == "cdf" else [-math.inf, 0])
    assert [each.item() for each in torch.autograd.grad(found.sum(), parameters)] == [0, 0]


@pytest.mark.parametrize("z", [-12.0, -6.0, 0.5])
def test_icdf_inverts_cdf_in_the_lower_tail(z):
    assert tr.Normal(1, 2).icdf(T(float(mpmath.ncdf(z)))).item() == pytest.approx(1 + 2 * z)


def test_a_gradient_summed_over_tens_of_millions_keeps_five_digits():
    loc, scale = leaves(0.0, 2.0)
    count = 30_000_000
    tr.Normal(loc, scale).log_prob(torch.full((count,), 0.7)).sum().backward()
    assert loc.grad.item() == pytest.approx(count * 0.7 / 4, rel=5e-6)
    assert scale.grad.item() == pytest.approx(count * (0.35**2 - 1) / 2, rel=5e-6)


def test_an_unused_log_prob_gives_no_nan_to_a_zero_scale():
    loc, scale = leaves(1.0, 0.0)
    value, _ = tr.Normal(loc, scale, validate_args=False).rsample_and_log_prob((9,))
    value.sum().backward()
    assert loc.grad == 9
    assert scale.grad.isfinite()


def test_normal_has_the_gradient_that_torch_normal_lacks():
    mean, std = leaves(12.0, 42.0)
    tr.normal(mean, std, (2_000_000,)).square().mean().backward()
    assert mean.grad.item() == pytest.approx(24, abs=0.3)
    assert std.grad.item() == pytest.approx(84, abs=0.5)
    assert tr.normal(mean, 0.0, (3,)).tolist() == [12, 12, 12]


@pytest.mark.parametrize("std", [7e4, 2e-8])
def test_normal_does_not_round_a_number_to_half_precision(std):
    draws = tr.normal(torch.zeros(1000, dtype=torch.float16), std)
    torch.manual_seed(0)
    assert torch.equal(draws, tr.normal(torch.zeros(1000), std).half())


def test_a_saturated_cdf_has_no_gradient():
    parameters = leaves(0, 1e-30, dtype=torch.float64)
    found = tr.Normal(*parameters).cdf(T([-1e270, 1e270], dtype=torch.float64))
    assert [each.item() for each in torch.autograd.grad(found.sum(), parameters)] == [0, 0]


@pytest.mark.parametrize(
    ("value", "loc", "name", "spread"),
    [(0, 1e30, "scale", 1e-15), (math.inf, 1, "scale", 10), (0, 1, "log_scale", -200)],
)
def test_a_masked_infinite_log_prob_gets_no_gradient(backend, value, loc, name, spread):
    arguments = leaves(value, loc, spread)
    found = tr.Normal(arguments[1], **{name: arguments[2]}).log_prob(arguments[0])
    masked = torch.autograd.grad(found, arguments, T(0.0), retain_graph=True)
    assert [each.item() for each in masked] == [0, 0, 0]
    assert [each.abs().item() for each in torch.autograd.grad(found, arguments[1:])] == [
        math.inf
    ] * 2


@pytest.mark.parametrize(("name", "spread"), [("scale", 1e-15), ("log_scale", -35.0)])
def test_nor_does_a_masked_infinite_kl_or_squashed_log_prob(backend, name, spread):
    arguments = leaves(0.5, 1e30, spread)
    value, loc, given = arguments[0], arguments[1], {name: arguments[2]}
    for found in (
        tr.kl_divergence(tr.Normal(value, **given), tr.Normal(loc, **given)),
        tr.TanhNormal(loc, **given).log_prob(value),
    ):
        assert found.isinf()
        assert [each.item() for each in torch.autograd.grad(found, arguments, T(0.0))] == [0, 0, 0]


def test_the_terms_of_a_subnormal_scales_gradient_cancel(backend):
    (scale,) = leaves(1e-40)
    assert torch.autograd.grad(tr.Normal(0.0, scale).log_prob(T(1e-40)), scale)[0] == 0


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16 * 2**30,
    reason="the sample alone takes 4 GiB",
)
@pytest.mark.not_emulated
def test_the_kernels_index_past_2_to_the_31(backend):
    if backend == "torch":
        pytest.skip("plain torch would hold several float32 copies")
    loc = T([0.0, 1.0], dtype=torch.bfloat16, requires_grad=True)
    rows = 2**30 + 2**23
    value = tr.Normal(loc, 1.0).rsample((rows,))
    tail = value.detach()[-(2**20) :].float()
    torch.testing.assert_close(tail.mean(0), T([0.0, 1.0]), atol=0.01, rtol=0)
    assert not torch.equal(value[:64], value[2**30 : 2**30 + 64])
    value.backward(torch.ones_like(loc).expand(rows, 2))
    assert loc.grad.tolist() == [rows, rows]
