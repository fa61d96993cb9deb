"""`torchreparam.pyro` in Pyro's plates, objectives and guides."""

import pickle
import warnings

import pyro
import pyro.distributions as theirs
import pytest
import torch
from family_table import every_family
from pyro import infer, poutine
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.infer.reparam import LocScaleReparam
from torch.distributions import kl_divergence
from torch.testing import assert_close

import torchreparam.pyro as ours

DATA = torch.randn(20, 3, generator=torch.Generator().manual_seed(0)) + torch.tensor([1.0, -2, 0])
# A prior of precision 1/4, and 20 observations of precision 1.
EXACT_LOC, EXACT_SCALE = DATA.sum(0) / 20.25, torch.full((3,), 20.25**-0.5)


@pytest.fixture(autouse=True)
def fresh_store(native):
    pyro.clear_param_store()


def model(dist=ours):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0).expand([3]).to_event(1))
    with pyro.plate("rows", len(DATA)):
        pyro.sample("data", dist.Normal(mean, 1.0).to_event(1), obs=DATA)


def guide():
    loc, log_scale = pyro.param("loc", torch.zeros(3)), pyro.param("log_scale", torch.zeros(3))
    pyro.sample("mean", ours.Normal(loc, log_scale=log_scale).to_event(1))


def fit(model, guide, objective, steps=400):
    elbo = objective(num_particles=64, vectorize_particles=True, max_plate_nesting=1)
    svi = infer.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}), elbo)
    for _ in range(steps):
        svi.step()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "objective", [infer.Trace_ELBO, infer.TraceMeanField_ELBO, infer.JitTrace_ELBO]
)
def test_svi_recovers_a_conjugate_posterior(objective):
    fit(model, guide, objective)
    assert_close(pyro.param("loc"), EXACT_LOC, atol=0.02, rtol=0)
    assert_close(pyro.param("log_scale").exp(), EXACT_SCALE, atol=0.02, rtol=0)


@pytest.mark.parametrize("automatic", [AutoNormal, AutoDelta])
def test_an_automatic_guide_finds_the_posterior_mean(automatic):
    found = automatic(model)
    fit(model, found, infer.TraceMeanField_ELBO)
    assert_close(found.median()["mean"], EXACT_LOC, atol=0.02, rtol=0)


