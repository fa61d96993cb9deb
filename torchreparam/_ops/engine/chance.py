"""A probability, given as it is or as its logit, in plain torch. As csrc/math/chance.h."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchreparam._ops.engine.clamping import clamped
from torchreparam._ops.engine.forms import Form
from torchreparam._ops.engine.left_out import MODERATE, Watched


def rarest(dtype: torch.dtype) -> float:
    """The least probability whose log is a result of this dtype."""
    limits = torch.finfo(dtype)
    return min(limits.eps, math.sqrt(limits.tiny))


class Outcomes(NamedTuple):
    """Of the two, one is the rare one, and its probability keeps all its digits."""

    is_one_common: Tensor
    log_common: Tensor
    #: log(common / rare)
    gap: Tensor

    def rare_part(self, value: Tensor) -> Tensor:
        """The share of the rare outcome in a value from 0 to 1."""
        return torch.where(self.is_one_common, 1 - value, value)

    def times_gap(self, weight: Tensor) -> Tensor:
        """An outcome with no weight adds nothing, even if it is impossible."""
        return weight * self.gap.masked_fill((weight == 0) & (self.gap == math.inf), 0)


class Chance(NamedTuple):
    """As a formula takes it. It has a form only if it is a logit."""

    tensor: Tensor
    form: Form | None = None

    def is_one_common(self) -> Tensor:
        return self.tensor > (0.5 if self.form is None else 0)

    def rare(self) -> Tensor:
        raw, is_one_common = self.tensor, self.is_one_common()
        if self.form is None:
            rare = torch.where(is_one_common, 1 - raw, raw)
            return rare - rare.detach().clamp(max=0)  # what lies outside [0, 1] counts as its edge
        return torch.where(is_one_common, -raw, raw).sigmoid()

    def outcomes(self, dtype: torch.dtype | None = None) -> Outcomes:
        """The log of a given probability stops at the floor of `dtype`, or else of its own."""
        raw, is_one_common = self.tensor, self.is_one_common()
        if self.form is not None:
            gap = torch.where(is_one_common, raw, -raw)  # `abs` would lose the derivatives at 0
            return Outcomes(is_one_common, logsigmoid(gap), gap)
        rare = self.rare()
        log_common, floored = (-rare).log1p(), clamped(rare, rarest(dtype or raw.dtype))
        return Outcomes(is_one_common, log_common, log_common - floored.log())

    def is_certain(self) -> Tensor:
        raw = self.tensor
        return (raw <= 0) | (raw >= 1) if self.form is None else raw.abs() == math.inf

    def watched(self) -> list[Watched]:
        if self.form is None:
            return [(self.tensor, 1 / MODERATE, 1 - 1 / MODERATE)]
        return [(self.tensor, -MODERATE, MODERATE)]
