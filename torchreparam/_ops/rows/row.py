"""Rows of classes in plain torch: their probabilities, and the checks on them.

A row is raw logits, or weights that need not sum to 1. As in csrc/math/rows/categorical.h, it is
taken relative to its largest entry. Logits may have options, which `plain` applies.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.engine.chance import rarest
from torchreparam._ops.engine.devices import density_dtype, widest_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.left_out import MODERATE, Watched, by_row
from torchreparam._ops.engine.shards import runs_on_shards
from torchreparam._ops.engine.validate import holds, require
from torchreparam._ops.rows import words
from torchreparam._ops.rows.request import LOGITS, UNROUNDED
from torchreparam._runtime._backend import ROWS

# A probability is 0 long before this bound, which keeps 0 * inf out of every derivative.
LEAST_LOG = -1000

#: A scale and a kept set, as csrc/ops/rows/rows.h takes them, or None for neither.
Options = tuple[float | Tensor, Tensor | None] | None


class Rows(NamedTuple):
    """A floating-point tensor whose last dimension is the classes."""

    tensor: Tensor
    is_logits: bool
    #: The inverse of a temperature. A tensor has shape (*batch, 1), and the widest dtype.
    scale: float | Tensor | None = None
    #: As in `words.py`. Like `scale`, it has a batch shape that broadcasts to the tensor's.
    kept: Tensor | None = None
    #: That of log-probs, entropies and KLs, where the tensor's does not decide it.
    dtype: torch.dtype | None = None

    @staticmethod
    def of(tensor: Tensor, is_logits: bool, options: Options) -> "Rows":
        return Rows(tensor, is_logits, *(options or ()))

    @property
    def has_options(self) -> bool:
        return self.scale is not None or self.kept is not None

    @property
    def learns_scale(self) -> bool:
        scale = self.scale
        return isinstance(scale, Tensor) and scale.requires_grad and torch.is_grad_enabled()

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.tensor, self.scale, self.kept) if isinstance(each, Tensor)]

    @property
    def request(self) -> int:
        """The bits of a request that the rows themselves decide."""
        return (LOGITS if self.is_logits else 0) | (0 if self.dtype is None else UNROUNDED)

    @property
    def result_dtype(self) -> torch.dtype:
        return self.dtype or density_dtype(self.tensor.dtype, self.tensor)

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
        return self if self.tensor.dtype == dtype else self.over(self.tensor.to(dtype))

    def over(self, tensor: Tensor) -> "Rows":
        """The same options, for another tensor."""
        return Rows(tensor, self.is_logits, self.scale, self.kept, self.dtype)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        """With each of its tensors changed."""
        scale = change(self.scale) if isinstance(self.scale, Tensor) else self.scale
        kept = None if self.kept is None else change(self.kept)
        return Rows(change(self.tensor), self.is_logits, scale, kept, self.dtype)

    def detach(self) -> "Rows":
        return self.map(lambda tensor: tensor.detach())

    def kernels(self, *others: Tensor, dims: int = 0) -> ModuleType | None:
        if self.scale is None and self.kept is None:
            return kernels_for(self.tensor, *others, dims=dims, part=ROWS)
        return kernels_for(*self.tensors, *others, dims=dims, part=ROWS)

    def on_shards(self, *others: Tensor) -> Any:
        """The package of ops for rows that are DTensors, or None if it does not serve these."""
        if not runs_on_shards(self.tensor, *others):
            return None
        from torchreparam._ops.rows import sharded  # its ops call those that ask for it

        return sharded

    def options_for(self, kernels: ModuleType) -> Options:
        """To the kernels, the scale is a constant."""
        scale, kept = self.scale, self.kept
        if scale is None and kept is None:
            return None
        if kept is not None and not words.is_packed(kept):
            kept = kernels.pack_mask(kept)
        if isinstance(scale, Tensor):
            return scale.detach(), kept
        return 1.0 if scale is None else scale, kept

    def masked(self) -> Tensor:
        """The tensor, with -inf for each class that is not kept."""
        if self.kept is None:
            return self.tensor
        return torch.where(words.as_bools(self.kept, self.tensor.shape[-1]), self.tensor, -math.inf)

    def plain(self) -> "Rows":
        """The same distribution with no options, in the working dtype if it had any."""
        if not self.has_options:
            return self
        rows, scale = Rows(self.to(self.working).masked(), True), self.scale
        if isinstance(scale, Tensor):
            (logits,) = by_row(_tempered, [rows, scale.to(self.working)])
        else:
            logits = rows.tensor if scale is None else rows.relative(self.working) * scale
        return Rows(logits, True, dtype=self.dtype)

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
        floor = rarest(working or self.working)
        is_rare = probs < floor
        logs = torch.where(is_rare, 1.0, weights).log() - log_total
        return probs, torch.where(is_rare, math.log(floor), logs)

    def floored(self, log_probs: Tensor) -> Tensor:
        """Log-probs of weights, no lower than the floor of the weights' own dtype."""
        if self.is_logits:
            return log_probs
        return log_probs.clamp(min=math.log(rarest(self.tensor.dtype)))

    def watched(self) -> list[Watched]:
        """A derivative is divided by a row's largest weight. Logits have no such factor."""
        return [] if self.is_logits else [(self.tensor.detach().amax(-1), 1 / MODERATE, math.inf)]

    def are_valid(self) -> bool:
        """Whether each row has mass, and holds no NaN, +inf or negative weight, options aside."""
        kernels = kernels_for(self.tensor, part=ROWS)
        if kernels is not None:
            return kernels.rows_are_valid(self.tensor, self.is_logits)
        if sharded := self.on_shards():
            return sharded.are_valid(self)
        valid = self.has_mass()
        if not self.is_logits:
            valid = valid & (self.tensor.detach().amin(-1) >= 0)
        return holds(valid, f"{self.name} has a row with no mass, or with an invalid entry")

    def require_no_negative_weight(self) -> None:
        if not self.is_logits:
            require(~(self.tensor < 0), "probs must not hold a negative weight")

    def require_drawable(self) -> None:
        self.require_no_negative_weight()
        require(self.has_mass(), self.why_not_drawable)

    @property
    def why_not_drawable(self) -> str:
        empty = "no mass" if self.kept is None else "no mass within mask and among"
        return f"can't draw from a row of {self.name} that has {empty}, or that holds NaN or +inf"

    def uniforms(self, shape: tuple[int, ...], generator: torch.Generator | None) -> Tensor:
        """In [0, 1)."""
        return torch.rand(shape, dtype=self.widest, device=self.tensor.device, **source(generator))

    def has_mass(self) -> Tensor:
        largest = self.tensor.detach().amax(-1)
        return largest.abs() < math.inf if self.is_logits else (largest > 0) & (largest < math.inf)


def _tempered(rows: Rows, scale: Tensor) -> list[Tensor]:
    """A masked class adds nothing to the scale's gradient, where it would add 0 × inf."""
    gaps = rows.relative(rows.working)
    is_masked = gaps == -math.inf
    return [torch.where(is_masked, gaps * scale.detach(), gaps.masked_fill(is_masked, 0) * scale)]


def entropy_of(probs: Tensor, logs: Tensor) -> Tensor:
    return 0 - (probs * logs.clamp(min=LEAST_LOG)).sum(-1)
