"""nn.MovingAverage, a baseline with a memory."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchreparam as tr

T = torch.tensor


def test_the_moving_average_leaves_out_the_current_cost():
    baseline, costs = tr.nn.MovingAverage(0.8), torch.randn(6, 4)
    for step, cost in enumerate(costs):
        weights = 0.8 ** torch.arange(step).flip(0)
        expected = (weights @ costs[:step].mean(1)) / weights.sum() if step else T(0.0)
        torch.testing.assert_close(baseline(cost), expected)
        baseline(T(math.inf))
    before = baseline.eval()(T(100.0))
    assert baseline(T(100.0)) == before
    log_prob = T(0.0, requires_grad=True)
    tr.reinforce(T(2.0), log_prob, baseline=baseline).backward()
    torch.testing.assert_close(log_prob.grad, 2 - before)


def test_the_moving_average_moves_in_a_half_precision_model():
    baseline = tr.nn.MovingAverage(0.99).bfloat16()
    for cost in [100.0] * 300 + [120.0] * 600:
        average = baseline(T(cost, dtype=torch.bfloat16))
    assert average.item() == pytest.approx(120, abs=0.1)


def checkpointed_loss(baseline, logits, reentrant):
    def loss(logits):
        return tr.reinforce(T(5.0), tr.Categorical(logits=logits).log_prob(T(0)), baseline=baseline)

    return checkpoint(loss, logits, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["plain", "under no_grad", "then eval"])
def test_a_checkpoint_may_not_rerun_a_moving_average(backend, reentrant, way):
    average, logits = tr.nn.MovingAverage(0.5), torch.zeros(3, requires_grad=True)
    baseline = torch.no_grad()(average.forward) if way == "under no_grad" else average
    loss = checkpointed_loss(baseline, logits, reentrant)
    average.train(way != "then eval")
    with pytest.raises(RuntimeError, match="call reinforce outside"):
        loss.backward()
    assert (average.average, average.weight) == (5, 0.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_moving_average_that_stands_still_may_be_rerun(backend, reentrant):
    baseline, logits = tr.nn.MovingAverage(), torch.zeros(3, requires_grad=True)
    baseline(T(2.0))
    checkpointed_loss(baseline.eval(), logits, reentrant).backward()
    torch.testing.assert_close(logits.grad, T([2.0, -1.0, -1.0]))


def test_a_gradient_hook_may_call_a_moving_average():
    baseline, leaf = tr.nn.MovingAverage(), T(0.0, requires_grad=True)
    baseline(T(2.0))
    leaf.register_hook(lambda gradient: gradient * (5 - baseline(T(5.0))))
    leaf.backward()
    assert leaf.grad == 3
