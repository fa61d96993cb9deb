"""With the patches of the docs, sb3-contrib, TorchRL and GPyTorch run on our classes."""

import copy

import gpytorch
import numpy as np
import pages
import pytest
import torch
from gpytorch.priors import torch_priors
from sb3_contrib import TRPO, MaskablePPO
from sb3_contrib.common.envs import InvalidActionEnvDiscrete
from sb3_contrib.common.maskable.distributions import MaskableCategorical
from stable_baselines3.common import distributions as sb3_distributions
from tensordict import TensorDict
from torch import distributions as td
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

import torchreparam as tr


@pytest.fixture(scope="module", autouse=True)
def page():
    """The names that the docs' blocks leave, run in order. Their patches are undone afterwards."""
    bases = {each: each.__bases__ for each in (MaskableCategorical, torch_priors.NormalPrior)}
    blocks = [each for page in pages.PAGES for each in pages.blocks(page, needs_clients=True)]
    assert len(blocks) >= 7
    with pytest.MonkeyPatch.context() as patch, tr.use_backend("native"):
        for owner, name in (
            (sb3_distributions, "Normal"),
            (sb3_distributions, "Categorical"),
            (sb3_distributions.DiagGaussianDistribution, "proba_distribution"),
            (torch_priors, "Normal"),
        ):
            patch.setattr(owner, name, getattr(owner, name))
        namespace = {}
        torch.manual_seed(0)
        for block in blocks:
            exec(block, namespace)
        yield namespace
    for each, own in bases.items():
        each.__bases__ = own


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def test_trpo_keeps_its_true_kl_near_its_target():
    model = TRPO("MlpPolicy", "Pendulum-v1", n_steps=256, n_critic_updates=1, seed=0)
    for _ in range(4):
        before = copy.deepcopy(model.policy.state_dict())
        model.learn(256, reset_num_timesteps=False)
        assert "log_scale" in repr(model.policy.action_dist.distribution)
        seen = torch.as_tensor(model.rollout_buffer.observations).view(-1, 3)
        old = type(model.policy)(**model.policy._get_constructor_parameters())
        old.load_state_dict(before)
        with torch.no_grad():
            p, q = (
                td.Normal(each.get_distribution(seen).mode(), each.log_std.exp())
                for each in (model.policy, old)
            )
        true_kl = td.kl_divergence(p, q).mean().item()
        assert model.target_kl / 3 < true_kl <= model.target_kl
        logged = model.logger.name_to_value["train/kl_divergence_loss"]
        assert logged == pytest.approx(true_kl, rel=1e-3)


def test_maskable_ppo_learns_and_takes_no_masked_action():
    env = InvalidActionEnvDiscrete(dim=6, ep_length=16, n_invalid_actions=2)
    small = {"net_arch": [32]}
    model = MaskablePPO("MlpPolicy", env, 0.01, n_steps=128, policy_kwargs=small, seed=0)
    model.learn(1024)
    assert isinstance(model.policy.action_dist.distribution, tr.Categorical)
    buffer = model.rollout_buffer
    assert np.take_along_axis(buffer.action_masks, buffer.actions.astype(int), -1).all()
    assert model.predict(np.arange(6), deterministic=True)[0].tolist() == list(range(6))


def test_a_masked_distribution_has_the_gradient_of_torchs():
    logits, mask = torch.randn(5, 4, requires_grad=True), torch.tensor([[True, False] * 2] * 5)
    ours = MaskableCategorical(logits=logits, masks=mask)
    theirs = td.Categorical(logits=logits.where(mask, -1e8))
    losses = [(each.log_prob(torch.tensor(2)) + each.entropy()).sum() for each in (ours, theirs)]
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(each, logits) for each in losses))


def test_torchrl_acts_by_the_median_and_scores_its_saturated_draws(page):
    actor, network = page["actor"], page["network"]
    with torch.no_grad():
        network[0].weight.zero_()
        network[0].bias.copy_(torch.tensor([12.0, 0.5, 0.0, 0.0]))  # and so scales of 1
    seen = TensorDict(observation=torch.randn(20_000, 3), batch_size=[20_000])
    assert_close(actor(seen.clone())["action"][0], 2 * torch.tensor([12.0, 0.5]).tanh())
    with set_exploration_type(ExplorationType.RANDOM):
        found = actor(seen)[actor.log_prob_keys[0]].mean()
    u = torch.tensor([12.0, 0.5]) + torch.randn(200_000, 2)
    log_slope = td.TanhTransform().log_abs_det_jacobian(u, None) + np.log(2)
    right = (-td.Normal(0.0, 1.0).entropy() - log_slope).sum(-1).mean()
    assert found.item() == pytest.approx(right.item(), abs=0.08)
    assert torch.autograd.grad(found, network[0].bias)[0][0].item() == pytest.approx(2, abs=1e-3)


def test_a_gaussian_process_trains_under_our_prior():
    class Process(gpytorch.models.ExactGP):
        def __init__(self, x, y, prior):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.RBFKernel(lengthscale_prior=prior)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x[:, 0] * 0, self.kernel(x))

    x = torch.linspace(0, 6, 20, dtype=torch.float64)
    prior = torch_priors.NormalPrior(3.0, 0.5)
    assert isinstance(prior, tr.Normal)

    def objective(model):
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        return likelihood(model(x), x.sin()) * len(x)

    ours, bare = (Process(x, x.sin(), each).double() for each in (prior, None))
    right = objective(bare) + td.Normal(3.0, 0.5).log_prob(bare.kernel.lengthscale).sum()
    assert_close(objective(ours), right)
    assert_close(
        torch.autograd.grad(objective(ours), list(ours.parameters())),
        torch.autograd.grad(right, list(bare.parameters())),
    )
    prior.load_state_dict({"loc": torch.tensor(1.0), "scale": torch.tensor(2.0)})
    assert_close(copy.deepcopy(prior).log_prob(x), td.Normal(1.0, 2.0).log_prob(x))
