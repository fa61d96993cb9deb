"""Rows of classes in plain torch: their probabilities, and the checks on them.

A row is raw logits, or weights that need not sum to 1. As in csrc/math/rows/categorical.h, it is
taken relative to its largest entry.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.left_out import MODERATE, Watched
from torchreparam._ops.engine.validate import holds, require
from torchreparam._runtime._backend import ROWS

# A probability is 0 long before this bound, which keeps 0 * inf out of every derivative.
LEAST_LOG = -1000


class Rows(NamedTuple):
    """A floating-point tensor whose last dimension is the classes."""

    tensor: Tensor
    is_logits: bool

    @property
    def name(self) -> str:
        return "logits" if self.is_logits else "probs"

    @property
    def working(self) -> torch.dtype:
        return torch.float64 if self.tensor.dtype == torch.float64 else torch.float32

    @property
    def widest(self) -> torch.dtype:
        """The dtype of long sums."""
        return widest_dtype(self.tensor)

    def to(self, dtype: torch.dtype) -> "Rows":
        return self if self.tensor.dtype == dtype else Rows(self.tensor.to(dtype), self.is_logits)

    def relative(self, dtype: torch.dtype) -> Tensor:
        """Logits less their row's largest, or weights over it. No gradient depends on which."""
        entries = self.to(dtype).tensor
        largest = entries.detach().amax(-1, keepdim=True)
        return entries - largest if self.is_logits else entries / largest

    def weights(self, dtype: torch.dtype) -> Tensor:
        relative = self.relative(dtype)
        return relative.exp() if self.is_logits else relative

    def normalize(
        self, dtype: torch.dtype, working: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """The probabilities, and their logs. Those of weights stop at the working dtype's floor.

        `working` is that dtype, for rows that have been widened since.
        """
        relative = self.relative(dtype)
        weights = relative.exp() if self.is_logits else relative
        total = weights.sum(-1, keepdim=True, dtype=self.widest)
        probs, log_total = weights / total.to(dtype), total.log().to(dtype)
        if self.is_logits:
            return probs, relative - log_total
        floor = _floor(working or self.working)
        is_rare = probs < floor
        logs = torch.where(is_rare, 1.0, weights).log() - log_total
        return probs, torch.where(is_rare, math.log(floor), logs)

    def floored(self, log_probs: Tensor) -> Tensor:
        """Log-probs of weights, no lower than the floor of the weights' own dtype."""
        if self.is_logits:
            return log_probs
        return log_probs.clamp(min=math.log(_floor(self.tensor.dtype)))

    def watched(self) -> list[Watched]:
        """A derivative is divided by a row's largest weight. Logits have no such factor."""
        return [] if self.is_logits else [(self.tensor.detach().amax(-1), 1 / MODERATE, math.inf)]

    def are_valid(self) -> bool:
        """Whether each row has mass, and holds no NaN, +inf or negative weight."""
        kernels = kernels_for(self.tensor, part=ROWS)
        if kernels is not None:
            return kernels.rows_are_valid(*self)
        valid = self._has_mass()
        if not self.is_logits:
            valid = valid & (self.tensor.detach().amin(-1) >= 0)
        return holds(valid, f"{self.name} has a row with no mass, or with an invalid entry")

    def require_no_negative_weight(self) -> None:
        if not self.is_logits:
            require(~(self.tensor < 0), "probs must not hold a negative weight")

    def require_drawable(self) -> None:
        self.require_no_negative_weight()
        require(
            self._has_mass(),
            f"can't draw from a row of {self.name} that has no mass, or that holds NaN or +inf",
        )

    def uniforms(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """In [0, 1)."""
        return torch.rand(shape, dtype=self.widest, device=self.tensor.device, **source(generator))

    def _has_mass(self) -> Tensor:
        largest = self.tensor.detach().amax(-1)
        return largest.abs() < math.inf if self.is_logits else (largest > 0) & (largest < math.inf)


def entropy_of(probs: Tensor, logs: Tensor) -> Tensor:
    return 0 - (probs * logs.clamp(min=LEAST_LOG)).sum(-1)


def _floor(dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    return min(limits.eps, math.sqrt(limits.tiny))
