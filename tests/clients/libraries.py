"""Other libraries train on our classes. `make test-clients` runs this folder.

It has a process of its own, because importing Pyro or Zuko changes torch's distributions.
"""

import gymnasium
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
import zuko
from stable_baselines3.common import distributions as sb3_distributions

import torchreparam as tr

pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(autouse=True)
def ours_in_sb3(monkeypatch):
    torch.set_num_threads(1)
    monkeypatch.setattr(sb3_distributions, "Normal", tr.Normal)
    monkeypatch.setattr(sb3_distributions, "Categorical", tr.Categorical)


class Echo(gymnasium.Env):
    """One step, whose best action is the observation. A blind policy scores -0.25 at best."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, discrete):
        self.levels = np.array([[-0.5], [0.5]], np.float32)
        self.discrete = discrete
        self.action_space = gymnasium.spaces.Discrete(2) if discrete else self.observation_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.target = self.levels[self.np_random.integers(2)]
        return self.target, {}

    def step(self, action):
        error = (self.levels[action] if self.discrete else action) - self.target
        return self.target, -float(error[0] ** 2), True, False, {}


@pytest.mark.parametrize(
    ("algorithm", "discrete", "options", "steps"),
    [
        (sb3.PPO, True, {"n_steps": 128}, 768),
        (sb3.PPO, False, {"n_steps": 128}, 1280),
        (sb3.PPO, False, {"n_steps": 128, "use_sde": True, "sde_sample_freq": 1}, 1280),
        (sb3.SAC, False, {"batch_size": 64, "ent_coef": 0.01}, 500),
    ],
    ids=["PPO-discrete", "PPO", "PPO-gSDE", "SAC"],
)
def test_stable_baselines3_learns_and_its_model_loads(
    algorithm, discrete, options, steps, tmp_path
):
    # A wide policy is often clipped, which moves its best mean away from the target.
    env, small = Echo(discrete), {"net_arch": [32, 32], "log_std_init": -2}
    model = algorithm("MlpPolicy", env, 3e-3, policy_kwargs=small, seed=0, **options).learn(steps)
    actor = getattr(model.policy, "actor", model.policy)
    assert type(actor.action_dist.distribution) is (tr.Categorical if discrete else tr.Normal)
    model.save(tmp_path / "model")
    actions, _ = algorithm.load(tmp_path / "model").predict(env.levels, deterministic=True)
    np.testing.assert_allclose(env.levels[actions] if discrete else actions, env.levels, atol=0.15)


def flow_and_twin():
    """On our base and on Zuko's own, with the same weights."""
    torch.manual_seed(0)
    theirs = zuko.flows.MAF(2, transforms=2, hidden_features=(32,))
    base = zuko.lazy.UnconditionalDistribution(
        lambda loc: tr.Independent(tr.Normal(loc, 1.0), 1), torch.zeros(2), buffer=True
    )
    return zuko.lazy.Flow(theirs.transform, base), theirs


@pytest.mark.parametrize("objective", ["likelihood", "reverse KL"])
def test_a_zuko_flow_fits_a_correlated_normal(objective):
    target = torch.distributions.MultivariateNormal(
        torch.tensor([1.0, -2.0]), torch.tensor([[1.0, 0.8], [0.8, 1.0]])
    )
    flow, twin = flow_and_twin()
    optimizer = torch.optim.Adam(flow.parameters(), lr=0.01)
    for _ in range(300):
        if objective == "likelihood":
            loss = -flow().log_prob(target.sample((256,))).mean()
        else:
            value, log_prob = flow().rsample_and_log_prob((256,))
            loss = (log_prob - target.log_prob(value)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    value = target.sample((4096,))
    assert (target.log_prob(value) - flow().log_prob(value)).mean() < 0.05
    torch.testing.assert_close(flow().log_prob(value), twin().log_prob(value))
