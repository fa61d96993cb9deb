"""`reinforce` and `leave_one_out`. Means over all outcomes are enumerated, so they are exact."""

import itertools
import math

import pytest
import torch

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("backend")
T = torch.tensor


def derivatives(value, theta):
    """The gradient and the Hessian, as one tensor."""
    (gradient,) = torch.autograd.grad(value, theta, create_graph=True)
    rows = [torch.autograd.grad(each, theta, retain_graph=True)[0] for each in gradient]
    return torch.stack([gradient, *rows]).detach()


def assert_unbiased(theta, outcomes):
    """Each outcome is (probability, plain cost, surrogate), all functions of theta."""
    assert sum(p.item() for p, _, _ in outcomes) == pytest.approx(1)
    exact = derivatives(sum(p * cost for p, cost, _ in outcomes), theta)
    mean = sum(p.item() * derivatives(surrogate, theta) for p, _, surrogate in outcomes)
    torch.testing.assert_close(mean, exact, rtol=1e-10, atol=1e-10)


def cost_of(theta, *indices):
    return sum((theta[index] * (place + 1) + index).sin() for place, index in enumerate(indices))


@pytest.fixture
def theta():
    return torch.randn(3, dtype=torch.float64, requires_grad=True)


def test_the_gradient_is_the_one_written_by_hand():
    logits, reward = torch.randn(4, 3, requires_grad=True), torch.randn(4)
    action, log_prob = tr.multinomial(logits.softmax(1))
    tr.reinforce(-reward, log_prob).sum().backward()
    by_hand = -(logits.softmax(1).gather(1, action).log() * reward[:, None]).sum()
    torch.testing.assert_close(logits.grad, torch.autograd.grad(by_hand, logits)[0])


@pytest.mark.parametrize("baseline", [None, 2.5, T([1.0, -3.0]), tr.leave_one_out])
def test_unbiased_to_second_order_with_each_kind_of_baseline(theta, baseline):
    outcomes = []
    for pair in itertools.product(range(3), repeat=2):
        cost = torch.stack([cost_of(theta, index) for index in pair])
        log_prob = tr.Categorical(logits=theta).log_prob(T(pair))
        surrogate = tr.reinforce(cost, log_prob, baseline=baseline)
        assert torch.equal(surrogate, cost)
        outcomes.append((theta.softmax(0)[list(pair)].prod(), cost.mean(), surrogate.mean()))
    assert_unbiased(theta, outcomes)


def test_unbiased_for_two_draws_in_a_chain(theta):
    outcomes = []
    for first, second in itertools.product(range(3), repeat=2):
        later = theta.square() * (first + 1)
        log_probs = [
            tr.Categorical(logits=x).log_prob(T(i)) for x, i in ((theta, first), (later, second))
        ]
        cost = cost_of(theta, first, second)
        probability = theta.softmax(0)[first] * later.softmax(0)[second]
        outcomes.append((probability, cost, tr.reinforce(cost, *log_probs, baseline=0.7)))
    assert_unbiased(theta, outcomes)


def test_unbiased_without_replacement(theta):
    outcomes, p = {}, theta.softmax(0)
    for _ in range(2000):
        indices, log_prob = tr.multinomial(logits=theta, num_samples=2)
        first, second = indices.tolist()
        cost = cost_of(theta, first, second)
        probability = p[first] * p[second] / (1 - p[first])
        outcomes[first, second] = (probability, cost, tr.reinforce(cost, log_prob, baseline=1))
        if len(outcomes) == 6:
            break
    assert_unbiased(theta, list(outcomes.values()))


def test_a_normal_trains_by_its_score():
    loc = T(1.0, requires_grad=True)
    value, log_prob = tr.Normal(loc, 2.0).sample_and_log_prob((400_000,))
    tr.reinforce(value.square(), log_prob, baseline=tr.leave_one_out).mean().backward()
    assert loc.grad.item() == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("shape", [(), (2,), (2, 3), (2, 3, 1), (2, 3, 4, 5)])
def test_shapes_pair_from_the_left(shape):
    cost, baseline = torch.randn(2, 3), torch.randn(2, requires_grad=True)
    log_prob = torch.randn(shape, requires_grad=True)
    result = tr.reinforce(cost, log_prob, baseline=baseline)
    assert torch.equal(result, cost)
    result.sum().backward()
    expected = cost - baseline.detach()[:, None]
    for _ in range(2 - len(shape)):
        expected = expected.sum(-1)
    expected = expected.reshape(expected.shape + (1,) * (len(shape) - 2)).expand(shape)
    torch.testing.assert_close(log_prob.grad, expected)
    assert baseline.grad is None


def test_values_survive_infinities_integers_and_half_precision():
    log_prob = T([-math.inf, -1.0, -1.0], requires_grad=True)
    for cost in (T([1.0, math.inf, 2.0]), T([6e4, -6e4, 1], dtype=torch.float16), T([1, 2, 3])):
        assert tr.reinforce(cost, log_prob, baseline=-6e4).tolist() == cost.tolist()


def test_leave_one_out_keeps_small_costs_beside_a_huge_one():
    assert tr.leave_one_out(T([[1e30, 1.0, 3.0]]), dim=1)[0, 0] == 2
    cost = torch.randn(4, 5, dtype=torch.float64)
    torch.testing.assert_close(tr.leave_one_out(cost), (cost.sum(0) - cost) / 3)


def test_a_log_prob_with_no_gradient_is_warned_of(recwarn):
    with torch.no_grad():
        tr.reinforce(torch.ones(2), torch.ones(2))
    assert not recwarn
    with pytest.warns(UserWarning, match=r"log_probs\[0\] has no gradient"):
        tr.reinforce(torch.ones(2), torch.ones(2))


LIVE = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tr.reinforce(1.0, LIVE), TypeError, "cost"),
        (lambda: tr.reinforce(LIVE), TypeError, "log_prob"),
        (lambda: tr.reinforce(LIVE, LIVE, T([0, 1, 2])), TypeError, r"log_probs\[1\]"),
        (lambda: tr.reinforce(torch.ones(2, 3), LIVE), ValueError, "prefix"),
        (lambda: tr.reinforce(torch.ones(1), LIVE), ValueError, "prefix"),
        (lambda: tr.reinforce(LIVE, LIVE, baseline=torch.ones(3, 1)), ValueError, "baseline"),
        (lambda: tr.reinforce(LIVE, LIVE, baseline="mean"), TypeError, "baseline"),
        (lambda: tr.leave_one_out(torch.ones(1, 3)), ValueError, "at least 2"),
        (lambda: tr.leave_one_out(LIVE, 1), IndexError, "dim"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_infinite_costs_keep_their_values_under_an_infinite_baseline():
    cost = torch.tensor([torch.inf, torch.inf, 2.0])
    log_prob = torch.zeros(3, requires_grad=True)
    result = tr.reinforce(cost, log_prob, baseline=tr.leave_one_out)
    assert result.tolist() == cost.tolist()
    assert not torch.autograd.grad(result.sum(), log_prob)[0].isnan().any()
