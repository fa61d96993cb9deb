"""Stable-Baselines3's PPO policy, on our classes, as an ONNX file. `make test-clients` runs it."""

import pytest
import stable_baselines3 as sb3
import torch
from onnx_files import either_exporter, exported, quietly, runner
from scipy import stats
from stable_baselines3.common import distributions as sb3_distributions
from torch import distributions as td
from torch.testing import assert_close

import torchreparam as tr

pytestmark = [pytest.mark.usefixtures("native"), quietly]


class Acting(torch.nn.Module):
    def __init__(self, policy):
        super().__init__()
        self.policy = policy

    def forward(self, observation):
        return *self.policy(observation), self.policy(observation, deterministic=True)[0]


@either_exporter
@pytest.mark.parametrize("environment", ["CartPole-v1", "Pendulum-v1"])
def test_a_ppo_policy_acts_in_onnxruntime(environment, dynamo, monkeypatch):
    policy = sb3.PPO("MlpPolicy", environment, seed=0, device="cpu").policy
    torch.nn.init.normal_(policy.action_net.weight, std=0.5)  # far from uniform
    (width,) = policy.observation_space.shape
    with monkeypatch.context() as patch:
        patch.setattr(sb3_distributions, "Normal", tr.Normal)
        patch.setattr(sb3_distributions, "Categorical", tr.Categorical)
        # Stable-Baselines3's own recipe shows one row. torch.export would take that for a constant.
        shown = torch.randn(2 if dynamo else 1, width)
        run = runner(exported(Acting(policy), shown, dynamo))
        assert type(policy.get_distribution(shown).distribution) in (tr.Normal, tr.Categorical)

    observations = torch.randn(4000, width)
    actions, values, log_probs, best = run(observations)
    with torch.no_grad():
        wrapper = policy.get_distribution(observations)
        theirs = wrapper.distribution
        expected = *policy.evaluate_actions(observations, actions)[:2], wrapper.mode()
    assert_close((values, log_probs, best), expected)
    assert (run(observations)[0] != actions).float().mean() > 0.1
    if type(theirs) is td.Normal:
        assert stats.kstest(theirs.cdf(actions).flatten(), "uniform").pvalue > 1e-4
    else:
        chances = theirs.probs.amax(-1)
        surplus = ((actions == best).float() - chances).sum()
        assert surplus.abs() < 4 * (chances * (1 - chances)).sum().sqrt()
