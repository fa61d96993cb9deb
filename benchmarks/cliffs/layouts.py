"""Tensors as people have them. A layout makes a tensor of about `size` elements."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Fill = Callable[..., Tensor]
"""Makes a contiguous tensor of the extents that it is given."""

Make = Callable[[Fill, int], Tensor]


class Layout(NamedTuple):
    """`first` makes a `loc`, a `value` or logits. `second` makes a scale, or the other logits."""

    first: Make
    second: Make


def _table(size: int, columns: int = 100) -> tuple[int, int]:
    columns = min(size, columns)
    return size // columns, columns


def _rows_of(columns: int) -> Make:
    return lambda fill, size: fill(*_table(size, columns))


def _half_of_rows(columns: int) -> Make:
    def make(fill: Fill, size: int) -> Tensor:
        rows, width = _table(size, columns)
        return fill(rows, 2 * width).chunk(2, -1)[1]

    return make


def _column_beside(columns: int) -> Make:
    return lambda fill, size: fill(_table(size, columns)[0], 1)


def _row_of(columns: int) -> Make:
    return lambda fill, size: fill(min(size, columns))


def _transposed(fill: Fill, size: int) -> Tensor:
    side = math.isqrt(size)
    return fill(side, side).T


def _square(fill: Fill, size: int) -> Tensor:
    return _transposed(fill, size).T


def _expanded(fill: Fill, size: int) -> Tensor:
    rows, columns = _table(size)
    return fill(columns).expand(rows, columns)


def _stepped(fill: Fill, size: int) -> Tensor:
    rows, columns = _table(size)
    return fill(rows, 2 * columns)[:, ::2]


def _misaligned(fill: Fill, size: int) -> Tensor:
    rows, columns = _table(size, 101)
    return fill(rows * columns + 1)[1:].view(rows, columns)


def _negated(fill: Fill, size: int) -> Tensor:
    parts = -fill(*_table(size))
    return torch.complex(parts, parts).conj().imag


def _channels_last(fill: Fill, size: int) -> Tensor:
    side = max(math.isqrt(size // 40), 1)
    return fill(4, side, side, 10).permute(0, 3, 1, 2)


def _alike(make: Make) -> Layout:
    return Layout(make, make)


LAYOUTS = {
    "contiguous": _alike(_rows_of(100)),
    "one row": _alike(lambda fill, size: fill(size)),
    "rows of 2": _alike(_rows_of(2)),
    "rows of 3": _alike(_rows_of(3)),
    "chunk": _alike(_half_of_rows(100)),
    "chunk of 2": _alike(_half_of_rows(2)),
    "transposed": _alike(_transposed),
    "one transposed": Layout(_square, _transposed),
    "expanded": _alike(_expanded),
    "stepped": _alike(_stepped),
    "misaligned": _alike(_misaligned),
    "negated": _alike(_negated),
    "channels_last": _alike(_channels_last),
    "one shared row": Layout(_rows_of(100), _row_of(100)),
    "one shared row of 3": Layout(_rows_of(3), _row_of(3)),
}
# A second tensor that is broadcast along the last dimension can be a scale, but not logits.
SCALE_LAYOUTS = {
    "column of scales": Layout(_rows_of(100), _column_beside(100)),
    "column beside 3": Layout(_rows_of(3), _column_beside(3)),
    "0-dim scale": Layout(_rows_of(100), lambda fill, size: fill(())),
}