FAMILIES = {
    "Normal": lambda dist: dist.Normal(torch.tensor([0.5, 1.0]), 2.0),
    "Independent": lambda dist: dist.Normal(torch.zeros(2, 3), 2.0).to_event(1),
    "Categorical": lambda dist: dist.Categorical(logits=DATA[:2]),
    "Bernoulli": lambda dist: dist.Bernoulli(logits=DATA[0, :2] / 4),
    "OneHotCategorical": lambda dist: dist.OneHotCategorical(logits=DATA[:2]),
    "OneHotCategoricalStraightThrough": lambda dist: dist.OneHotCategoricalStraightThrough(
        logits=DATA[:2]
    ),
    "RelaxedOneHotCategorical": lambda dist: dist.RelaxedOneHotCategorical(
        torch.tensor(2.0), logits=DATA[:2]
    ),
    "Dirichlet": lambda dist: dist.Dirichlet(DATA[:2].sigmoid() + 1),
    "Multinomial": lambda dist: dist.Multinomial(50, logits=DATA[:2]),
    "TanhNormal": lambda dist: (
        ours.TanhNormal(DATA[0, :2] / 4, 0.3)
        if dist is ours
        else dist.TransformedDistribution(
            dist.Normal(DATA[0, :2] / 4, 0.3), [torch.distributions.TanhTransform()]
        )
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_plate_widens_a_site_which_scores_as_pyros_does(name):
    def plated():
        with pyro.plate("outer", 40, dim=-2), pyro.plate("inner", 2, dim=-1):
            pyro.sample("site", FAMILIES[name](ours))

    site, reference = poutine.trace(plated).get_trace().nodes["site"], FAMILIES[name](theirs)
    assert type(site["fn"]) is getattr(ours, name)
    assert site["value"].shape == (40, 2, *reference.event_shape)
    assert (site["value"] != site["value"][0]).any()
    for each in site["fn"], pickle.loads(pickle.dumps(site["fn"])).mask(True):
        assert_close(
            each.log_prob(site["value"]), reference.log_prob(site["value"]), atol=1e-4, rtol=1e-5
        )


@every_family
@pytest.mark.parametrize("objective", [infer.Trace_ELBO, infer.TraceMeanField_ELBO])
def test_an_svi_step_in_a_plate_has_the_elbo_and_its_gradient(family, objective):
    cls, form, draws = getattr(ours, family.ours.__name__), "softplus", []
    raws, of_prior = family.raws(form, (3,)), family.raws(form, (3,))
    data = DATA.double()

    def site(given):
        return pyro.sample("z", cls(**family.keywords(form, given)).to_event(1))

    def model():
        with pyro.plate("rows", len(data)):
            pyro.sample("x", ours.Normal(site(of_prior), 1.0).to_event(1), obs=data)

    def guide():
        learned = [pyro.param(f"raw{at}", raw) for at, raw in enumerate(raws)]
        with pyro.plate("rows", len(data)):
            draws.append(site(learned))

    torch.manual_seed(1)
    guide()
    (draw,), q, prior = draws, family.pair(form, raws)[1], family.pair(form, of_prior)[1]
    assert draw.shape == data.shape and (draw[0] != draw[1]).all()
    kl = q.log_prob(draw) - prior.log_prob(draw)
    if objective is infer.TraceMeanField_ELBO and family.has_kl:
        kl = kl_divergence(q, prior)
    loss = (kl - torch.distributions.Normal(draw, 1.0).log_prob(data)).sum()
    slopes = torch.autograd.grad(loss, raws)
    stepped = [raw.detach() - 0.01 * slope for raw, slope in zip(raws, slopes, strict=True)]

    torch.manual_seed(1)
    svi = infer.SVI(model, guide, pyro.optim.SGD({"lr": 0.01}), objective())
    assert svi.step() == pytest.approx(loss.item(), rel=1e-10)
    assert_close([pyro.param(f"raw{at}") for at in range(len(raws))], stepped)


def test_enumeration_gives_pyros_loss_and_gradient():
    def mixture(dist, logits):
        with pyro.plate("rows", len(DATA)):
            picked = pyro.sample(
                "k", dist.Categorical(logits=logits), infer={"enumerate": "parallel"}
            )
            pyro.sample("x", dist.Normal(torch.arange(3.0)[picked], 1.0), obs=DATA[:, 0])

    logits, found = torch.randn(3, requires_grad=True), []
    for dist in ours, theirs:
        elbo = infer.TraceEnum_ELBO(max_plate_nesting=1)
        loss = elbo.differentiable_loss(mixture, lambda *_: None, dist, logits)
        found.append((loss, torch.autograd.grad(loss, logits)))
    assert_close(*found)


def test_a_reparameterizer_takes_our_normal():
    moved = poutine.reparam(model, {"mean": LocScaleReparam(centered=0.0)})
    sites = poutine.trace(moved).get_trace().nodes
    assert_close(sites["mean"]["value"], 2 * sites["mean_decentered"]["value"])


@pytest.mark.parametrize(("p_of", "q_of"), [(ours, ours), (ours, theirs), (theirs, ours)])
def test_kl_is_pyros_with_no_ambiguous_rule(p_of, q_of):
    def divergences(p_of, q_of):
        p, q = p_of.Normal(DATA, 0.5), q_of.Normal(DATA.flip(0), 2.0)
        full = theirs.MultivariateNormal(DATA.flip(0), torch.eye(3) + 0.5)
        return [
            kl_divergence(p, q),
            kl_divergence(p.to_event(2), q.to_event(2)),
            kl_divergence(p.to_event(2), q_of.Independent(full, 1)),
            kl_divergence(p_of.Categorical(logits=DATA), q_of.Categorical(logits=-DATA)),
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_close(divergences(p_of, q_of), divergences(theirs, theirs))


def test_to_event_can_be_undone():
    assert type(ours.Normal(DATA, 1.0).to_event().to_event(-2)) is ours.Normal


def test_a_guide_scores_its_saturated_draws():
    loc = torch.tensor([12.0], requires_grad=True)

    def guide():
        with pyro.plate("draws", 100_000):
            pyro.sample("action", ours.TanhNormal(loc, 0.3).to_event(1))

    mean = poutine.trace(guide).get_trace().log_prob_sum() / 100_000
    assert mean.item() == pytest.approx(22.399, abs=0.01)
    assert torch.autograd.grad(mean, loc)[0].item() == pytest.approx(2, abs=1e-4)


def test_a_log_normal_is_reparameterized_as_pyros_is():
    def trace_of(module):
        def model():
            pyro.sample("size", module.LogNormal(DATA, 0.5).to_event(1))

        config = {"size": pyro.infer.reparam.TransformReparam()}
        return poutine.trace(poutine.reparam(model, config)).get_trace().nodes

    found = trace_of(ours)
    assert found.keys() == trace_of(theirs).keys()
    assert_close(found["size"]["value"], found["size_base"]["value"].exp())
