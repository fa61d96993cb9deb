"""Some classes of rows of logits, and their mass: a rank's shard, or a chunk of a layer's."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.rows.row import LEAST_LOG, Rows

#: Some rows of a batch: a slice for each of its dimensions.
Piece = tuple[slice, ...]

# The elements that plain torch takes at a time. A CPU's stay in its cache, and a GPU's are enough
# to hide the launches.
_PIECE_ON_CPU, _PIECE_ELSEWHERE = 2**17, 2**23


class Mass(NamedTuple):
    """As in csrc/math/rows/categorical.h. Each is of shape (*batch, 1), in the widest dtype."""

    reference: Tensor
    total: Tensor
    moment: Tensor

    @classmethod
    def unpacked(cls, numbers: Tensor) -> "Mass":
        return cls(*numbers.split(1, -1))

    def log_total(self) -> Tensor:
        """NaN where there is no mass, and so is all that is made from it."""
        return torch.where(self.total > 0, self.total, math.nan).log()

    def entropy(self) -> Tensor:
        return self.log_total() - self.moment / self.total

    def at(self, piece: Piece) -> "Mass":
        return Mass(*(rows_at(each, piece) for each in self))


class Part(NamedTuple):
    """The scale is a number, or of shape (*batch, 1). It and the mask broadcast to the logits."""

    logits: Tensor
    scale: Any
    mask: Tensor | None

    @classmethod
    def of(cls, rows: Rows) -> "Part":
        return cls(rows.tensor, 1.0 if rows.scale is None else rows.scale, rows.kept)

    def as_rows(self) -> Rows:
        """Whose results are not rounded."""
        return Rows(
            self.logits, True, self.scale if self.is_scaled else None, self.mask, self.working
        )

    @property
    def classes(self) -> int:
        return self.logits.shape[-1]

    @property
    def working(self) -> torch.dtype:
        return torch.promote_types(self.logits.dtype, torch.float32)

    @property
    def widest(self) -> torch.dtype:
        return widest_dtype(self.logits)

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.scale, Tensor) or self.scale != 1

    def at(self, piece: Piece) -> "Part":
        return Part(*(rows_at(each, piece) for each in self))

    def first_class(self) -> "Part":
        mask = None if self.mask is None else self.mask[..., :1]
        return Part(self.logits[..., :1], self.scale, mask)

    def entries(self) -> Tensor:
        """The logits, with `-inf` at each masked class."""
        return self.logits if self.mask is None else torch.where(self.mask, self.logits, -math.inf)

    def scaled(self, tensor: Tensor) -> Tensor:
        """In place."""
        if not self.is_scaled:
            return tensor
        scale = self.scale
        return tensor.mul_(scale.to(tensor.dtype) if isinstance(scale, Tensor) else scale)

    def log_weights(self, reference: Tensor, dtype: torch.dtype) -> Tensor:
        return self.scaled(self.entries().to(dtype) - reference.to(dtype))

    def log_probs(self, mass: Mass, dtype: torch.dtype) -> Tensor:
        return self.log_weights(mass.reference, dtype).sub_(mass.log_total().to(dtype))

    def mass(self, dtype: torch.dtype, with_moment: bool = False) -> Mass:
        """Its reference is finite where all the classes are masked, so that the total is 0."""
        reference = self.entries().amax(-1, keepdim=True).to(dtype)
        reference = reference.clamp(min=torch.finfo(dtype).min)
        logs = self.log_weights(reference, dtype)
        weights = logs.exp()
        total = weights.sum(-1, keepdim=True, dtype=self.widest)
        moment = torch.zeros_like(total)
        if with_moment:
            moment += weights.mul_(logs.clamp_(min=LEAST_LOG)).sum(-1, keepdim=True)
        return Mass(reference.to(self.widest), total, moment)

    def joined(self, masses: Mass) -> tuple[Mass, Tensor]:
        """From the masses of all the parts, along a first dimension: that of the whole rows, and
        the log of each part's share of it."""
        reference = masses.reference.amax(0)
        shifts = self.scaled(masses.reference - reference)
        factors = shifts.exp()
        moments = factors * (masses.moment + masses.total * shifts.clamp(min=LEAST_LOG))
        whole = Mass(reference, (factors * masses.total).sum(0), moments.sum(0))
        return whole, shifts + masses.total.log() - whole.log_total()


def pieces(batch: Sequence[int], rows: Tensor) -> Iterator[Piece]:
    """Whole rows, a few at a time, so that no temporary has the size of a part."""
    if rows.shape[-1] == 0:
        return iter(())
    room = (_PIECE_ON_CPU if rows.is_cpu else _PIECE_ELSEWHERE) // rows.shape[-1]
    slices: list[list[slice]] = []
    for size in reversed(batch):
        step = max(room, 1)
        slices.insert(0, [slice(start, start + step) for start in range(0, size, step)])
        room //= max(size, 1)
    return product(*slices)


def rows_at(tensor: Any, piece: Piece) -> Any:
    """Of a tensor whose batch shape broadcasts to the piece's. Anything else is for all rows."""
    if not isinstance(tensor, Tensor) or tensor.dim() <= 1:
        return tensor
    pairs = zip(tensor.shape[:-1], piece[len(piece) + 1 - tensor.dim() :], strict=True)
    return tensor[tuple(slice(None) if size == 1 else each for size, each in pairs)]
