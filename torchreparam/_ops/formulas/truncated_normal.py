"""TruncatedNormal's ops in plain torch. The twins are in csrc/math/families/truncated_normal.h."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.engine.domains import HIGH, LOW
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.noise import SIGNED_UNIFORM
from torchreparam._ops.formulas.elementary import displacement, passes_through_draw
from torchreparam._ops.formulas.location_scale import (
    PARAMETERS,
    restandardize,
    standardize_within,
)
from torchreparam._ops.formulas.normal_mass import (
    FARTHEST_OFFSET,
    FULL,
    SPARE,
    Interval,
    energy_at,
)


class _Law:
    """It works in the widest dtype, and `dtype` is that of the arguments."""

    def __init__(self, loc: Tensor, scale: Positive, low: Tensor, high: Tensor) -> None:
        self.dtype, wide = loc.dtype, widest_dtype(loc)
        loc, self.low, self.high = loc.to(wide), low.to(wide), high.to(wide)
        self.scale = scale = Positive(scale.tensor.to(wide), scale.form)
        low, high = self.low, self.high
        # In a narrow interval, what loc would get by way of the two bounds would cancel.
        is_narrow = scale.detach().divide(high.detach() - low.detach()) < 1
        at_high = loc > high
        at_low = (loc < low) | (is_narrow & ~at_high)
        self.anchor = torch.where(at_low, low, torch.where(at_high, high, loc))
        shift = self._apart(self.anchor, loc, torch.finfo(wide).max / 256, at_low | at_high)
        start = self._apart(low, self.anchor, FARTHEST_OFFSET, ~at_low)
        end = self._apart(high, self.anchor, FARTHEST_OFFSET, at_low | ~at_high)
        start = start.masked_fill(low > high, math.nan)
        self.interval = Interval(shift, start, end, FULL if wide == self.dtype else SPARE)

    def log_prob(self, offset: Tensor) -> Tensor:
        interval = self.interval
        return -(energy_at(interval.shift, offset) + interval.whole.mass.log()) - self.scale.log()

    def _apart(self, x: Tensor, origin: Tensor, reach: float, are_two: Tensor) -> Tensor:
        """In scales. It is 0 for equal numbers, even if they are infinite or the scale is 0."""
        z = _within(x, origin, self.scale, reach)
        return z.masked_fill(~are_two | ((x == origin) & z.isnan()), 0)


def _within(x: Tensor, origin: Tensor, scale: Positive, reach: float) -> Tensor:
    z, limit = standardize_within(x, origin, scale, -reach, reach)
    return torch.where(limit.isinf(), limit.clamp(-reach, reach), z)


class _Draw:
    """The value with this share of the mass below it, or above it: then all is mirrored."""

    def __init__(self, share: Tensor, is_upper: Tensor, *parameters: Any) -> None:
        (loc, scale, low, high), self._is_upper = parameters, is_upper
        bounds = torch.where(is_upper, -high, low), torch.where(is_upper, -low, high)
        self.law = law = _Law(self.mirrored(loc), scale, *bounds)
        self.offset, distance, is_close = law.interval.quantile(share.to(law.low.dtype))
        origin = torch.where(is_close, law.low, law.anchor)
        found = origin + law.scale.value() * torch.where(is_close, distance, self.offset)
        inside = torch.minimum(torch.maximum(found, law.low), law.high).detach()
        self.value = self.mirrored(inside + displacement(found)).to(law.dtype)

    def mirrored(self, x: Tensor) -> Tensor:
        return torch.where(self._is_upper, -x, x)

    def passes(self, dtype: torch.dtype) -> Tensor:
        stretch = self.law.scale.value() / (self.law.interval.shift.abs() + 1)
        return passes_through_draw(stretch.detach(), dtype)

    def change_of_log_prob(self, moved: Tensor) -> Tensor:
        """As the value is displaced by so much, and the parameters stand still."""
        law = self.law
        step = law.scale.detach().divide(self.mirrored(moved).to(self.offset.dtype))
        return -energy_at((law.interval.shift + self.offset).detach(), step).to(law.dtype)


def _drawn(noise: Tensor, *parameters: Any) -> _Draw:
    return _Draw(noise.abs() / 2, noise < 0, *parameters)


def rsample(noise: Tensor, *parameters: Any) -> tuple[Tensor]:
    return (_drawn(noise, *parameters).value,)


def rsample_and_log_prob(noise: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
    draw = _drawn(noise, *parameters)
    return draw.value, draw.law.log_prob(draw.offset).to(noise.dtype)


def sample_and_log_prob(noise: Tensor, *parameters: Any) -> tuple[Tensor, Tensor]:
    draw = _drawn(noise, *parameters)
    law = draw.law
    offset = restandardize(draw.offset.detach(), -displacement(law.anchor), law.scale)
    return draw.value.detach(), law.log_prob(offset).to(noise.dtype)


def path_only(noise: Tensor, *parameters: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    draw = _drawn(noise, *parameters)
    moved = displacement(draw.value).masked_fill(draw.passes(dtype), 0)
    still = draw.law.log_prob(draw.offset).detach().to(noise.dtype)
    return draw.value, still + draw.change_of_log_prob(moved)


def through_draw(noise: Tensor, *arguments: Any, dtype: torch.dtype) -> tuple[Tensor]:
    *parameters, value = arguments
    draw = _drawn(noise, *(each.detach() for each in parameters))
    passes = draw.passes(dtype)
    change = draw.change_of_log_prob(torch.where(passes, displacement(value), 0.0))
    return (torch.where(passes, change, 0.0),)


def log_prob(value: Tensor, *parameters: Any) -> tuple[Tensor]:
    law = _Law(*parameters)
    is_outside = (value < law.low) | (value > law.high)
    offset = law.scale.standardize(torch.where(is_outside, law.anchor, value), law.anchor)
    return (law.log_prob(offset).masked_fill(is_outside, -math.inf).to(law.dtype),)


def entropy(loc: Tensor, scale: Positive, low: Tensor, high: Tensor) -> tuple[Tensor]:
    law = _Law(loc, scale, low, high)
    whole = law.interval.whole
    offset, square = whole.means()
    energy = law.interval.shift * offset + square / 2
    return ((energy + whole.mass.log() + law.scale.log()).to(law.dtype),)


def mean(*parameters: Any) -> Tensor:
    law = _Law(*parameters)
    return law.anchor + law.scale.value() * law.interval.whole.means()[0]


def stddev(*parameters: Any) -> Tensor:
    law = _Law(*parameters)
    offset, square = law.interval.whole.means()
    return law.scale.value() * (square - offset * offset).sqrt()


def variance(*parameters: Any) -> Tensor:
    return stddev(*parameters).square()


def mode(loc: Tensor, scale: Positive, low: Tensor, high: Tensor) -> Tensor:
    return _clamped(loc, low, high)


def _clamped(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """On a bound, x keeps all of the gradient."""
    return torch.where(x < low, low, torch.where(x > high, high, x))


def share_below(value: Tensor, *parameters: Any) -> Tensor:
    law = _Law(*parameters)
    interval = law.interval
    value = _clamped(value, law.low, law.high)
    offset = _within(value, law.anchor, law.scale, FARTHEST_OFFSET)
    # Close to the bound, the value's own distance from it has the more digits.
    rough = offset - interval.low.offset
    is_close = (rough < 1) & (interval.low.offset > -FARTHEST_OFFSET)
    distance = law.scale.divide(torch.where(is_close, value - law.low, 0.0))
    _, below = interval.up_to(offset, torch.where(is_close, distance, rough))
    found = below.mass / interval.whole.mass
    return found.detach().clamp(0, 1) + displacement(found)


def quantile(value: Tensor, loc: Tensor, scale: Positive, low: Tensor, high: Tensor) -> Tensor:
    is_upper = value > 0.5
    share = torch.where(is_upper, 1 - value, value)
    draw = _Draw(share.masked_fill(share <= 0, 0.5), is_upper, loc, scale, low, high)
    slope = draw.law.log_prob(draw.law.interval.low.offset).detach().neg().exp().nan_to_num()
    bound = torch.where(is_upper, high, low) + displacement(value) * slope
    found = torch.where(share == 0, bound, draw.value)
    return found.masked_fill((value < 0) | (value > 1), math.nan)


OPS = FamilyOps(
    "truncated_normal",
    sys.modules[__name__],
    {**PARAMETERS, "low": LOW, "high": HIGH},
    SIGNED_UNIFORM,
)
