"""The workloads of whole objectives. Only the functions that JAX runs import it."""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

import torchreparam as tr
from benchmarks.least import moving
from benchmarks.normal import LARGE, loc_and_scale
from benchmarks.steps import eager_step, standard_peers
from benchmarks.workload import Contest, Shape, Workload


def kl(shape: Shape = LARGE) -> Contest:
    """The KL of 1024 x 1024 pairs of Normals."""
    inputs, upstream = [*loc_and_scale(shape), *loc_and_scale(shape)], [torch.randn(shape)]

    def ours(*held: Tensor) -> tuple[Tensor]:
        p, q = tr.Normal(held[0], held[1], False), tr.Normal(held[2], held[3], False)
        return (tr.kl_divergence(p, q),)

    def in_torch(*held: Tensor) -> tuple[Tensor]:
        p, q = td.Normal(held[0], held[1], False), td.Normal(held[2], held[3], False)
        return (td.kl_divergence(p, q),)

    def in_jax(p_loc: Any, p_scale: Any, q_loc: Any, q_scale: Any) -> tuple[Any]:
        from jax import numpy

        ratio, z = p_scale / q_scale, (p_loc - q_loc) / q_scale
        return (0.5 * (ratio * ratio + z * z - 1) - numpy.log(ratio),)

    in_torch(*inputs)  # torch finds its rule by a search that Dynamo can't trace, then keeps it
    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    limit = moving(inputs, upstream)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


def categorical_kl() -> Contest:
    """The KL of 4096 pairs of Categoricals of 18 logits."""
    inputs = [torch.randn(4096, 18, requires_grad=True) for _ in range(2)]
    upstream = [torch.randn(4096)]

    def ours(p: Tensor, q: Tensor) -> tuple[Tensor]:
        return (tr.kl_divergence(tr.Categorical(None, p, False), tr.Categorical(None, q, False)),)

    def in_torch(p: Tensor, q: Tensor) -> tuple[Tensor]:
        # By hand, as people write it when nothing is masked.
        log_p, log_q = p.log_softmax(-1), q.log_softmax(-1)
        return ((log_p.exp() * (log_p - log_q)).sum(-1),)

    def in_jax(p: Any, q: Any) -> tuple[Any]:
        from jax import nn, numpy

        log_p, log_q = nn.log_softmax(p), nn.log_softmax(q)
        return ((numpy.exp(log_p) * (log_p - log_q)).sum(-1),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    limit = moving(inputs, upstream)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


def squashed(shape: Shape = (4096, 17)) -> Contest:
    """4096 actions of 17 dimensions from a SAC policy, with their summed log-probs."""
    inputs, upstream = loc_and_scale(shape), [torch.randn(shape), torch.randn(shape[:1])]

    def in_jax(key: Any, loc: Any, scale: Any) -> tuple[Any, Any]:
        from jax import nn, numpy, random
        from jax.scipy.stats import norm

        noise = random.normal(key, shape)
        u = loc + scale * noise
        log_slope = 2 * (math.log(2) - u - nn.softplus(-2 * u))
        return numpy.tanh(u), (norm.logpdf(noise) - numpy.log(scale) - log_slope).sum(-1)

    peers = standard_peers(torch_squashed, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream)
    return Contest(eager_step(our_squashed, inputs, upstream), peers, limit, draws_noise=True)


def our_squashed(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return tr.Independent(tr.TanhNormal(loc, scale, False), 1, False).rsample_and_log_prob()


# The peers take the log-prob from the value before the tanh, as SAC implementations do.
def torch_squashed(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normal = td.Normal(loc, scale, validate_args=False)
    u = normal.rsample()
    log_slope = 2 * (math.log(2) - u - torch.nn.functional.softplus(-2 * u))
    return u.tanh(), (normal.log_prob(u) - log_slope).sum(-1)


def bayes_layer(shape: Shape = LARGE) -> Contest:
    """A draw of 1024 x 1024 weights with a softplus scale, and their summed KL to N(0, 1)."""
    inputs = [torch.randn(shape, requires_grad=True), (torch.randn(shape) - 3).requires_grad_()]
    upstream = [torch.randn(shape), torch.randn(())]

    prior = tr.Independent(tr.Normal(0.0, 1.0, False).expand(shape), len(shape), False)

    def ours(loc: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        q = tr.Independent(tr.Normal(loc, tr.Softplus(rho), False), len(shape), False)
        return q.rsample(), tr.kl_divergence(q, prior)

    def in_torch(loc: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
        # By hand, which is faster than torch.distributions with a standard prior.
        scale = torch.nn.functional.softplus(rho)
        terms = 0.5 * (scale.square() + loc.square() - 1) - scale.log()
        return torch.addcmul(loc, scale, torch.randn_like(loc)), terms.sum()

    def in_jax(key: Any, loc: Any, rho: Any) -> tuple[Any, Any]:
        from jax import nn, numpy, random

        scale = nn.softplus(rho)
        terms = 0.5 * (scale * scale + loc * loc - 1) - numpy.log(scale)
        return loc + scale * random.normal(key, shape), terms.sum()

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=True)


WORKLOADS = [
    Workload(kl, floor=1, target=1.3),
    Workload(categorical_kl, floor=1.5, target=2.5),
    Workload(squashed, floor=2.5, target=5),
    Workload(bayes_layer, floor=3, target=5),
]
