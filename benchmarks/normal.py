"""The Normal's workloads. JAX is optional, so only the functions that it runs import it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal as TorchNormal

import torchreparam as tr
from benchmarks.least import empty_nodes, moving
from benchmarks.steps import (
    compiled_step,
    eager_step,
    standard_peers,
)
from benchmarks.workload import Contest, Shape, Step, Workload

LARGE = (1024, 1024)


def rsample(shape: Shape = LARGE) -> Contest:
    """One draw from each of 1024 x 1024 Normals."""
    inputs, upstream = loc_and_scale(shape), [torch.randn(shape)]

    def ours(loc: Tensor, scale: Tensor) -> tuple[Tensor]:
        return (tr.Normal(loc, scale, validate_args=False).rsample(),)

    def in_torch(loc: Tensor, scale: Tensor) -> tuple[Tensor]:
        return (TorchNormal(loc, scale, validate_args=False).rsample(),)

    def in_jax(key: Any, loc: Any, scale: Any) -> tuple[Any]:
        from jax import random

        return (loc + scale * random.normal(key, loc.shape),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream, (1, 2))  # loc's gradient is the upstream one itself
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=True)


def log_prob(shape: Shape = LARGE) -> Contest:
    """The log-density of 1024 x 1024 Normals, at a value that needs a gradient too."""
    inputs = [*loc_and_scale(shape), torch.randn(shape, requires_grad=True)]
    upstream = [torch.randn(shape)]

    def ours(loc: Tensor, scale: Tensor, value: Tensor) -> tuple[Tensor]:
        return (tr.Normal(loc, scale, validate_args=False).log_prob(value),)

    def in_torch(loc: Tensor, scale: Tensor, value: Tensor) -> tuple[Tensor]:
        return (TorchNormal(loc, scale, validate_args=False).log_prob(value),)

    def in_jax(loc: Any, scale: Any, value: Any) -> tuple[Any]:
        from jax.scipy.stats import norm

        return (norm.logpdf(value, loc, scale),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    limit = moving(inputs, upstream)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


def both(shape: Shape = LARGE) -> Contest:
    """One draw and its log-density from each of 1024 x 1024 Normals."""
    return _rsample_and_log_prob((), shape)


def both_compiled() -> Contest:
    """`both`, with our step under `torch.compile` too."""
    return _rsample_and_log_prob((), LARGE, compiled_step)


def broadcast(shape: Shape = (16_384, 64)) -> Contest:
    """16,384 draws and their log-densities from each of 64 Normals."""
    return _rsample_and_log_prob(shape[:1], shape[1:])


def small_step() -> Contest:
    """The reverse KL to Normal(5, 5) on 1,000 draws, as people write it: with validation."""
    inputs = [torch.zeros((), requires_grad=True), torch.zeros((), requires_grad=True)]
    return reverse_kl_contest(tr.Normal(inputs[0], log_scale=inputs[1], validate_args=True), inputs)


def reverse_kl_contest(our_fit: Any, inputs: list[Tensor]) -> Contest:
    """`inputs` are the loc and the log_scale that `our_fit` holds."""
    draws = 1000
    upstream = [torch.randn(())]
    # Validation is torch's default, but the first torch.compile turns that default off.
    our_target = tr.Normal(5.0, 5.0, validate_args=True)
    torch_target = TorchNormal(5.0, 5.0, validate_args=True)

    def ours(*_held_by_our_fit: Tensor) -> tuple[Tensor]:
        value, log_prob = our_fit.rsample_and_log_prob((draws,))
        return ((log_prob - our_target.log_prob(value)).mean(),)

    def in_torch(loc: Tensor, log_scale: Tensor) -> tuple[Tensor]:
        fit = TorchNormal(loc, log_scale.exp(), validate_args=True)
        value = fit.rsample((draws,))
        return ((fit.log_prob(value) - torch_target.log_prob(value)).mean(),)

    peers = {"eager": lambda: eager_step(in_torch, inputs, upstream)}
    limit = empty_nodes(inputs)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=True)


def _rsample_and_log_prob(
    sample_shape: tuple[int, ...],
    batch_shape: tuple[int, ...],
    our_step: Callable[..., Step] = eager_step,
) -> Contest:
    shape = sample_shape + batch_shape
    inputs, upstream = loc_and_scale(batch_shape), [torch.randn(shape), torch.randn(shape)]

    def ours(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        return tr.Normal(loc, scale, validate_args=False).rsample_and_log_prob(sample_shape)

    def in_torch(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        normal = TorchNormal(loc, scale, validate_args=False)
        value = normal.rsample(sample_shape)
        return value, normal.log_prob(value)

    def in_jax(key: Any, loc: Any, scale: Any) -> tuple[Any, Any]:
        from jax import numpy, random
        from jax.scipy.stats import norm

        # From the noise, as JAX's distribution libraries do it.
        noise = random.normal(key, shape)
        return loc + scale * noise, norm.logpdf(noise) - numpy.log(scale)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream, (1, 3))
    return Contest(our_step(ours, inputs, upstream), peers, limit, draws_noise=True)


def loc_and_scale(shape: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, requires_grad=True), (torch.rand(shape) + 0.5).requires_grad_()]


WORKLOADS = [
    Workload(rsample, floor=3, target=7),
    Workload(log_prob, floor=1, target=1.3),
    Workload(both, floor=3.5, target=6),
    Workload(both_compiled, floor=2, target=3.5),
    Workload(broadcast, floor=3.5, target=5),
    Workload(small_step, floor=2.5, target=4.5),
]
