"""MultivariateNormal and MixtureSameFamily of `torchreparam.pyro`, beside Pyro's own."""

import pickle

import pyro
import pyro.distributions as theirs
import pytest
import torch
from pyro import infer, poutine
from torch.testing import assert_close

import torchreparam as tr
import torchreparam.pyro as ours

DATA = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "MultivariateNormal": lambda dist: dist.MultivariateNormal(DATA[:2], torch.eye(2) + 0.5),
    "MixtureSameFamily": lambda dist: dist.MixtureSameFamily(
        dist.Categorical(logits=DATA[0]), dist.Normal(DATA[:2], 0.5).to_event(1)
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_plate_widens_a_site_which_scores_as_pyros_does(native, name):
    def plated():
        with pyro.plate("outer", 40, dim=-2), pyro.plate("inner", 2, dim=-1):
            pyro.sample("site", FAMILIES[name](ours))

    site = poutine.trace(plated).get_trace().nodes["site"]
    fn, value = site["fn"], site["value"]
    assert type(fn) is getattr(ours, name) and value.unique().numel() == value.numel() == 160
    right = FAMILIES[name](theirs).log_prob(value)
    assert_close(pickle.loads(pickle.dumps(fn)).mask(True).log_prob(value), right)
    assert_close(fn.to_event(1).log_prob(value), right.sum(-1))


@pytest.mark.filterwarnings("error::RuntimeWarning")  # torch's word for an ambiguous KL rule
@pytest.mark.parametrize("objective", [infer.Trace_ELBO, infer.TraceMeanField_ELBO])
def test_a_full_covariance_guide_has_pyros_loss_and_gradient(objective):
    def model(dist):
        mean = pyro.sample("mean", dist.MultivariateNormal(torch.zeros(2), torch.eye(2) + 0.5))
        components = dist.Normal(mean.unsqueeze(-2) * torch.tensor([[1.0], [-1.0]]), 1.0)
        mixture = dist.MixtureSameFamily(dist.Categorical(DATA[0].exp()), components.to_event(1))
        with pyro.plate("rows", len(DATA)):
            pyro.sample("data", mixture, obs=DATA)

    def guide(dist):
        pyro.sample("mean", dist.MultivariateNormal(loc, scale_tril=raw.exp().tril()))

    loc, raw, found = DATA[0].clone().requires_grad_(), DATA[:2].clone().requires_grad_(), []
    elbo = objective(num_particles=4, vectorize_particles=True, max_plate_nesting=1)
    for dist in ours, theirs:
        torch.manual_seed(0)
        with tr.use_backend("torch"):  # which draws what Pyro's class does
            loss = elbo.differentiable_loss(model, guide, dist)
        found.append((loss, torch.autograd.grad(loss, [loc, raw])))
    assert_close(*found)
