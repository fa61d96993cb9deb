"""A family needs no formulas but `rsample` and `log_prob`."""

import pytest
import torch
from test_namesakes import assert_same_with_gradients
from torch import distributions as td

import torchreparam as tr
from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.kl import FAMILY_OF, register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._ops.engine import elementwise
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.noise import SIGNED_UNIFORM
from torchreparam._ops.formulas.location_scale import PARAMETERS


class Formulas:
    def rsample(self, noise, loc, scale):
        return (loc + scale.value() * 2 * noise.atanh(),)

    def log_prob(self, value, loc, scale):
        return (-2 * (2 * (scale.standardize(value, loc) / 2).cosh()).log() - scale.log(),)


@pytest.fixture
def logistic(monkeypatch):
    """It has no kernels, and its ops stay out of the package's lists."""
    monkeypatch.setattr(elementwise, "OPS", [])
    monkeypatch.setattr(elementwise, "FORMULAS", {})
    ops = FamilyOps("logistic", Formulas(), PARAMETERS, SIGNED_UNIFORM)

    class Logistic(Elementwise, Lacking, ops=ops):
        arg_constraints, support, has_rsample = td.Normal.arg_constraints, td.Normal.support, True

        def __init__(self, loc, scale, validate_args=None):
            self._build((loc, scale), validate_args)

    register_family(Logistic)
    with tr.use_backend("torch"):
        yield Logistic
    del FAMILY_OF[Logistic]


def in_torch(loc, raw):
    uniform = td.Uniform(torch.zeros_like(loc), 1)
    transforms = [td.SigmoidTransform().inv, td.AffineTransform(loc, raw.exp())]
    return td.Independent(td.TransformedDistribution(uniform, transforms), 1)


CONTAINERS = {
    "alone": lambda family, **given: family(**given),
    "Independent": lambda family, **given: tr.Independent(family(**given), 1),
    "module": tr.nn.Distribution,
    "Joint": lambda family, **given: tr.nn.Joint([family(**given)]),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("how", ["pathwise", "score", "path_only"])
def test_it_draws_and_scores_by_two_calls(logistic, container, how):
    leaves = [torch.randn(3, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    q = CONTAINERS[container](logistic, loc=leaves[0], scale=tr.Exp(leaves[1]))
    if how == "score":
        value, log_prob = q.sample_and_log_prob((5,))
    else:
        value, log_prob = q.rsample_and_log_prob((5,), path_only=how == "path_only")
    value = value[0] if container == "Joint" else value
    assert value.requires_grad == (how != "score")
    theirs = in_torch(*(each.detach() if how == "path_only" else each for each in leaves))
    assert_same_with_gradients(log_prob.reshape(5, -1).sum(1), theirs.log_prob(value), leaves)


@pytest.mark.parametrize("container", CONTAINERS)
def test_it_says_what_it_lacks(logistic, container):
    q = CONTAINERS[container](logistic, loc=torch.zeros(3), scale=1.0)
    with pytest.raises(NotImplementedError, match="Logistic has no entropy: estimate it"):
        q.entropy()
    with pytest.raises(NotImplementedError, match=r"type Logistic\. Estimate it"):
        tr.kl_divergence(q, q)
    with pytest.raises(TypeError, match="takes no noise="):
        q.rsample((2,), noise="antithetic")


def test_a_joint_takes_its_kl_as_the_family_recasts_it(logistic):
    def as_normal(own, other, shape):
        return td.Normal(own.loc, own.scale).expand(shape)

    logistic._as_kind_of = staticmethod(as_normal)
    ours, normal = logistic(torch.ones(3), 1.0), tr.Normal(torch.zeros(3), 1.0)
    assert tr.kl_divergence(tr.nn.Joint([ours]), normal) == 1.5
    assert tr.kl_divergence(tr.nn.Joint([normal]), ours) == 1.5
