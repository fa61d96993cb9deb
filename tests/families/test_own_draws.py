"""A TanhNormal scores its own draws from their noise, and any other value as it lies."""

import copy
import gc
import io
import math
import weakref

import numpy as np
import pytest
import torch
from torch import distributions as td
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchreparam as tr
from torchreparam._frame import own_draws

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]


def leaves(*values, dtype=torch.float32):
    return [T(each, dtype=dtype, requires_grad=True) for each in values]


def torchs(loc, scale):
    return td.TransformedDistribution(td.Normal(loc, scale), td.TanhTransform())


def test_a_saturated_draw_is_scored_later():
    (loc,) = leaves(12.0)
    dist = tr.TanhNormal(loc, 0.3)
    mean = dist.log_prob(dist.rsample((100_000,))).mean()
    assert mean.item() == pytest.approx(22.399, abs=0.01)
    assert torch.autograd.grad(mean, loc)[0].item() == pytest.approx(2, abs=1e-4)


@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["scale", "log_scale"])
@pytest.mark.parametrize("learns_bound", [False, True])
@pytest.mark.parametrize("events", [0, 1])
def test_any_earlier_draw_scores_as_the_fused_method(method, dtype, form, learns_bound, events):
    scales = [0.5, 1e-4, 0.3, 0.4, 0.7]
    spread = scales if form == "scale" else [math.log(each) for each in scales]
    loc, spread, high = leaves([0.2, 0.5, -12, 60, 4], spread, 2.0, dtype=dtype)
    learns_bound &= method == "rsample"  # the score of a bound that a draw has met is infinite
    inputs = [loc, spread, high] if learns_bound else [loc, spread]
    squashed = tr.TanhNormal(loc, **{form: spread}, high=high.requires_grad_(learns_bound))
    dist = tr.Independent(squashed, events)
    torch.manual_seed(1)
    _, right = getattr(dist, f"{method}_and_log_prob")((7,))
    torch.manual_seed(1)
    value = getattr(dist, method)((7,))
    dist.rsample((3,))
    found = dist.log_prob(value)
    assert_close(found, right)
    assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (found, right)))


@pytest.mark.parametrize("method", ["sample", "rsample"])
@pytest.mark.parametrize("is_joint", [False, True])
def test_a_module_knows_its_draws_until_it_steps(method, is_joint):
    member = tr.nn.Distribution(tr.TanhNormal, loc=[12.0, 15.0], scale=0.3)
    module = tr.nn.Joint([member]) if is_joint else member
    torch.manual_seed(1)
    _, right = getattr(module, f"{method}_and_log_prob")((7,))
    torch.manual_seed(1)
    value = getattr(module, method)((7,))
    found = module.log_prob(value)
    assert_close(found, right)
    inputs = list(module.parameters())
    assert_close(*(torch.autograd.grad(each.sum(), inputs) for each in (found, right)))
    member.raw.scale.data += 0.1
    copied = [value[0].clone()] if is_joint else value.clone()
    assert_close(module.log_prob(value), module.log_prob(copied))


def test_a_draw_has_its_own_derivatives_too():
    loc, scale = leaves([0.2, -0.5, 1.5], [0.5, 1.0, 0.3], dtype=torch.float64)

    def derivatives(scorer):
        torch.manual_seed(1)
        dist = tr.TanhNormal(loc, scale)
        value = dist.rsample((4,))
        log_prob = (scorer or dist).log_prob(value).sum()
        plain = torch.autograd.grad(log_prob, [value, loc, scale], retain_graph=True)
        first = torch.autograd.grad(log_prob, [value, loc, scale], create_graph=True)
        total = sum(each.square().sum() for each in first)
        return plain, first, torch.autograd.grad(total, [value, loc, scale])

    assert_close(derivatives(None), derivatives(torchs(loc, scale)))


def step(tensor):
    with torch.no_grad():
        tensor += 0.25


