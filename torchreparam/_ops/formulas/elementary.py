"""Small functions that the formulas of many families use."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.portable import is_for_onnx
from torchreparam._runtime._torch_private import is_exporting, is_in_transform


def displacement(x: Tensor) -> Tensor:
    """Zero, with the gradient of `x`. It is zero for an infinite `x` too."""
    if torch.compiler.is_compiling() and not is_in_transform() and not is_exporting():
        # `nan_to_num` saves a mask, and Inductor takes longer to store one than for all the rest.
        zero = x.clone()
        zero.detach().zero_()
        return zero
    if is_for_onnx():  # which has no gradients, and whose `nan_to_num` gives a scalar a dimension
        return torch.zeros_like(x)
    return torch.nan_to_num(x - x.detach(), nan=0.0)


def log_of_ratio(a: Tensor, b: Tensor, difference: Tensor) -> Tensor:
    """log(a / b) with all its digits, given `a - b`, also where the ratio is out of range."""
    rough = a.log() - b.log()
    ratio, excess = a.detach() / b.detach(), difference.detach() / b.detach()
    fine = torch.where(excess.abs() < 0.5, excess.log1p(), ratio.log())
    # The value is the better of the two, and every derivative is that of the difference of logs.
    return torch.where(rough.abs() < 80, fine, rough.detach()) + displacement(rough)


def exp_remainder(x: Tensor) -> Tensor:
    """(exp(x) - 1 - x) / x², for |x| < 0.5. It takes the place of `expm1`, which ONNX lacks."""
    last = 15 if x.dtype == torch.float64 else 8
    series = x / math.factorial(last)
    for power in range(last - 1, 2, -1):
        series = (series + 1 / math.factorial(power)) * x
    return series + 0.5


def above_tangent(x: Tensor) -> Tensor:
    """exp(x) - 1 - x, with all its digits."""
    is_near = x.abs() < 0.34
    near = x.masked_fill(~is_near, 0)
    return torch.where(is_near, near * near * exp_remainder(near), x.exp() - 1 - x)


def floored(value: Tensor, log: Tensor, dtype: torch.dtype) -> Tensor:
    """At least the dtype's smallest normal number, with the derivatives of `log.exp()`. It is its
    own slope even there."""
    return value.detach().clamp(min=torch.finfo(dtype).tiny) * displacement(log).exp()


def horner(x: Tensor, coefficients: Sequence[float]) -> Any:
    """From the lowest. With one coefficient, it is that number."""
    total: Any = coefficients[-1]
    for each in coefficients[-2::-1]:
        total = x * total + each
    return total


def passes_through_draw(stretch: Tensor, dtype: torch.dtype) -> Tensor:
    """As in csrc/math/formula.h."""
    most = widest_stretch(dtype)
    return (stretch >= 1 / most) & (stretch < most)


def widest_stretch(dtype: torch.dtype) -> float:
    return 2.0 ** (10 if dtype == torch.float16 else 400 if dtype == torch.float64 else 40)


def cancels_well(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """As in csrc/math/formula.h."""
    return scale >= narrowest_scale(dtype)


def narrowest_scale(dtype: torch.dtype) -> float:
    return 2.0 ** (-30 if dtype == torch.float64 else -9)
