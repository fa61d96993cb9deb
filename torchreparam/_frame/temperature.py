"""A relaxed draw's temperature, which unlike a Categorical's broadcasts against the classes too."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torchreparam._frame.arguments import broadcastable, check_same_device, moved
from torchreparam._frame.row_options import check_values, inverse
from torchreparam._ops.rows.row import Rows


def check_temperature(name: str, given: Any, rows: Rows, validates: bool) -> None:
    """Its values are looked at whether or not it `validates`, but only then is a GPU waited for."""
    if not isinstance(given, Tensor):
        if isinstance(given, bool) or not isinstance(given, float | int | numbers.Real):
            raise TypeError(f"{name} must be a number or a Tensor, not {type(given).__name__}")
        if not 0 < given < math.inf:  # type: ignore[operator]
            raise ValueError(f"{name} must be positive and finite, but is {given}")
        return
    if given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{name} must hold real numbers, not {given.dtype}")
    if not broadcastable(given.shape, rows.tensor.shape):
        raise RuntimeError(
            f"the shapes of {name} {tuple(given.shape)} and {rows.name} "
            f"{tuple(rows.tensor.shape)} don't broadcast: one for each row has a last size of 1"
        )
    check_same_device(**{name: given, rows.name: rows.tensor})
    check_values((given > 0) & (given < math.inf), f"{name} must be positive and finite", validates)


def tempered(rows: Rows, temperature: float | Tensor) -> Rows:
    """Rows of logits, with the inverse of the temperature as their scale."""
    if isinstance(temperature, Tensor):
        wide = moved(temperature.to(rows.widest), rows.tensor.device)
        temperature = wide if wide.dim() else wide.unsqueeze(0)
    return Rows(rows.tensor, True, inverse(temperature, torch.finfo(rows.working)))
