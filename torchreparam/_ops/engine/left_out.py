"""What is left out of the loss gets a gradient of 0, whatever it holds.

Autograd multiplies an upstream gradient of 0 by a formula's derivatives, and gets NaN where one is
infinite or NaN. So a formula runs between the two gates of `gates.py`, unless a look at its values
shows that it needs none: with moderate inputs, a finite result has finite derivatives.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine import gates
from torchreparam._ops.engine.inputs import tensor_of, with_tensor
from torchreparam._ops.engine.validate import has_values, lies_within
from torchreparam._runtime import _torch_private

Formula = Callable[..., Sequence[Tensor]]
#: As in `inputs.py`. A named tuple has a method `watched`.
Input = Any
#: Values to look at, and the least and the most that count as moderate.
Watched = tuple[Tensor, float, float]

# A second derivative has up to four factors of a z or a scale's inverse, and must stay finite.
MODERATE = 2.0**20
_LARGEST = torch.finfo(torch.float64).max


def by_element(formula: Formula, inputs: Sequence[Input]) -> list[Tensor]:
    """`formula(*inputs)`, for an elementwise formula."""
    outputs = _without_gates(formula, inputs, MODERATE)
    if outputs is not None:
        return outputs
    # A draw may be used while its log-prob is not, so each output has gates of its own.
    outputs = []
    while True:
        token, found = _inside_gates(formula, inputs, in_rows=False)
        outputs.append(gates.leave(found[len(outputs)], token))
        if len(outputs) == len(found):
            return outputs


def by_row(formula: Formula, inputs: Sequence[Input]) -> list[Tensor]:
    """The same, for a formula that makes rows from rows, of any lengths, in the last dimension."""
    outputs = _without_gates(formula, inputs, math.inf)
    if outputs is not None:
        return outputs
    token, found = _inside_gates(formula, inputs, in_rows=True)
    return [gates.leave(output, token) for output in found]


def _inside_gates(
    formula: Formula, inputs: Sequence[Input], in_rows: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    token, *gated = gates.enter(in_rows, *[tensor_of(each) for each in inputs])
    return token, formula(*[with_tensor(*pair) for pair in zip(inputs, gated, strict=True)])


def _without_gates(formula: Formula, inputs: Sequence[Input], bound: float) -> list[Tensor] | None:
    """The outputs, if they need no gates or can't have any. `bound` is for the bare tensors."""
    # A saved program holds torch's ops alone.
    if not torch.is_grad_enabled() or torch.jit.is_tracing() or _torch_private.is_exporting():
        return list(formula(*inputs))
    tensors = [tensor_of(each) for each in inputs]
    if torch.compiler.is_compiling():
        if _torch_private.is_in_transform() or any(each.requires_grad for each in tensors):
            gates.hide_from_dynamo()
            return None
        return list(formula(*inputs))
    if not any(map(gates.is_tracked, tensors)):
        return list(formula(*inputs))
    watched: list[Watched] = []
    for each in inputs:
        if isinstance(each, tuple):
            watched += each.watched()  # type: ignore[attr-defined]
        elif bound < math.inf:
            watched.append((each, -bound, bound))
    if not _are_seen_within(tensors, watched):
        return None
    outputs = list(formula(*inputs))
    are_finite = _are_seen_within(outputs, [(each, -_LARGEST, _LARGEST) for each in outputs])
    return outputs if are_finite else None


def _are_seen_within(tensors: Sequence[Tensor], watched: Sequence[Watched]) -> bool:
    """False if there is no looking at these tensors. Under `vmap`, it looks at the whole batch."""
    if _torch_private.is_in_transform():
        tensors = [_torch_private.layers(each)[-1] for each in tensors]
        watched = [(_torch_private.layers(each)[-1], low, high) for each, low, high in watched]
        with _torch_private.outside_transforms():
            return _are_seen_within(tensors, watched)
    return has_values(*tensors) and all(lies_within(*each) for each in watched)
