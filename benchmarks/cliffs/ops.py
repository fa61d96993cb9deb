"""The ops of the sweep: ours and torch's, over the same inputs."""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

import torchreparam as tr
from benchmarks import discrete, objectives, tokens
from benchmarks.cliffs import families
from benchmarks.cliffs.op import Op, of_both


def _rsample(library: Any, loc: Tensor, scale: Tensor) -> Tensor:
    return library.Normal(loc, scale, False).rsample()


def _log_prob(library: Any, value: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return library.Normal(loc, scale, False).log_prob(value)


def _event_log_prob(library: Any, value: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return library.Independent(library.Normal(loc, scale, False), 1, False).log_prob(value)


def _kl(library: Any, *held: Tensor) -> Tensor:
    return td.kl_divergence(library.Normal(*held[:2], False), library.Normal(*held[2:], False))


def _categorical_kl(library: Any, p: Tensor, q: Tensor) -> Tensor:
    family = library.Categorical
    return td.kl_divergence(family(None, p, False), family(None, q, False))


def _our_both(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return tr.Normal(loc, scale, False).rsample_and_log_prob()


def _torch_both(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normal = td.Normal(loc, scale, False)
    value = normal.rsample()
    return value, normal.log_prob(value)


def _our_permutation(logits: Tensor) -> tuple[Tensor]:
    return (tr.multinomial(logits=logits, num_samples=logits.shape[-1]).log_prob,)


def _torch_permutation(logits: Tensor) -> tuple[Tensor]:
    rows = logits.reshape(-1, logits.shape[-1])
    drawn = rows.gather(-1, torch.multinomial(rows.detach().float().softmax(-1), rows.shape[-1]))
    return ((drawn - drawn.flip(-1).logcumsumexp(-1).flip(-1)).view(logits.shape),)


def _counts(library: Any, logits: Tensor) -> Tensor:
    multinomial = library.Multinomial(20, logits=logits, validate_args=False)
    return multinomial.log_prob(multinomial.sample())


def _our_nucleus(logits: Tensor) -> tuple[Tensor]:
    policy = tr.Categorical(None, logits, False, temperature=0.8, top_p=0.9)
    return (policy.sample_and_log_prob()[1],)


def _torch_nucleus(logits: Tensor) -> tuple[Tensor]:
    ranked, order = logits.reshape(-1, logits.shape[-1]).sort(descending=True)
    _, log_prob = tokens.sorted_draw(ranked / 0.8, order, 0.9)
    return (log_prob.view(logits.shape[:-1]),)


OPS = {
    "rsample": of_both("fp", _rsample),
    "log_prob": of_both("ffp", _log_prob, draws=False),
    "event_log_prob": of_both("ffp", _event_log_prob, draws=False),
    "both": Op("fp", _our_both, _torch_both),
    "kl": of_both("fpfp", _kl, draws=False),
    "squashed": Op("fp", objectives.our_squashed, objectives.torch_squashed),
    "categorical": Op("f", discrete.our_step, discrete.torch_step),
    "categorical_kl": of_both("fs", _categorical_kl, draws=False),
    "permutation": Op("f", _our_permutation, _torch_permutation),
    "counts": of_both("f", _counts),
    "nucleus": Op("f", _our_nucleus, _torch_nucleus, largest=10**7),
    **families.OPS,
}
