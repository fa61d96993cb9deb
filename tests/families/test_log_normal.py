"""What `LogNormal` has beyond the table of ops: draws that underflow, and torch's structure."""

import copy
import math
import pickle

import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_its_own_draws_score_right_where_they_underflow(method):
    dist, count = tr.LogNormal(-100.0, 4.0), 40_000
    log_prob = dist.log_prob(getattr(dist, method)((count,)))
    error = math.sqrt((4**2 + 0.5) / count)
    assert log_prob.double().mean().item() == pytest.approx(97.19477, abs=4 * error)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_draw_is_at_least_tiny(dtype):
    tiny = torch.finfo(dtype).tiny
    dist = tr.LogNormal(T([-1e4, math.log(tiny)], dtype=dtype), 1.0)
    for value in (
        dist.sample((50,)),
        dist.rsample((50,)),
        dist.sample_and_log_prob((50,))[0],
        dist.rsample_and_log_prob((50,))[0],
        dist.rsample_and_log_prob((50,), path_only=True)[0],
        tr.nn.Joint([dist]).rsample((50,))[0],
    ):
        assert value.dtype == dtype and (value[:, 0] == tiny).all()
        assert value[:, 1].min() == tiny < value[:, 1].max()


@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize("wrap", [lambda dist: dist, lambda dist: tr.Independent(dist, 0)])
def test_an_earlier_draw_has_the_value_and_the_gradient_of_the_fused_method(wrap, method):
    loc = T([-200.0, -87.0, -40.0, 0.0, 60.0, 200.0], requires_grad=True)
    scale = torch.full((6,), 2.0, requires_grad=True)
    dist, noise = wrap(tr.LogNormal(loc, scale)), torch.randn(4, 6)
    value = getattr(dist, method)((4,), noise=noise)
    dist.rsample((4,))
    u = loc.double() + scale.double() * noise
    u = u.detach() if method == "sample" else u
    right = (td.Normal(loc.double(), scale.double()).log_prob(u) - u).float()
    slopes = torch.autograd.grad(right.sum(), [loc, scale])
    fused = getattr(dist, f"{method}_and_log_prob")((4,), noise=noise)[1]
    for found in (dist.log_prob(value), fused):
        assert_close(found, right)
        assert_close(torch.autograd.grad(found.sum(), [loc, scale]), slopes)


def test_a_copy_of_a_draw_is_scored_by_its_value():
    dist = tr.LogNormal(-200.0, 1.0)
    value = dist.sample().clone()
    assert_close(dist.log_prob(value), td.LogNormal(-200.0, 1.0).log_prob(value))


def test_it_is_a_transformed_normal():
    raw, value = T([0.5, 1.0], requires_grad=True), T(0.7)
    dist, right = tr.LogNormal(0.25, tr.Exp(raw)).expand((3, 2)), td.LogNormal(0.25, raw.exp())
    assert isinstance(dist.base_dist, td.Normal) and dist.transforms == [td.ExpTransform()]
    rebuilt = td.TransformedDistribution(dist.base_dist, dist.transforms).log_prob(value)
    pair = rebuilt, right.expand((3, 2)).log_prob(value)
    assert_close(*pair)
    assert_close(*(torch.autograd.grad(each.sum(), raw) for each in pair))


def test_an_assignment_to_its_base_counts_and_ends_what_it_knew():
    dist = tr.LogNormal(T([-200.0, 0.0]), 1.0)
    value = dist.rsample()
    dist.base_dist.loc, dist.base_dist.scale = T([-90.0, 1.0]), tr.Exp(T(1.0))
    assert_close(dist.log_prob(value), td.LogNormal(T([-90.0, 1.0]), math.e).log_prob(value))


@pytest.mark.parametrize("name", ["base_dist", "transforms"])
def test_another_base_or_transform_is_an_error(name):
    dist = tr.LogNormal(0.0, 1.0)
    setattr(dist, name, td.Laplace(0.0, 1.0) if name == "base_dist" else [td.SigmoidTransform()])
    with pytest.raises(TypeError, match="TransformedDistribution"):
        dist.rsample()


@pytest.mark.not_emulated
@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda dist: pickle.loads(pickle.dumps(dist))]
)
def test_a_copy_keeps_its_form_and_knows_its_own_draws(duplicate):
    twin = duplicate(tr.LogNormal(0.0, tr.Softplus(T([-120.0]))).expand((2,)))
    assert_close(twin.entropy(), T([-118.5811] * 2))
    assert_close(twin.log_prob(twin.rsample(noise=T(1.0))), T([118.5811] * 2))


@pytest.mark.parametrize(("loc", "scale"), [(0.0, 1e-6), (60.0, 1.0), (-60.0, 1.0)])
def test_in_float64_a_narrow_or_distant_draw_gets_torchs_gradient(loc, scale):
    loc = torch.full((5,), loc, dtype=torch.float64, requires_grad=True)
    dist = tr.LogNormal(loc, scale)
    value = dist.rsample()
    found, exact = (
        torch.autograd.grad(each.log_prob(value).sum(), (value, loc), retain_graph=True)
        for each in (dist, td.LogNormal(loc, scale))
    )
    assert_close(found, exact, rtol=1e-6, atol=0)


@pytest.mark.parametrize("whole", [False, True])
def test_a_base_that_is_widened_widens_the_draws(whole):
    dist = tr.LogNormal(0.0, 1.0)
    if whole:
        dist.base_dist = td.Normal(torch.zeros(3), 1.0)
    else:
        dist.base_dist.loc = torch.zeros(3)
    value, log_prob = dist.rsample_and_log_prob((2,))
    assert len(set(value.flatten().tolist())) == 6
    assert_close(log_prob, td.LogNormal(torch.zeros(3), 1.0).log_prob(value))
