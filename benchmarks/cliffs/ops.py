"""The ops of the sweep: ours and torch's, over the same inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

import torchreparam as tr
from benchmarks import discrete, objectives
from benchmarks.cliffs.layouts import LAYOUTS, SCALE_LAYOUTS
from benchmarks.steps import Forward, eager_step
from benchmarks.workload import Step


class Op(NamedTuple):
    """`inputs` has a letter for each: the layout's `f`irst or `s`econd, or a `p`ositive second."""

    inputs: str
    ours: Forward
    torch: Forward

    def layouts(self) -> list[str]:
        if "p" in self.inputs:
            return [*LAYOUTS, *SCALE_LAYOUTS]
        paired = "s" in self.inputs
        return [name for name, layout in LAYOUTS.items() if paired or layout.first is layout.second]


def _of_both(inputs: str, forward: Callable[..., Any]) -> Op:
    """An op that is written the same with our classes and with torch's."""
    return Op(inputs, lambda *held: (forward(tr, *held),), lambda *held: (forward(td, *held),))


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


OPS = {
    "rsample": _of_both("fp", _rsample),
    "log_prob": _of_both("ffp", _log_prob),
    "event_log_prob": _of_both("ffp", _event_log_prob),
    "both": Op("fp", _our_both, _torch_both),
    "kl": _of_both("fpfp", _kl),
    "squashed": Op("fp", objectives.our_squashed, objectives.torch_squashed),
    "categorical": Op("f", discrete.our_step, discrete.torch_step),
    "categorical_kl": _of_both("fs", _categorical_kl),
    "permutation": Op("f", _our_permutation, _torch_permutation),
    "counts": _of_both("f", _counts),
}


def make_inputs(op: Op, size: int, dtype: torch.dtype, layout: str) -> list[Tensor]:
    first, second = (LAYOUTS | SCALE_LAYOUTS)[layout]

    def real(*extents: Any) -> Tensor:
        return torch.randn(*extents).to(dtype)

    def positive(*extents: Any) -> Tensor:
        return torch.rand(*extents).add_(0.5).to(dtype)

    kinds = {"f": (first, real), "s": (second, real), "p": (second, positive)}
    return [make(fill, size).requires_grad_() for make, fill in map(kinds.__getitem__, op.inputs)]


def make_steps(op: Op, inputs: list[Tensor]) -> dict[str, Step]:
    """Ours and torch's, forward and backward."""
    with torch.no_grad():
        upstream = [torch.rand(output.shape).to(output.dtype) for output in op.ours(*inputs)]
    return {
        "ours": eager_step(op.ours, inputs, upstream),
        "torch": eager_step(op.torch, inputs, upstream),
    }
