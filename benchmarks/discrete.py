"""The discrete workloads. JAX is optional, so only the functions that it runs import it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import torchreparam as tr
from benchmarks.steps import eager_step, philox_bits, plain_add, standard_peers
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
    limit = philox_bits(4 * probs.numel())  # a binomial takes one counter at the least
    return Contest(step_of(tr.Multinomial), peers, limit, draws_noise=True)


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
    # One uniform serves a whole row, so the bytes bound this step, and not the generator.
    limit = plain_add(inputs, upstream)
    return Contest(eager_step(our_step, inputs, upstream), peers, limit, draws_noise=True)


WORKLOADS = [
    Workload(categorical, floor=3, target=11),
    Workload(vocabulary, floor=15, target=40),
    Workload(counts, floor=1, target=3),
]
