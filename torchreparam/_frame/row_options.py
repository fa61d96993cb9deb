"""From a Categorical's options to the rows that they describe, with errors that name the option."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchreparam._frame.arguments import FLOATS, broadcasts_to, check_same_device, moved
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.shards import beside
from torchreparam._ops.engine.validate import has_values, holds, require
from torchreparam._ops.rows import kept
from torchreparam._ops.rows.row import Rows

# What each must be, and a test of that for a number or a tensor. NaN fails them all.
_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("at least 0", lambda x: x >= 0),
    "top_k": ("at least 1", lambda x: x >= 1),
    "top_p": ("above 0 and at most 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
}


def with_options(
    rows: Rows,
    validates: bool,
    temperature: Any,
    mask: Any,
    among: Any,
    filters: tuple[Any, Any, Any],
    dtype: Any,
) -> Rows:
    """Every option is read now. `filters` are `top_k`, `top_p` and `min_p`."""
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    temperature, is_greedy = read_temperature(temperature, rows, validates)
    top_k, top_p, min_p = (
        None if each is None else _per_row(name, each, rows, validates)
        for name, each in zip(("top_k", "top_p", "min_p"), filters, strict=True)
    )
    largest_k = math.inf
    if isinstance(is_greedy, Tensor):
        others = math.inf if top_k is None else top_k
        largest_k = math.inf if isinstance(top_k, Tensor) else top_k or 1.0
        top_k = torch.where(is_greedy, 1.0, torch.zeros_like(is_greedy, dtype=rows.widest) + others)
    elif is_greedy:
        top_k = 1.0
    is_tempered = isinstance(temperature, Tensor) or temperature != 1
    limits = kept.Limits(
        _unless_off(top_k, lambda k: k >= rows.tensor.shape[-1]),
        _unless_off(top_p, lambda p: p == 1),
        _unless_off(min_p, lambda p: p == 0),
    )
    is_filtered = any(each is not None for each in limits)
    is_masked = mask is not None or among is not None

    rows = (rows.to(dtype) if dtype == torch.float64 else rows)._replace(dtype=dtype)
    if not rows.is_logits and (is_tempered or is_filtered or is_masked):
        rows = as_logits(rows)
    if is_masked:
        rows = kept.within(rows, _mask(mask, rows), _among(among, rows, validates))
    if is_tempered:
        rows = rows._replace(scale=inverse(temperature, torch.finfo(rows.working)))
    return kept.filtered(rows, limits, largest_k) if is_filtered else rows


def read_temperature(
    given: Any, rows: Rows, validates: bool
) -> tuple[float | Tensor, bool | Tensor]:
    """The temperature, with 1 in the place of 0, and which rows had that 0 and so are greedy."""
    temperature = _per_row("temperature", given, rows, validates)
    if not isinstance(temperature, Tensor):
        return (1.0, True) if temperature == 0 else (temperature, False)
    is_greedy = temperature.detach() == 0
    if has_values(is_greedy) and not is_greedy.any():
        return temperature, False
    return torch.where(is_greedy, 1.0, temperature), is_greedy


def _per_row(name: str, given: Any, rows: Rows, validates: bool) -> float | Tensor:
    """A float, or a new tensor of shape (*batch, 1)."""
    must, is_inside = _RANGES[name]
    is_count = name == "top_k"
    if not isinstance(given, Tensor):
        if isinstance(given, bool) or not isinstance(
            given, numbers.Integral if is_count else numbers.Real
        ):
            kind = "an integer" if is_count else "a number"
            raise TypeError(f"{name} must be {kind} or a Tensor, not {type(given).__name__}")
        if not is_inside(given):
            raise ValueError(f"{name} must be {must}, but is {given}")
        return float(min(given, 2**62) if is_count else given)  # type: ignore[arg-type]
    if given.is_complex() or given.dtype == torch.bool or (is_count and given.is_floating_point()):
        kind = "integers" if is_count else "real numbers"
        raise TypeError(f"{name} must hold {kind}, not {given.dtype}")
    _check_fits(name, given, given.shape, rows.tensor.shape[:-1], "the batch shape", rows)
    wide = (given if name == "temperature" else given.detach()).to(rows.widest, copy=True)
    check_values(is_inside(wide), f"{name} must be {must}", validates)
    if wide.device != rows.tensor.device:  # a scalar of the host, which a copy would wait for
        wide = rows.tensor.new_ones((), dtype=wide.dtype) * wide
    return beside(wide, rows.tensor).unsqueeze(-1)


def _unless_off(limit: Any, is_off: Callable[[float], bool]) -> float | Tensor | None:
    return limit if isinstance(limit, Tensor) or not (limit is None or is_off(limit)) else None


def inverse(temperature: float | Tensor, working: torch.finfo) -> float | Tensor:
    """It is a normal number of the working dtype, so no product with it is 0 × inf."""
    if isinstance(temperature, Tensor):
        return temperature.clamp(working.tiny, 1 / working.tiny).reciprocal()
    return 1 / min(max(temperature, working.tiny), 1 / working.tiny)


def as_logits(rows: Rows) -> Rows:
    """In the widest dtype, where weights that differ have logs that differ."""
    rows.require_no_negative_weight()
    (logits,) = by_row(lambda weights: [_logs(weights.tensor)], [rows.to(rows.widest)])
    return Rows(logits, True, dtype=rows.dtype or rows.tensor.dtype)


def _logs(weights: Tensor) -> Tensor:
    is_masked = weights == 0
    return weights.masked_fill(is_masked, 1).log().masked_fill(is_masked, -math.inf)


def _mask(mask: Any, rows: Rows) -> Tensor | None:
    if mask is None:
        return None
    if not (isinstance(mask, Tensor) and mask.dtype == torch.bool):
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a Tensor of bools, True where allowed, not {found}")
    _check_fits("mask", mask, mask.shape, rows.tensor.shape, f"the shape of {rows.name}", rows)
    return moved(mask, rows.tensor.device).expand(*mask.shape[:-1], rows.tensor.shape[-1])


def _among(among: Any, rows: Rows, validates: bool) -> Tensor | None:
    if among is None:
        return None
    integers = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
    if not (isinstance(among, Tensor) and among.dtype in integers):
        found = among.dtype if isinstance(among, Tensor) else type(among).__name__
        raise TypeError(f"among must be a Tensor of class indices, not {found}")
    if among.dim() == 0:
        raise ValueError("among must have a last dimension, which lists the classes")
    _check_fits("among", among, among.shape[:-1], rows.tensor.shape[:-1], "the batch shape", rows)
    among = among.long()
    is_inside = (among >= -1) & (among < rows.tensor.shape[-1])
    message = f"among must hold indices of the last dimension of {rows.name}, or -1 as padding"
    check_values(is_inside, message, validates)
    return among


def _check_fits(
    name: str, given: Tensor, shape: torch.Size, target: torch.Size, what: str, rows: Rows
) -> None:
    if not broadcasts_to(shape, target):
        raise ValueError(
            f"{name} of shape {tuple(given.shape)} does not broadcast to {what}, {tuple(target)}"
        )
    check_same_device(**{name: given, rows.name: rows.tensor})


def check_values(is_inside: Tensor, message: str, validates: bool) -> None:
    """Without validation, a GPU is not waited for."""
    if not (validates or is_inside.is_cpu):
        require(is_inside, message)
    elif not holds(is_inside, message):
        raise ValueError(message)
