"""The workloads of densities that are made from Normals."""

import math
from typing import Any

import torch
from torch import Tensor

import torchreparam as tr
from benchmarks.least import moving
from benchmarks.steps import eager_step, standard_peers
from benchmarks.workload import Contest, Workload

LOG_ROOT_TWO_PI, ROOT_HALF = 0.5 * math.log(2 * math.pi), math.sqrt(0.5)


def full_covariance() -> Contest:
    """1024 draws and their log-probs, from a `scale_tril` of 64 × 64."""
    shape = draws, size = 1024, 64
    factor = torch.randn(size, size).tril(-1) / size**0.5 + (torch.rand(size) + 0.5).diag()
    inputs = [torch.randn(size, requires_grad=True), factor.requires_grad_()]
    upstream = [torch.randn(shape), torch.randn(draws)]

    def ours(loc: Tensor, scale_tril: Tensor) -> tuple[Tensor, Tensor]:
        q = tr.MultivariateNormal(loc, scale_tril=scale_tril, validate_args=False)
        return q.rsample_and_log_prob((draws,))

    def in_torch(loc: Tensor, scale_tril: Tensor) -> tuple[Tensor, Tensor]:
        """By hand: torch's class solves for the noise that it has just drawn."""
        noise = torch.randn(shape)
        normalizer = scale_tril.diagonal().log().sum() + size * LOG_ROOT_TWO_PI
        return torch.addmm(loc, noise, scale_tril.T), -0.5 * noise.square().sum(-1) - normalizer

    def in_jax(key: Any, loc: Any, scale_tril: Any) -> tuple[Any, Any]:
        from jax import numpy, random

        noise = random.normal(key, shape)
        normalizer = numpy.log(scale_tril.diagonal()).sum() + size * LOG_ROOT_TWO_PI
        return loc + noise @ scale_tril.T, -0.5 * (noise**2).sum(-1) - normalizer

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream, (2, 2))
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=True)


def torch_truncated(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Mirrored, so that the interval is in the lower tail, where the CDF has its digits."""
    side = loc.detach().sign()
    low, high = (((loc * side - end) / scale * ROOT_HALF).erfc() / 2 for end in (-1, 1))
    z = torch.special.ndtri(torch.lerp(high, low, torch.rand_like(low)).clamp(max=1 - 1e-7))
    log_prob = -0.5 * z.square() - ((high - low) * scale).log() - LOG_ROOT_TWO_PI
    return torch.addcmul(loc, scale * side, z), log_prob


def truncated() -> Contest:
    """A draw and its log-prob from each of 512 × 512 Normals, cut off at -1 and 1."""
    shape = 512, 512
    inputs = [torch.randn(shape).requires_grad_(), (torch.rand(shape) + 0.5).requires_grad_()]
    upstream = [torch.randn(shape), torch.randn(shape)]

    def ours(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return tr.TruncatedNormal(loc, scale, False, low=-1.0, high=1.0).rsample_and_log_prob()

    def in_jax(key: Any, loc: Any, scale: Any) -> tuple[Any, Any]:
        """As in torch. A step on `random.truncated_normal` was not finite for these inputs."""
        from jax import numpy, random
        from jax.scipy.special import erfc, ndtri

        side = numpy.sign(loc)
        low, high = (erfc((loc * side - end) / scale * ROOT_HALF) / 2 for end in (-1, 1))
        z = ndtri(numpy.minimum(high + (low - high) * random.uniform(key, shape), 1 - 1e-7))
        log_prob = -0.5 * z**2 - numpy.log((high - low) * scale) - LOG_ROOT_TWO_PI
        return loc + scale * side * z, log_prob

    peers = standard_peers(torch_truncated, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=True)


def mixture() -> Contest:
    """The log-prob of 16,384 values, each under its own 10 weights, means and scales."""
    shape = 16_384, 10
    inputs = [torch.randn(shape), torch.randn(shape), torch.rand(shape) + 0.5]
    inputs = [each.requires_grad_() for each in inputs]
    value, upstream = torch.randn(shape[0]), [torch.randn(shape[0])]

    def ours(logits: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor]:
        weights, components = tr.Categorical(None, logits, False), tr.Normal(loc, scale, False)
        return (tr.MixtureSameFamily(weights, components, False).log_prob(value),)

    def in_torch(logits: Tensor, loc: Tensor, scale: Tensor) -> tuple[Tensor]:
        """By hand: torch's classes normalise the logits twice."""
        z = (value[:, None] - loc) / scale
        joint = logits.log_softmax(-1) - 0.5 * z.square() - scale.log()
        return (joint.logsumexp(-1) - LOG_ROOT_TWO_PI,)

    def in_jax(logits: Any, loc: Any, scale: Any) -> tuple[Any]:
        from jax import nn, numpy

        z = (value.numpy()[:, None] - loc) / scale
        joint = nn.log_softmax(logits) - 0.5 * z**2 - numpy.log(scale)
        return (nn.logsumexp(joint, -1) - LOG_ROOT_TWO_PI,)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    limit = moving(inputs, upstream, constants=[value])
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


WORKLOADS = [
    Workload(full_covariance, floor=1, target=1.5),
    Workload(truncated, floor=2, target=4),
    Workload(mixture, floor=1.5, target=3),
]
