"""A clamp whose gradient is the kernels', in every version of torch."""

import torch
from torch import Tensor


def clamped(x: Tensor, low: float, high: float | None = None) -> Tensor:
    """On a bound, x keeps its gradient. From torch 2.14 on, `clamp` gives it none there."""
    inside = x.clamp(low, high)
    return torch.where(inside == x, x, inside)
