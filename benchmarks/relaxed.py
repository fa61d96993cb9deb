"""The workloads of discrete autoencoders and world models."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torchreparam as tr
from benchmarks.least import moving
from benchmarks.steps import eager_step, standard_peers
from benchmarks.workload import Contest, Workload

TAU, UNIMIX = 0.5, 0.01


def gumbel() -> Contest:
    """A soft Gumbel-softmax draw from each of 2048 rows of 512 logits."""
    inputs, upstream = [torch.randn(2048, 512, requires_grad=True)], [torch.randn(2048, 512)]

    def in_torch(logits: Tensor) -> tuple[Tensor]:
        """By hand: `F.gumbel_softmax` takes its noise from `exponential_`, which is slower."""
        uniform = torch.rand_like(logits).clamp_(min=torch.finfo(logits.dtype).tiny)
        return (((logits - uniform.log_().neg_().log_()) / TAU).softmax(-1),)

    def in_jax(key: Any, logits: Any) -> tuple[Any]:
        from jax import nn, random

        return (nn.softmax((logits + random.gumbel(key, logits.shape)) / TAU),)

    ours = eager_step(lambda logits: (tr.gumbel_softmax(logits, TAU),), inputs, upstream)
    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    return Contest(ours, peers, moving(inputs, upstream), draws_noise=True)


def straight_through() -> Contest:
    """A one-hot draw with the probabilities' gradient, from 1024 × 32 rows of 32 mixed classes."""
    shape = 1024, 32, 32
    inputs, upstream = [torch.randn(shape, requires_grad=True)], [torch.randn(shape)]

    def ours(logits: Tensor) -> tuple[Tensor]:
        q = tr.OneHotCategoricalStraightThrough(None, logits, False, unimix=UNIMIX)
        return (q.rsample(),)

    def in_torch(logits: Tensor) -> tuple[Tensor]:
        probs = logits.softmax(-1) * (1 - UNIMIX) + UNIMIX / shape[-1]
        q = torch.distributions.OneHotCategoricalStraightThrough(probs, validate_args=False)
        return (q.rsample(),)

    def in_jax(key: Any, logits: Any) -> tuple[Any]:
        from jax import lax, nn, numpy, random

        probs = nn.softmax(logits) * (1 - UNIMIX) + UNIMIX / shape[-1]
        drawn = nn.one_hot(random.categorical(key, numpy.log(probs)), shape[-1])
        return (drawn + (probs - lax.stop_gradient(probs)),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=True)
    return Contest(eager_step(ours, inputs, upstream), peers, moving(inputs, upstream), True)


def bernoulli() -> Contest:
    """The log-prob of 1024 images of 784 binary pixels, from logits, summed over each image."""
    inputs, upstream = [torch.randn(1024, 784, requires_grad=True)], [torch.randn(1024)]
    images = torch.rand(1024, 784).round()

    def ours(logits: Tensor) -> tuple[Tensor]:
        return (tr.Independent(tr.Bernoulli(None, logits, False), 1, False).log_prob(images),)

    def in_torch(logits: Tensor) -> tuple[Tensor]:
        misfit = functional.binary_cross_entropy_with_logits(logits, images, reduction="none")
        return (-misfit.sum(-1),)

    def in_jax(logits: Any) -> tuple[Any]:
        from jax import nn

        return ((images.numpy() * logits - nn.softplus(logits)).sum(-1),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    limit = moving(inputs, upstream, constants=[images])
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


WORKLOADS = [
    Workload(gumbel, floor=2.5, target=4),
    Workload(straight_through, floor=6, target=12),
    Workload(bernoulli, floor=1.5, target=2.5),
]