EDITS = {
    "the draw": lambda dist, value: step(value),
    "the draw's data": lambda dist, value: value.data.add_(0.25),
    "a step": lambda dist, value: step(dist.loc),
    "a step that autograd does not see": lambda dist, value: dist.loc.data.add_(0.25),
    "an assignment": lambda dist, value: setattr(dist, "scale", T(0.5)),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_after_an_edit_a_draw_is_any_value(edit, mode):
    with mode():
        dist = tr.TanhNormal(torch.full((6,), -0.5), 0.2)
        value = dist.sample()
        EDITS[edit](dist, value)
        assert_close(dist.log_prob(value), torchs(dist.loc, dist.scale).log_prob(value))


def test_another_distribution_and_a_copy_of_the_draw_go_by_the_value():
    dist, other = tr.TanhNormal(20.0, 0.3), tr.TanhNormal(25.0, 0.3)
    value = dist.sample((5,))
    inside = T(1.0).nextafter(T(0.0)).double().expand(5)
    for scorer, scored in (other, value), (dist, value.clone()), (dist, copy.deepcopy(value)):
        right = torchs(scorer.loc.double(), scorer.scale.double()).log_prob(inside)
        assert_close(scorer.log_prob(scored), right.float())
    saved = io.BytesIO()
    torch.save(value, saved)
    assert b"torchreparam" not in saved.getvalue()


def rerun(function, *arguments):
    return checkpoint(function, *arguments, use_reentrant=False)


CHECKPOINTS = {
    "drawn inside": lambda dist: rerun(lambda: dist.log_prob(dist.rsample())),
    "drawn outside": lambda dist: rerun(dist.log_prob, dist.rsample()),
    "nested": lambda dist: rerun(lambda x: rerun(dist.log_prob, x), dist.rsample()),
    "reentrant": lambda dist: checkpoint(dist.log_prob, dist.rsample(), use_reentrant=True),
}


@pytest.mark.parametrize("way", CHECKPOINTS)
def test_a_checkpoint_scores_a_draw_as_eager_code_does(way):
    (loc,) = leaves([12.0, 0.5, 40.0])
    dist = tr.TanhNormal(loc, 0.3)
    torch.manual_seed(1)
    (right,) = torch.autograd.grad(dist.rsample_and_log_prob()[1].sum(), loc)
    torch.manual_seed(1)
    CHECKPOINTS[way](dist).sum().backward()
    assert_close(loc.grad, right)


def test_a_rerun_that_gets_a_copy_of_the_draw_goes_by_its_value():
    (loc,) = leaves([-0.2, 0.5])
    dist = tr.TanhNormal(loc, 0.3)
    value = dist.rsample()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        found = rerun(dist.log_prob, value)
    right = torchs(loc, 0.3).log_prob(value)
    assert_close(*(torch.autograd.grad(y.sum(), loc, retain_graph=True) for y in (found, right)))


def test_a_detached_draw_gets_the_score_and_a_new_variable_its_own_gradient():
    (loc,) = leaves([12.0, 0.5])
    dist = tr.TanhNormal(loc, T([0.3, 1e-3]))
    torch.manual_seed(1)
    right = torch.autograd.grad(dist.sample_and_log_prob()[1].sum(), loc)
    torch.manual_seed(1)
    value = dist.rsample().detach()
    assert_close(torch.autograd.grad(dist.log_prob(value).sum(), loc), right)
    value.requires_grad_()
    found, right = (each.log_prob(value)[1] for each in (dist, torchs(loc, dist.scale)))
    assert_close(*(torch.autograd.grad(y, value)[0][1] for y in (found, right)), rtol=1e-3, atol=0)


def test_a_padding_row_does_not_spoil_the_others():
    (shift,) = leaves(0.0)
    dist = tr.TanhNormal(shift + T([12.0, math.nan]), 0.3, False)
    log_prob = dist.log_prob(dist.rsample())[0]
    assert log_prob > 15 and torch.autograd.grad(log_prob, shift)[0].item() == pytest.approx(2)


def test_an_unseen_step_ends_it_even_if_every_draw_stays_on_the_bound():
    dist = tr.TanhNormal(*leaves(12.0), 0.3)
    value = dist.sample((5,))
    dist.loc.data += 3
    assert torch.equal(dist.log_prob(value), dist.log_prob(value.clone()))


def test_an_override_of_log_prob_keeps_the_path_only_result():
    class Logged(tr.TanhNormal):
        def log_prob(self, value):
            return super().log_prob(value)

    (loc,), found, unsaturated = leaves([12.0, 0.5, 40.0]), [], []
    for family in (Logged, tr.TanhNormal):
        torch.manual_seed(1)
        _, log_prob = family(loc, 0.3).rsample_and_log_prob(path_only=True)
        (first,) = torch.autograd.grad(log_prob.sum(), loc, create_graph=True)
        found.append([log_prob, first])
        unsaturated.append(torch.autograd.grad(first[1], loc)[0][1])
    assert_close(*found)
    assert_close(*unsaturated)


def test_a_draw_from_inference_mode_can_be_trained_on():
    (loc,) = leaves([12.0, 0.5])
    dist = tr.TanhNormal(loc, 0.3)
    torch.manual_seed(1)
    right = torch.autograd.grad(dist.sample_and_log_prob()[1].sum(), loc)
    torch.manual_seed(1)
    with torch.inference_mode():
        value = dist.sample()
    assert_close(torch.autograd.grad(dist.log_prob(value).sum(), loc), right)


def test_a_record_keeps_nothing_alive():
    gc.collect()
    before = len(own_draws._origins)
    dist = tr.TanhNormal(torch.zeros(3, requires_grad=True) + 1, 1.0)
    kept, dropped = dist.sample(), weakref.ref(dist.rsample())
    assert dropped() is None and len(own_draws._origins) == before + 1
    del dist
    assert len(own_draws._origins) == before and kept.shape == (3,)


def test_only_the_latest_draws_are_remembered(monkeypatch):
    monkeypatch.setattr(own_draws, "_MOST_RECORDS", len(own_draws._origins) + 3)
    dist = tr.TanhNormal(12.0, 0.3)
    values = [dist.sample() for _ in range(own_draws._MOST_RECORDS + 1)]
    assert [bool(dist.log_prob(each) > 0) for each in (values[0], *values[-3:])] == [0, 1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_rescaled_bound_is_on_the_bound(dtype):
    ends = T([-1.0, 1.0], dtype=dtype)
    for a in (-2 + step / 10 for step in range(20)):
        for b in (0.1 + step / 10 for step in range(20)):
            dist = tr.TanhNormal(ends * 0, 1.0, False, low=a, high=b)
            found = dist.log_prob(ends * (b - a) / 2 + (b + a) / 2)
            assert found.isfinite().all(), (a, b)
    assert dist.log_prob(ends * 1.01 * (b - a) / 2 + (b + a) / 2).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_bound_scores_as_its_neighbour(dtype):
    low = T([-2.0, -1.0, 0.0, 1.0, 0.3, -0.7], dtype=dtype)
    high = T([0.0, 1.0, 4.0, 2.0, 0.9, -0.5], dtype=dtype)
    dist = tr.TanhNormal(torch.zeros_like(low), 3.0, low=low, high=high)
    for bound, other in (low, high), (high, low):
        assert torch.equal(dist.log_prob(bound), dist.log_prob(bound.nextafter(other)))


def test_the_kl_is_that_of_the_normals():
    loc, scale = leaves(1.0, 0.5)
    kl = td.kl_divergence(tr.TanhNormal(loc, scale), tr.TanhNormal(0.0, 1.0))
    assert kl.item() == pytest.approx(0.8181472)
    assert_close(torch.autograd.grad(kl, [loc, scale]), (T(1.0), T(-1.5)))
    wide = tr.TanhNormal(loc, log_scale=scale.log(), high=torch.ones(2, 3))
    summed = [tr.Independent(each, 1) for each in (wide, tr.TanhNormal(torch.zeros(3), 1.0))]
    assert_close(tr.kl_divergence(*summed), torch.full((2,), 3 * 0.8181472))
    with pytest.raises(NotImplementedError, match="same low and high"):
        td.kl_divergence(wide, tr.TanhNormal(0.0, 1.0, high=2.0))


@pytest.mark.cpu_only
def test_bounds_may_be_numpy_arrays_and_the_deterministic_sample_is_the_median():
    low, high = np.array([-1.0, 0.0]), np.array([3.0, 1.0], np.float32)
    dist = tr.TanhNormal(T([0.0, 1.0]), 1.0, low=low, high=high[::1])
    low[:] = high[:] = 0
    right = T([1.0, (math.tanh(1) + 1) / 2])
    for each in (dist, tr.Independent(dist, 1)):
        assert_close(each.deterministic_sample, right)
    assert dist.rsample().dtype == dist.low.dtype == torch.float32
    assert not hasattr(tr.Independent(tr.Normal(T([0.0]), 1.0), 1), "deterministic_sample")
