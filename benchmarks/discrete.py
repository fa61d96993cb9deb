"""The discrete workloads. JAX is optional, so only the functions that it runs import it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchreparam as tr
from benchmarks.least import moving, tiny_ops
from benchmarks.steps import eager_step, standard_peers
from benchmarks.workload import Contest, Shape, Step, Workload

VOCABULARY = (64, 128_256)


def categorical(shape: Shape = (4096, 18)) -> Contest:
    """A draw, then its log-prob and the entropy, from each of 4096 rows of 18 logits."""
    return _sample_then_score(shape)


def vocabulary(shape: Shape = VOCABULARY) -> Contest:
    """The same from 64 rows of 128,256 logits."""
    return _sample_then_score(shape)


def counts() -> Contest:
    """The counts of 100,000 trials over each of 64 rows of 100 float64 probabilities."""
    total = 100_000
    probs = torch.randn(64, 100, dtype=torch.float64).softmax(-1)

    def step_of(family: type[torch.distributions.Multinomial]) -> Step:
        return lambda: [family(total, probs, validate_args=False).sample()]

    def in_numpy() -> Step:
        generator, table = np.random.default_rng(0), probs.numpy()
        return lambda: [generator.multinomial(total, table).astype(np.float64)]

    peers = {"eager": lambda: step_of(torch.distributions.Multinomial), "numpy": in_numpy}
    limit = moving([probs], [], [2])  # the counts are of the same size
    return Contest(step_of(tr.Multinomial), peers, limit, draws_noise=True)


def word_counts() -> Contest:
    """The log-prob of 200 documents of 100 words, each under its own 2,000 logits."""
    inputs, upstream = [torch.randn(200, 2000, requires_grad=True)], [torch.randn(200)]
    words = torch.distributions.Multinomial(100, logits=inputs[0].detach()).sample()
    orderings = (words.sum(-1) + 1).lgamma() - (words + 1).lgamma().sum(-1)

    def ours(logits: Tensor) -> tuple[Tensor]:
        return (tr.Multinomial(100, None, logits, False).log_prob(words),)

    def in_torch(logits: Tensor) -> tuple[Tensor]:
        """By hand, with the factorials found in advance."""
        return ((words * logits.log_softmax(-1)).sum(-1) + orderings,)

    def in_jax(logits: Any) -> tuple[Any]:
        from jax import nn

        return ((words.numpy() * nn.log_softmax(logits)).sum(-1) + orderings.numpy(),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    limit = moving(inputs, upstream, constants=[words])
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


def act() -> Contest:
    """With no gradient: an action of 6 dimensions, then one of 18 classes, with their log-probs."""
    loc, log_std, logits = torch.randn(1, 6), torch.zeros(6), torch.randn(1, 18)
    normalizer = 3 * math.log(2 * math.pi)

    @torch.no_grad()
    def ours() -> Sequence[Tensor]:
        normal = tr.Independent(tr.Normal(loc, log_scale=log_std, validate_args=False), 1, False)
        categorical = tr.Categorical(None, logits, False)
        return *normal.sample_and_log_prob(), *categorical.sample_and_log_prob()

    @torch.no_grad()
    def by_hand() -> Sequence[Tensor]:
        noise = torch.randn_like(loc)
        log_prob = -(0.5 * noise.square() + log_std).sum(-1) - normalizer
        logs = logits.log_softmax(-1)
        choice = torch.multinomial(logs.exp(), 1)
        action = torch.addcmul(loc, log_std.exp(), noise)
        return action, log_prob, choice[:, 0], logs.gather(-1, choice)[:, 0]

    return Contest(ours, {"eager": lambda: by_hand}, tiny_ops(4), draws_noise=True)


def our_step(logits: Tensor) -> tuple[Tensor, Tensor]:
    policy = tr.Categorical(logits=logits, validate_args=False)
    return policy.log_prob_and_entropy(policy.sample())


def torch_step(logits: Tensor) -> tuple[Tensor, Tensor]:
    policy = torch.distributions.Categorical(logits=logits, validate_args=False)
    return policy.log_prob(policy.sample()), policy.entropy()


def _sample_then_score(shape: Shape) -> Contest:
    inputs = [torch.randn(shape, requires_grad=True)]
    upstream = [torch.randn(shape[0]), torch.randn(shape[0])]

    def in_jax(key: Any, logits: Any) -> tuple[Any, Any]:
        from jax import nn, numpy, random

        logs = nn.log_softmax(logits)
        action = random.categorical(key, logits)
        log_prob = numpy.take_along_axis(logs, action[:, None], -1)[:, 0]
        return log_prob, -(numpy.exp(logs) * logs).sum(-1)

    peers = standard_peers(torch_step, in_jax, inputs, upstream, draws_noise=True)
    limit = moving(inputs, upstream, [4])  # the draw reads the logits too
    return Contest(eager_step(our_step, inputs, upstream), peers, limit, draws_noise=True)


WORKLOADS = [
    Workload(categorical, floor=3, target=11),
    Workload(vocabulary, floor=15, target=40),
    Workload(counts, floor=1, target=3),
    Workload(word_counts, floor=1, target=1),
    Workload(act, floor=1.7, target=2.5),
]
