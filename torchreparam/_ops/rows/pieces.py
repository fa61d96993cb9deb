"""The gradient of a temperature, by the plain formula on a few rows at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.fallback import gradients_of

# The formula's temporaries have about this many elements each, or else one row's.
_PIECE = 2**18


def gradient_in_pieces(
    formula: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Any],
    at: int,
    upstream: Sequence[Tensor],
) -> Tensor:
    """That of `arguments[at]`. The first argument is the logits.

    Each tensor here, and each output, is rows of some length, whose batch shape broadcasts to that
    of `upstream`.
    """
    batch, count = upstream[0].shape[:-1], len(arguments)

    def of_piece(piece: Sequence[Any]) -> Tensor:
        def outputs(own: Tensor) -> Sequence[Tensor]:
            return formula(*piece[:at], own, *piece[at + 1 : count])

        (found,) = gradients_of(
            outputs, [piece[at].clone().requires_grad_()], [True], piece[count:]
        )
        assert found is not None
        return found

    spread = _each([*arguments, *upstream], lambda tensor: tensor.detach().expand(*batch, -1))
    return _by_pieces(of_piece, spread).sum_to_size(arguments[at].shape)


def _by_pieces(function: Callable[[Sequence[Any]], Tensor], given: Sequence[Any]) -> Tensor:
    logits = given[0]
    if torch.compiler.is_compiling() or logits.dim() == 1 or logits.numel() <= _PIECE:
        return function(given)
    if len(logits) == 1:
        return _by_pieces(function, _each(given, lambda tensor: tensor[0])).unsqueeze(0)
    step = max(1, _PIECE * len(logits) // logits.numel())
    spans = [slice(first, first + step) for first in range(0, len(logits), step)]
    return torch.cat([_by_pieces(function, _part(given, span)) for span in spans])


def _part(given: Sequence[Any], span: slice) -> list[Any]:
    return _each(given, lambda tensor: tensor[span])


def _each(given: Sequence[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
    return [change(each) if isinstance(each, Tensor) else each for each in given]
