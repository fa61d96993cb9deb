"""What is left of lgamma and digamma past Stirling's terms, as in csrc/math/special/gamma.h.

torch's own would not do: their large terms cancel, and its trigamma has only nine digits.
"""

import math

import torch
from torch import Tensor

from torchreparam._ops.formulas.elementary import horner
from torchreparam._ops.formulas.polynomials import DIGAMMA_QUOTIENT, STIRLING_QUOTIENT

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Stirling:
    """Of a positive number, whose log is right even where it has underflowed."""

    def __init__(self, a: Tensor, log: Tensor) -> None:
        self.a, self.log = a, log
        self._is_small = a < 1
        self._shifted = a + self._is_small
        self._small = a.masked_fill(~self._is_small, 1)
        self._step = self._small.log1p() - log  # log((a + 1) / a), where it is small

    def rest(self) -> Tensor:
        own = _series(self._shifted, STIRLING_QUOTIENT)
        return torch.where(self._is_small, own + (self._small + 0.5) * self._step - 1, own)

    def slope(self) -> Tensor:
        own, a = _series(self._shifted, DIGAMMA_QUOTIENT), self._small
        below = (a * (own - 1) - 0.5) / self._shifted + a * self._step
        return torch.where(self._is_small, below, own)


def digamma_of_next(a: Tensor) -> Tensor:
    return (_series(a + 1, DIGAMMA_QUOTIENT) - 0.5) / (a + 1) + a.log1p()


def _series(a: Tensor, table: list[list[float]]) -> Tensor:
    x = (a + 1).reciprocal()
    return x * horner(x, table[int(x.dtype == torch.float64)])
