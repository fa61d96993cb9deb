"""The Normal's cdf, log-cdf and quantile. They are plain torch on every back end."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.portable import erfc
from torchreparam._ops.formulas.location_scale import standardize_within

_ROOT_HALF = math.sqrt(0.5)
# Past this z, the density and the tail's mass are both below the smallest float64.
_SATURATED = 40


def cdf(value: Tensor, loc: Tensor, scale: Positive) -> Tensor:
    z, limit = standardize_within(value, loc, scale, -_SATURATED, _SATURATED)
    return 0.5 * erfc(torch.where(limit.isinf(), limit, z) * -_ROOT_HALF)


def log_cdf(value: Tensor, loc: Tensor, scale: Positive) -> Tensor:
    z, limit = standardize_within(value, loc, scale, -math.inf, _SATURATED)
    # The derivatives of torch's log_ndtr and erfcx cancel far out in the lower tail. There, the
    # first term that the asymptotic series leaves out is below the last digit.
    far = z < -50
    t = torch.where(far, z, -50.0)
    r = t.reciprocal().square()
    series = r * (-1 + r * (3 + r * (-15 + r * (105 - 945 * r))))
    tail = -0.5 * t * t - (-t).log() - 0.5 * math.log(2 * math.pi) + series.log1p()
    result = torch.where(far, tail, torch.special.log_ndtr(torch.where(far, 0.0, z)))
    return torch.where(limit.isinf(), limit.clamp(max=0), result)


def icdf(value: Tensor, loc: Tensor, scale: Positive) -> Tensor:
    return loc + scale.value() * torch.special.ndtri(value)
