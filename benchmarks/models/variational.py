"""Variational inference: a Bayesian network, and a Gamma-Poisson factorisation."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise, starmap

import torch
from torch import Tensor
from torch import distributions as td
from torch.nn import functional

import torchreparam as tr
from benchmarks.models.model import Draws, Model, training
from benchmarks.workload import Step

WIDTHS, EXAMPLES = (784, 400, 400, 10), 60_000
SHAPE, RATE, LEAST = 0.3, 0.3, 0.1  # the Gamma prior, and the floor of a concentration


def bayesian_network(draws: Draws) -> Step:
    """784-400-400-10 on a batch of 128, with a Normal of softplus scale for every weight."""
    layers = [torch.nn.Linear(*pair) for pair in pairwise(WIDTHS)]
    locs = [each for layer in layers for each in layer.parameters()]
    rhos = [torch.full_like(each, -5, requires_grad=True) for each in locs]
    images, labels = torch.rand(128, WIDTHS[0]), torch.randint(WIDTHS[-1], (128,))

    def loss() -> Tensor:
        *weights, kl = draws(*locs, *rhos)
        hidden = functional.linear(images, *weights[:2])
        for weight, bias in zip(weights[2::2], weights[3::2], strict=True):
            hidden = functional.linear(hidden.relu(), weight, bias)
        return functional.cross_entropy(hidden, labels) + kl / EXAMPLES

    return training([*locs, *rhos], loss, 1e-3)


_OUR_NORMAL, _TORCH_NORMAL = tr.Normal(0.0, 1.0), td.Normal(0.0, 1.0)


def _pairs(raw: Sequence[Tensor]) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(raw[: len(raw) // 2], raw[len(raw) // 2 :], strict=True)


def _our_weights(*raw: Tensor) -> Sequence[Tensor]:
    q = tr.nn.Joint([tr.Normal(loc, tr.Softplus(rho), False) for loc, rho in _pairs(raw)])
    return *q.rsample(), tr.kl_divergence(q, _OUR_NORMAL)


def _one_by_one(draws: Draws, *raw: Tensor) -> Sequence[Tensor]:
    weights, kls = zip(*starmap(draws, _pairs(raw)), strict=True)
    return *weights, torch.stack(kls).sum()


def _written_weights(loc: Tensor, rho: Tensor) -> Sequence[Tensor]:
    q = td.Normal(loc, functional.softplus(rho))
    return q.rsample(), td.kl_divergence(q, _TORCH_NORMAL).sum()


def _careful_weights(loc: Tensor, rho: Tensor) -> Sequence[Tensor]:
    scale = functional.softplus(rho)
    kl = 0.5 * (scale.square().sum() + loc.square().sum() - loc.numel()) - scale.log().sum()
    return torch.addcmul(loc, scale, torch.randn_like(loc)), kl


def gamma_poisson(draws: Draws) -> Step:
    """1,000 × 1,000 counts from 50 factors. Every weight and every factor has a Gamma posterior."""
    counts = torch.poisson(torch.rand(1000, 50).pow(4) @ torch.rand(50, 1000).pow(4))
    sides = [
        [(torch.randn(shape) / 10 + start).requires_grad_() for start in (1, 2)]
        for shape in ((1000, 50), (50, 1000))
    ]

    def loss() -> Tensor:
        (weights, of_weights), (factors, of_factors) = (draws(*side) for side in sides)
        fit = (weights @ factors).log().flatten() @ counts.flatten()
        expected = weights.sum(0) @ factors.sum(1)  # the sum of all the rates
        return (expected - fit + of_weights + of_factors) / counts.numel()

    return training([each for side in sides for each in side], loss, 1e-2)


_OUR_GAMMA, _TORCH_GAMMA = tr.Gamma(SHAPE, RATE), td.Gamma(SHAPE, RATE)


def _our_factors(raw: Tensor, log_rate: Tensor) -> Sequence[Tensor]:
    q = tr.Gamma(tr.Softplus(raw, floor=LEAST), tr.Exp(log_rate), False)
    return q.rsample(), tr.kl_divergence(q, _OUR_GAMMA).sum()


def _written_factors(raw: Tensor, log_rate: Tensor) -> Sequence[Tensor]:
    q = td.Gamma(functional.softplus(raw) + LEAST, log_rate.exp())
    return q.rsample(), td.kl_divergence(q, _TORCH_GAMMA).sum()


def _careful_factors(raw: Tensor, log_rate: Tensor) -> Sequence[Tensor]:
    shape, rate = functional.softplus(raw) + LEAST, log_rate.exp()
    terms = (shape - SHAPE) * shape.digamma() - shape.lgamma() + shape * (RATE / rate - 1)
    constant = _TORCH_GAMMA.concentration.lgamma() - SHAPE * _TORCH_GAMMA.rate.log()
    kl = terms.sum() + SHAPE * log_rate.sum() + raw.numel() * constant
    return td.Gamma(shape, rate, False).rsample(), kl


MODELS = [
    Model(
        bayesian_network,
        _our_weights,
        partial(_one_by_one, _written_weights),
        partial(_one_by_one, _careful_weights),
        target=2.5,
    ),
    Model(gamma_poisson, _our_factors, _written_factors, _careful_factors, target=3),
]
