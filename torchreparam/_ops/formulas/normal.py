"""The Normal's ops in plain torch. The twins are in csrc/math/families/normal.h."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward
from torchreparam._ops.engine.devices import widest_dtype
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.left_out import MODERATE
from torchreparam._ops.engine.noise import NORMAL
from torchreparam._ops.engine.portable import erfc
from torchreparam._ops.engine.saving import gradients_are_off
from torchreparam._ops.engine.validate import has_values, lies_within
from torchreparam._ops.formulas.elementary import displacement, exp_remainder, log_of_ratio
from torchreparam._ops.formulas.location_scale import (
    PARAMETERS,
    LocationScale,
    standardize_within,
    standardized,
)

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_ROOT_HALF = math.sqrt(0.5)
# Past this z, the density and the tail's mass are both below the smallest float64.
_SATURATED = 40


class _Normal(LocationScale):
    standard_entropy = 0.5 + _LOG_ROOT_TWO_PI

    def standard(self, noise: Tensor) -> Tensor:
        return noise

    def descent(self, z: Tensor) -> Tensor:
        return z

    def log_density(self, z: Tensor, log_scale: Tensor | float) -> Tensor:
        return (z * -0.5) * z - (log_scale + _LOG_ROOT_TWO_PI)

    def z_score(self, value: Tensor, loc: Tensor, scale: Positive, log_scale: Tensor) -> Tensor:
        """For a result that squares it.

        No factor in its derivatives is infinite, so an element that is masked out gets a gradient
        of 0, not 0 * inf. Where z is infinite, two factors of the largest number overflow instead.
        """
        if has_values(value, loc, scale.tensor) and _is_moderate(scale):
            z = scale.divide(value - loc)
            if lies_within(z, -MODERATE, MODERATE):
                return z  # nothing can overflow, so a quarter of the steps below will do
        if gradients_are_off():
            return scale.standardize(value, loc)
        still, largest = scale.detach(), torch.finfo(value.dtype).max
        z = still.standardize(value.detach(), loc.detach())
        shift = still.divide(displacement(value) - displacement(loc))
        # It is 1 for a finite z, with no mask to save.
        steepness = (z.abs() - largest).clamp(1.0, largest)
        moved = z.clamp(-largest, largest) + shift * steepness
        return moved * torch.exp(-displacement(log_scale))

    def kl(
        self, p_loc: Tensor, p_scale: Positive, q_loc: Tensor, q_scale: Positive
    ) -> tuple[Tensor]:
        q_log = q_scale.log()
        return (_kl(self.z_score(p_loc, q_loc, q_scale, q_log), p_scale.log() - q_log),)

    def kl_of_scales(
        self, p_loc: Tensor, p_scale: Positive, q_loc: Tensor, q_scale: Positive
    ) -> tuple[Tensor]:
        z = self.z_score(p_loc, q_loc, q_scale, q_scale.log())
        p, q = p_scale.value(), q_scale.value()
        is_moderate = has_values(z, p) and _is_moderate(p_scale) and _is_moderate(q_scale)
        if is_moderate and z.dtype == torch.float32:
            # float64 has the digits to spare where the terms cancel, and takes far fewer steps.
            ratio = p.double() / q.double()
            excess = ratio - 1
            of_scales = torch.addcmul(excess - ratio.log(), excess, excess, value=0.5)
            return (torch.addcmul(of_scales.float(), z, z, value=0.5),)
        return (_kl(z, log_of_ratio(p, q, p - q)),)

    def cdf(self, value: Tensor, loc: Tensor, scale: Positive) -> tuple[Tensor]:
        z, limit = standardize_within(value, loc, scale, -_SATURATED, _SATURATED)
        return (0.5 * erfc(torch.where(limit.isinf(), limit, z) * -_ROOT_HALF),)

    def log_cdf(self, value: Tensor, loc: Tensor, scale: Positive) -> tuple[Tensor]:
        z, limit = standardize_within(value, loc, scale, -math.inf, _SATURATED)
        # The derivatives of torch's log_ndtr and erfcx cancel far out in the lower tail. There, the
        # first term that the asymptotic series leaves out is below the last digit.
        far = z < -50
        t = torch.where(far, z, -50.0)
        r = t.reciprocal().square()
        series = r * (-1 + r * (3 + r * (-15 + r * (105 - 945 * r))))
        tail = -0.5 * t * t - (-t).log() - _LOG_ROOT_TWO_PI + series.log1p()
        result = torch.where(far, tail, torch.special.log_ndtr(torch.where(far, 0.0, z)))
        return (torch.where(limit.isinf(), limit.clamp(max=0), result),)

    def icdf(self, value: Tensor, loc: Tensor, scale: Positive) -> tuple[Tensor]:
        return (loc + scale.value() * torch.special.ndtri(value),)

    def by_hand(self) -> dict[str, ByHand]:
        return super().by_hand() | {
            "kl": ByHand(_kl_of_logs_by_hand, [_kl_backward]),
            "kl_of_scales": ByHand(_kl_of_scales_by_hand, [_kl_backward]),
        }


def _is_moderate(scale: Positive) -> bool:
    return lies_within(*scale.watched()[0])


# With r the ratio of the scales, the KL is (z² + r² - 1) / 2 - log r, which cancels near r = 1. For
# float32, float64 has the digits to spare, and takes far fewer steps than a series. Backward needs
# z and r² - 1.


def _kl_of_logs_by_hand(p_loc: Tensor, p: Positive, q_loc: Tensor, q: Positive) -> Forward:
    z, log_ratio = standardized(p_loc, q_loc, q), p.log() - q.log()
    if z.dtype == widest_dtype(z):
        return [_kl(z, log_ratio)], (z, (log_ratio * 2).expm1(), p, q)
    wide = log_ratio.double()
    stretch = (wide * 2).expm1_()
    of_scales = (stretch * 0.5).sub_(wide.clamp_(max=1000.0)).float()  # not inf - inf
    # So near r = 1, even float64 has too few digits, and the series needs one term.
    of_scales = torch.where(log_ratio.abs() < 2.0**-25, log_ratio.square(), of_scales)
    return [torch.addcmul(of_scales, z * 0.5, z)], (z, stretch.float(), p, q)


def _kl_of_scales_by_hand(p_loc: Tensor, p: Positive, q_loc: Tensor, q: Positive) -> Forward:
    z = standardized(p_loc, q_loc, q)
    if z.dtype == widest_dtype(z):
        difference = p.tensor - q.tensor
        kl = _kl(z, log_of_ratio(p.tensor, q.tensor, difference))
        largest = torch.finfo(z.dtype).max
        excess = difference.clamp(min=-largest) / q.tensor.clamp(max=largest)  # not inf / inf
        return [kl], (z, (excess + 2).mul_(excess), p, q)
    ratio = p.tensor.double() / q.tensor.double()
    excess = ratio - 1
    gap = torch.sub(excess, ratio.log_().clamp_(max=1000.0), out=ratio).float()  # not inf - inf
    excess = excess.float()
    kl = torch.addcmul(gap.addcmul_(excess * 0.5, excess), z * 0.5, z)
    return [kl], (z, (excess + 2).mul_(excess), p, q)


def _kl_backward(
    gradient: Tensor, z: Tensor, stretch: Tensor, p: Positive, q: Positive
) -> Backward:
    pull, to_log = gradient * z, gradient * stretch
    to_loc = q.divide(pull)
    return (
        lambda: to_loc,
        lambda: p.from_log(to_log),
        lambda: -to_loc,
        lambda: q.from_log(torch.addcmul(to_log, pull, z).neg_()),
    )


def _kl(z: Tensor, log_ratio: Tensor) -> Tensor:
    """z²/2 + (exp(x) - 1 - x) / 2 with x = 2 log_ratio. Near x = 0 the bracket cancels."""
    close = log_ratio.abs() < 0.25
    x = torch.where(close, log_ratio * 2, 0.0)
    apart = ((log_ratio * 2).exp() - 1) * 0.5 - log_ratio.clamp(max=1000.0)  # not inf - inf
    return (z * 0.5) * z + torch.where(close, exp_remainder(x) * x * (x * 0.5), apart)


normal = _Normal()
OPS = FamilyOps("normal", normal, PARAMETERS, NORMAL)
