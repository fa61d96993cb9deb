"""The Laplace's ops in plain torch. The twins are in csrc/math/families/laplace.h."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.noise import SIGNED_UNIFORM
from torchreparam._ops.formulas.elementary import exp_remainder
from torchreparam._ops.formulas.location_scale import PARAMETERS, LocationScale, standardize_within

# Past this z, the density and the tail's mass are both below the smallest float64.
_SATURATED = 750


class _Laplace(LocationScale):
    standard_entropy = 1 + math.log(2)

    def standard(self, noise: Tensor) -> Tensor:
        return noise.abs().log() * -noise.sign()

    def descent(self, z: Tensor) -> Tensor:
        return torch.where(z.isnan(), z, z.sign()).detach()  # `abs` has a slope of 0 at NaN

    def log_density(self, z: Tensor, log_scale: Tensor | float) -> Tensor:
        return -z * self.descent(z) - (log_scale + math.log(2))

    def kl(
        self, p_loc: Tensor, p_scale: Positive, q_loc: Tensor, q_scale: Positive
    ) -> tuple[Tensor]:
        q_log = q_scale.log()
        log_r, q_z = p_scale.log() - q_log, self.z_score(p_loc, q_loc, q_scale, q_log)
        p_z, limit = standardize_within(p_loc, q_loc, p_scale, -_SATURATED, _SATURATED)
        is_endless = limit.isinf()
        is_near = (p_z.abs() < 0.5) & ~is_endless
        overlap = torch.where(is_near | is_endless, -_SATURATED, log_r - p_z.abs()).exp()
        far = q_z.abs() + overlap - 1 - log_r.clamp(max=1000.0)  # not inf - inf
        p_z, q_z, log_r = (torch.where(is_near, each, 0.0) for each in (p_z, q_z, log_r))
        # With their signs, so that the second derivative is right where the locs are equal.
        near = p_z * q_z * exp_remainder(-p_z.abs()) + _of_scales(log_r)
        return (torch.where(is_near, near, far),)


def _of_scales(log_r: Tensor) -> Tensor:
    """r - 1 - log r, which cancels near r = 1."""
    close = log_r.abs() < 0.5
    x = torch.where(close, log_r, 0.0)
    return torch.where(close, exp_remainder(x) * x * x, log_r.exp() - 1 - log_r.clamp(max=1000.0))


def cdf(value: Tensor, loc: Tensor, scale: Positive) -> Tensor:
    z, limit = standardize_within(value, loc, scale, -_SATURATED, _SATURATED)
    z = torch.where(limit.isinf(), limit, z)
    tail = 0.5 * torch.where(z < 0, z, -z).exp()  # `abs` would lose the slope at the median
    return torch.where(z < 0, tail, 1 - tail)


def icdf(value: Tensor, loc: Tensor, scale: Positive) -> Tensor:
    is_below = value < 0.5
    log_tails = (2 * torch.where(is_below, value, 1 - value)).log()
    return loc + scale.value() * torch.where(is_below, log_tails, -log_tails)


OPS = FamilyOps("laplace", _Laplace(), PARAMETERS, SIGNED_UNIFORM)
