"""A language model's workloads. The peers are by hand, which is faster than torch's Categorical."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torchreparam as tr
from benchmarks.least import moving
from benchmarks.steps import compiled_step, eager_step, standard_peers
from benchmarks.workload import Contest, Step, Workload

CLASSES = 128_256
SCORING_TEMPERATURE, SAMPLING_TEMPERATURE, TOP_P, TOP_K = 0.7, 0.8, 0.9, 50


def cross_entropy() -> Contest:
    """The log-prob of one token in each of 64 rows."""
    inputs, upstream = [torch.randn(64, CLASSES, requires_grad=True)], [torch.randn(64)]
    tokens = torch.randint(CLASSES, (64,))

    def ours(logits: Tensor) -> tuple[Tensor]:
        return (tr.Categorical(logits=logits, validate_args=False).log_prob(tokens),)

    def in_torch(logits: Tensor) -> tuple[Tensor]:
        return (-functional.cross_entropy(logits, tokens, reduction="none"),)

    def in_jax(logits: Any) -> tuple[Any]:
        from jax import nn, numpy

        return (logits[numpy.arange(64), tokens.numpy()] - nn.logsumexp(logits, -1),)

    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    return Contest(eager_step(ours, inputs, upstream), peers, moving(inputs, upstream), False)


def token_scores() -> Contest:
    """Float32 log-probs and entropies at a temperature, from 256 rows of bfloat16 logits."""
    return _token_scores(eager_step)


def token_scores_compiled() -> Contest:
    """The same, with our step under torch.compile."""
    return _token_scores(compiled_step)


def our_scores(logits: Tensor, tokens: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    options |= {"temperature": SCORING_TEMPERATURE, "dtype": torch.float32}
    return tr.Categorical(None, logits, False, **options).log_prob_and_entropy(tokens)


def torch_scores(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    logs = (logits.float() / SCORING_TEMPERATURE).log_softmax(-1)
    return logs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), -(logs.exp() * logs).sum(-1)


def _token_scores(make_step: Callable[..., Step]) -> Contest:
    inputs = [torch.randn(256, CLASSES, dtype=torch.bfloat16, requires_grad=True)]
    upstream, tokens = [torch.randn(256), torch.randn(256)], torch.randint(CLASSES, (256,))

    def in_jax(logits: Any) -> tuple[Any, Any]:
        from jax import nn, numpy

        logs = nn.log_softmax(logits.astype("float32") / SCORING_TEMPERATURE)
        return logs[numpy.arange(256), tokens.numpy()], -(numpy.exp(logs) * logs).sum(-1)

    in_torch = partial(torch_scores, tokens=tokens)
    peers = standard_peers(in_torch, in_jax, inputs, upstream, draws_noise=False)
    ours = make_step(partial(our_scores, tokens=tokens), inputs, upstream)
    return Contest(ours, peers, moving(inputs, upstream), draws_noise=False)


def nucleus() -> Contest:
    """With no gradient, a token and its log-prob from each of 16 rows, under top-p."""
    return _filtered_draw(None)


def top_k() -> Contest:
    """The same under top-k too, so that the peers need not sort the vocabulary."""
    return _filtered_draw(TOP_K)


def sorted_draw(ranked: Tensor, order: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """A token and its log-prob. It inverts the filter's running sum, with one uniform a row."""
    probs = ranked.softmax(-1)
    sums = probs.cumsum(-1)
    total = sums.gather(-1, torch.searchsorted(sums, sums.new_full((len(sums), 1), top_p)))
    rank = torch.searchsorted(sums, torch.rand_like(total) * total)
    return order.gather(-1, rank)[:, 0], (probs.gather(-1, rank) / total).log()[:, 0]


def _filtered_draw(most: int | None) -> Contest:
    inputs = [torch.randn(16, CLASSES)]

    def ours(logits: Tensor) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"temperature": SAMPLING_TEMPERATURE, "top_p": TOP_P}
        policy = tr.Categorical(None, logits, False, top_k=most, **options)
        token, log_prob = policy.sample_and_log_prob()
        return token.int(), log_prob  # as JAX has no int64

    def in_torch(logits: Tensor) -> tuple[Tensor, Tensor]:
        ranked, order = logits.topk(most) if most else logits.sort(descending=True)
        token, log_prob = sorted_draw(ranked / SAMPLING_TEMPERATURE, order, TOP_P)
        return token.int(), log_prob

    def in_jax(key: Any, logits: Any) -> tuple[Any, Any]:
        from jax import lax, nn, numpy, random, vmap

        def of_row(row: Any, uniform: Any) -> tuple[Any, Any]:
            ranked, order = lax.top_k(row, most or CLASSES)
            probs = nn.softmax(ranked / SAMPLING_TEMPERATURE)
            sums = probs.cumsum()
            total = sums[numpy.searchsorted(sums, TOP_P)]
            rank = numpy.searchsorted(sums, uniform * total)
            return order[rank], numpy.log(probs[rank] / total)

        return vmap(of_row)(logits, random.uniform(key, (16,)))

    peers = standard_peers(in_torch, in_jax, inputs, [], draws_noise=True)
    return Contest(eager_step(ours, inputs, []), peers, moving(inputs, [], [1]), draws_noise=True)


WORKLOADS = [
    Workload(cross_entropy, floor=1.9, target=2.5),
    Workload(token_scores, floor=2.5, target=4),
    Workload(token_scores_compiled, floor=2.3, target=3.7),
    Workload(nucleus, floor=30, target=70),
    Workload(top_k, floor=2.5, target=6),
]
