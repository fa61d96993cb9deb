"""What an op of the sweep is, and its inputs and steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

import torchreparam as tr
from benchmarks.cliffs.layouts import LAYOUTS, SCALE_LAYOUTS
from benchmarks.steps import Forward, eager_step
from benchmarks.workload import Step


class Op(NamedTuple):
    """`inputs` has a letter for each: the layout's `f`irst or `s`econd, or a positive first (`q`)
    or second (`p`). Past its `largest` size, torch would take minutes."""

    inputs: str
    ours: Forward
    torch: Forward
    draws: bool = True
    largest: int = 10**8

    def layouts(self) -> list[str]:
        if "p" in self.inputs:
            return [*LAYOUTS, *SCALE_LAYOUTS]
        paired = "s" in self.inputs
        return [name for name, layout in LAYOUTS.items() if paired or layout.first is layout.second]


def of_both(inputs: str, forward: Callable[..., Any], draws: bool = True) -> Op:
    """An op that is written the same with our classes and with torch's."""

    def on(library: Any) -> Forward:
        def outputs(*held: Tensor) -> tuple[Tensor, ...]:
            found = forward(library, *held)
            return found if type(found) is tuple else (found,)

        return outputs

    return Op(inputs, on(tr), on(td), draws)


def make_inputs(op: Op, size: int, dtype: torch.dtype, layout: str) -> list[Tensor]:
    first, second = (LAYOUTS | SCALE_LAYOUTS)[layout]

    def real(*extents: Any) -> Tensor:
        return torch.randn(*extents).to(dtype)

    def positive(*extents: Any) -> Tensor:
        return torch.rand(*extents).add_(0.5).to(dtype)

    kinds = {
        "f": (first, real),
        "s": (second, real),
        "q": (first, positive),
        "p": (second, positive),
    }
    return [make(fill, size).requires_grad_() for make, fill in map(kinds.__getitem__, op.inputs)]


def make_steps(op: Op, inputs: list[Tensor]) -> dict[str, Step]:
    """Ours and torch's, forward and backward."""
    with torch.no_grad():
        upstream = [torch.rand(output.shape).to(output.dtype) for output in op.ours(*inputs)]
    return {
        "ours": eager_step(op.ours, inputs, upstream),
        "torch": eager_step(op.torch, inputs, upstream),
    }
