"""What a module refuses, and what it advises."""

import copy
import itertools
import math

import pytest
import torch
from test_modules import MATRIX, STANDARD, WEIGHTS
from torch import distributions as td

import torchreparam as tr

T = torch.tensor
LEAF = T(1.0, requires_grad=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tr.nn.Normal(0.0, -1.0), ValueError, "scale must satisfy"),
        (lambda: tr.nn.Normal(math.nan, 1.0), ValueError, "loc must satisfy"),
        (lambda: tr.nn.Normal(0.0), ValueError, "log_scale"),
        (lambda: tr.nn.Normal("a", 1.0), TypeError, "loc must be"),
        (lambda: tr.nn.Normal(torch.ones(2), torch.ones(3)), ValueError, r"scale \(3,\)"),
        (lambda: tr.nn.Normal(LEAF.square(), 1.0), ValueError, r"loc=lambda: mu\.square\(\)"),
        (lambda: tr.nn.Normal(-LEAF, 1.0), ValueError, "to the optimizer.*pickled.*bound method"),
        (lambda: tr.nn.Normal(0.0, 1.0, fixed=["sigma"]), ValueError, "sigma"),
        (lambda: tr.nn.Normal(LEAF, 1.0, fixed=["loc"]), ValueError, "loc is in `fixed`"),
        (lambda: tr.nn.Categorical([1.0, -1.0]), ValueError, "probs must satisfy"),
        (lambda: tr.nn.Categorical(0.5), ValueError, "probs must have at least 1"),
        (lambda: tr.nn.Distribution(td.Gamma, shape=1, rate=1), TypeError, "shape"),
        (lambda: tr.nn.Distribution(td.Gamma, rate=1), TypeError, "concentration"),
        (
            lambda: tr.nn.Distribution(td.Bernoulli, probs=1.0),
            ValueError,
            "probs starts on the edge",
        ),
        (
            lambda: tr.nn.Distribution(
                td.MultivariateNormal, loc=[0, 0], covariance_matrix=-MATRIX
            ),
            ValueError,
            "covariance_matrix",
        ),
        (
            lambda: tr.nn.Distribution(
                td.Independent,
                base_distribution=td.Normal(0, LEAF.exp()),
                reinterpreted_batch_ndims=0,
            ),
            ValueError,
            "base_distribution was computed",
        ),
        (lambda: tr.nn.Distribution(STANDARD), TypeError, "family"),
        (lambda: copy.deepcopy(tr.nn.Normal(lambda: LEAF * 2, 1.0)), TypeError, "loc.*nn.Module"),
        (lambda: setattr(tr.nn.Normal(0.0, 1.0), "loc", 3.0), AttributeError, "loc"),
        (lambda: tr.nn.MovingAverage(1.0), ValueError, "decay"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


class Bare(td.Distribution):
    """It has none of the methods."""

    arg_constraints = {"rate": td.constraints.positive}

    def __init__(self, rate):
        self.rate = rate
        super().__init__()


class Unconstrained(td.Distribution):
    def __init__(self, rate):
        super().__init__(validate_args=False)


def bare():
    return tr.nn.Distribution(Bare, rate=1.0)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("rsample", (), "sample_and_log_prob"),
        ("rsample_and_log_prob", (), "reinforce"),
        ("sample", (), "subclass"),
        ("sample_and_log_prob", (), "subclass"),
        ("log_prob", (T(1.0),), "subclass"),
        ("entropy", (), "log_prob"),
        ("cdf", (T(1.0),), "sample"),
        ("icdf", (T(1.0),), "quantile"),
        ("enumerate_support", (), "draws"),
        *[(name, None, "sample") for name in ("mean", "variance", "stddev")],
        ("mode", None, "highest log_prob"),
        ("support", None, "subclass"),
    ],
)
def test_what_a_family_lacks_is_refused_with_advice(backend, name, arguments, words):
    words = f"Bare has no .*: .*{words}"
    with pytest.raises(NotImplementedError, match=words):
        getattr(bare(), name)(*arguments)
    if hasattr(tr.nn.Joint, name):
        with pytest.raises(NotImplementedError, match=f"member 0: .*{words}"):
            getattr(tr.nn.Joint([bare()]), name)(*([each] for each in arguments))


def transformed(transform):
    return tr.nn.Distribution(
        td.TransformedDistribution, base_distribution=STANDARD, transforms=transform
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: tr.nn.Categorical(WEIGHTS).rsample(), "sample_and_log_prob"),
        (lambda: tr.nn.Distribution(Unconstrained, rate=1.0), "has no arg_constraints"),
        (lambda: tr.kl_divergence(bare(), STANDARD), "Bare.*Estimate it"),
        (lambda: tr.kl_divergence(tr.nn.Joint([bare()]), bare()), "member 0.*Estimate it"),
        (
            lambda: tr.kl_divergence(*map(transformed, (td.ExpTransform(), td.TanhTransform()))),
            "no KL from this TransformedDistribution.*Estimate it",
        ),
    ],
)
def test_other_refusals_say_what_to_do(backend, call, words):
    with pytest.raises(NotImplementedError, match=words):
        call()


@pytest.mark.filterwarnings("error")
def test_torchs_kl_divergence_points_to_ours():
    modules = tr.nn.Normal(0.0, 1.0), bare(), tr.nn.Joint([bare()])
    for module, other in itertools.product(modules, (*modules, STANDARD, tr.Normal(0.0, 1.0))):
        for pair in ((module, other), (other, module)):
            with pytest.raises(NotImplementedError, match=r"use torchreparam\.kl_divergence"):
                td.kl_divergence(*pair)
