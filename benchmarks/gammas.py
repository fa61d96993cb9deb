"""The workloads of the families that draw by way of Gammas."""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.nn.functional import softplus

import torchreparam as tr
from benchmarks.least import moving
from benchmarks.steps import eager_step, standard_peers
from benchmarks.workload import Contest, Workload


def log_uniform(*shape: int) -> Tensor:
    """From 0.1 to 10."""
    return (10 ** (2 * torch.rand(shape) - 1)).requires_grad_()


def gamma() -> Contest:
    """A draw from each of 512 × 512 Gammas."""
    inputs, upstream = [log_uniform(512, 512) for _ in range(2)], [torch.randn(512, 512)]

    def in_torch(concentration: Tensor, rate: Tensor) -> tuple[Tensor]:
        return (td.Gamma(concentration, rate, False).rsample(),)

    def in_jax(key: Any, concentration: Any, rate: Any) -> tuple[Any]:
        from jax import random

        return (random.gamma(key, concentration) / rate,)

    ours = eager_step(lambda a, rate: (tr.Gamma(a, rate, False).rsample(),), inputs, upstream)
    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    return Contest(ours, peers, moving(inputs, upstream), draws_noise=True)


def beta() -> Contest:
    """A bounded policy: 4096 actions of 17 dimensions, with their summed log-probs."""
    inputs = [torch.randn(4096, 17, requires_grad=True) for _ in range(2)]
    upstream = [torch.randn(4096, 17), torch.randn(4096)]

    def ours(*heads: Tensor) -> tuple[Tensor, Tensor]:
        a, b = (tr.Softplus(each, floor=1) for each in heads)
        return tr.Independent(tr.Beta(a, b, False), 1, False).rsample_and_log_prob()

    def in_torch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        policy = td.Beta(softplus(a) + 1, softplus(b) + 1, False)
        action = policy.rsample()
        return action, policy.log_prob(action).sum(-1)

    def in_jax(key: Any, a: Any, b: Any) -> tuple[Any, Any]:
        from jax import nn, random
        from jax.scipy import stats

        a, b = nn.softplus(a) + 1, nn.softplus(b) + 1
        action = random.beta(key, a, b).clip(1e-7, 1 - 1e-7)
        return action, stats.beta.logpdf(action, a, b).sum(-1)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=True)


def dirichlet() -> Contest:
    """A topic model's encoder: a draw from each of 1024 rows of 100, and the KL to a flat prior."""
    inputs, upstream = [log_uniform(1024, 100)], [torch.randn(1024, 100), torch.randn(1024)]
    flat = torch.ones(100)

    def step_on(library: Any) -> Any:
        prior = library.Dirichlet(flat, False)

        def step(concentration: Tensor) -> tuple[Tensor, Tensor]:
            q = library.Dirichlet(concentration, False)
            return q.rsample(), library.kl_divergence(q, prior)

        return step

    def in_jax(key: Any, a: Any) -> tuple[Any, Any]:
        from jax import random
        from jax.scipy.special import digamma, gammaln

        total = a.sum(-1)
        terms = (a - 1) * (digamma(a) - digamma(total)[:, None]) - gammaln(a)
        return random.dirichlet(key, a), terms.sum(-1) + gammaln(total) - gammaln(100.0)

    peers = standard_peers(step_on(td), in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream)
    return Contest(eager_step(step_on(tr), inputs, upstream), peers, limit, draws_noise=True)


WORKLOADS = [
    Workload(gamma, floor=8, target=16),
    Workload(beta, floor=8, target=16),
    Workload(dirichlet, floor=7, target=14),
]
