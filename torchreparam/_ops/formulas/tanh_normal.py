"""TanhNormal's ops in plain torch. The twins are in csrc/math/families/tanh_normal.h.

The value is `low + (high - low) * sigmoid(2 u)`. With `below = value - low` and
`above = high - value`, u is `log(below / above) / 2`, and the squash's slope is
`2 below above / (high - low)`.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward
from torchreparam._ops.engine.domains import HIGH, LOW
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive, stopped
from torchreparam._ops.engine.noise import NORMAL
from torchreparam._ops.formulas.elementary import (
    cancels_well,
    displacement,
    log_of_ratio,
    passes_through_draw,
)
from torchreparam._ops.formulas.location_scale import PARAMETERS, restandardize
from torchreparam._ops.formulas.normal import OPS as NORMAL_OPS
from torchreparam._ops.formulas.normal import normal

#: loc, scale, low and high.
Parameters = Sequence[Any]


def squash(u: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Measured from the middle or from a bound, whichever is nearer."""
    width, negative = high - low, u < 0
    to_bound = width * torch.sigmoid(torch.where(negative, u, -u) * 2)
    from_bound = torch.where(negative, low + to_bound, high - to_bound)
    return torch.where(u.abs() < 0.5, (low + high + width * u.tanh()) * 0.5, from_bound)


def rsample(
    noise: Tensor, loc: Tensor, scale: Positive, low: Tensor, high: Tensor
) -> tuple[Tensor]:
    return (squash(normal.rsample(noise, loc, scale)[0], low, high),)


def rsample_and_log_prob(
    noise: Tensor, loc: Tensor, scale: Positive, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    (u,) = normal.rsample(noise, loc, scale)
    return squash(u, low, high), normal.log_density(noise, scale.log()) - _log_slope(u, high - low)


def sample_and_log_prob(
    noise: Tensor, loc: Tensor, scale: Positive, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    (u,) = normal.rsample(noise, loc.detach(), scale.detach())
    log_prob = _log_prob_near(noise, u, 0.0, (loc, scale, low, high))
    return squash(u, low.detach(), high.detach()), log_prob


def path_only(noise: Tensor, *parameters: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    (value,) = rsample(noise, *parameters)
    _, passes = _drawn(noise, parameters, dtype)
    loc, scale, low, high = stopped(passes, *parameters)
    (u,) = normal.rsample(noise, loc, scale)
    width = high - low
    # The value moves, and is scored against bounds that stand still.
    log_below = _log_growth(displacement(low), width, u)
    log_above = _log_growth(-displacement(high), width, -u)
    shift = (log_below - log_above) * 0.5 + displacement(loc)
    z = noise * displacement(scale.log()).exp() + scale.detach().divide(shift)
    log_slope = _log_slope(u, width) + log_below + log_above + displacement(width.log())
    return value, normal.log_density(z, scale.log().detach()) - log_slope


def through_draw(noise: Tensor, *arguments: Any, dtype: torch.dtype) -> tuple[Tensor]:
    *parameters, value = arguments
    u, passes = _drawn(noise, parameters, dtype)
    shift = torch.where(passes, displacement(value), 0.0)
    still = [each.detach() for each in parameters]
    return (torch.where(passes, displacement(_log_prob_near(noise, u, shift, still)), 0.0),)


def own_log_prob(noise: Tensor, *arguments: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    *parameters, value = arguments
    u, passes = _drawn(noise, parameters, dtype)
    passes = passes & cancels_well(parameters[1].detach().value(), dtype)
    shift = torch.where(passes, displacement(value), 0.0)
    by_value = _log_prob_near(noise, u, shift, stopped(~passes, *parameters))
    again, total = rsample_and_log_prob(noise, *stopped(passes, *parameters))
    return again.detach(), total + torch.where(passes, displacement(by_value), 0.0)


def log_prob(
    value: Tensor, loc: Tensor, scale: Positive, low: Tensor, high: Tensor
) -> tuple[Tensor]:
    below, above = value - low, high - value
    u = log_of_ratio(below, above, value * 2 - (low + high)) * 0.5
    log_slope = below.log() + (above / (high - low) * 2).log()
    return (normal.log_prob(u, loc, scale)[0] - log_slope,)


def by_hand() -> dict[str, ByHand]:
    def forward(noise: Tensor, loc: Tensor, scale: Positive, low: Tensor, high: Tensor) -> Forward:
        (u,), width = normal.rsample(noise, loc, scale), high - low
        size, tanh = u.abs(), u.tanh()
        near_share = (size * -2).sigmoid_()
        # As `squash`, to the bit. On a CPU `lerp` chooses in a fraction of the time of `where`.
        is_negative = torch.lt(u, 0, out=torch.empty_like(u))
        is_central = torch.lt(size, 0.5, out=size)
        to_bound = width * near_share
        from_bound = torch.lerp(high - to_bound, low + to_bound, is_negative)
        middle = torch.add(low * 0.5, high, alpha=0.5)  # `lerp` needs both choices to be finite
        value = from_bound.lerp_((width * 0.5 * tanh).add_(middle), is_central)
        log_prob = normal.log_density(noise, scale.log()) - _log_slope(u, width)
        return (value, log_prob), (noise, scale, tanh, near_share, to_bound)

    def of_draw(gradient: Tensor, *kept: Any) -> Backward:
        noise, scale, _, near_share, to_bound = kept
        to_loc = torch.addcmul(to_bound, to_bound, near_share, value=-1).mul_(2).mul_(gradient)
        return None, lambda: to_loc, lambda: scale.from_value(to_loc * noise)

    def of_log_prob(gradient: Tensor, *kept: Any) -> Backward:
        noise, scale, tanh, *_ = kept
        to_loc = (gradient * tanh).mul_(2)
        return (
            None,
            lambda: to_loc,
            lambda: scale.from_value(to_loc * noise) - scale.from_log(gradient),
        )

    return {"rsample_and_log_prob": ByHand(forward, [of_draw, of_log_prob], constants=[0, 3, 4])}


def _drawn(noise: Tensor, parameters: Parameters, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """u as a constant, and where its value can carry the log-prob's gradient."""
    loc, scale, low, high = (each.detach() for each in parameters)
    (u,) = normal.rsample(noise, loc, scale)
    slope = _log_slope(u, high - low).exp()
    return u, passes_through_draw(slope * scale.value().clamp(max=1), dtype)


def _log_prob_near(noise: Tensor, u: Tensor, shift: Tensor | float, at: Parameters) -> Tensor:
    """The log-prob of the value at the constant u, whose displacement is `shift`."""
    loc, scale, low, high = at
    width = high - low
    # Its distances to the bounds change as it or they move.
    log_below = _log_growth(shift - displacement(low), width.detach(), u)
    log_above = _log_growth(displacement(high) - shift, width.detach(), -u)
    z = restandardize(noise, (log_below - log_above) * 0.5 - displacement(loc), scale)
    log_slope = _log_slope(u, width.detach()) + log_below + log_above - displacement(width.log())
    return normal.log_density(z, scale.log()) - log_slope


def _log_slope(u: Tensor, width: Tensor) -> Tensor:
    # Past 40, softplus is the identity even in float64. DTensor can't differentiate logsigmoid.
    both_ways = softplus(u * 2, threshold=40) + softplus(u * -2, threshold=40)
    return (width.log() + math.log(2)) - both_ways


def _log_growth(change: Tensor, width: Tensor, u: Tensor) -> Tensor:
    """log(1 + change / distance), for the distance from `low` of the value at u."""
    # Floored, so that a change of 0 stays 0 where the value has met the bound.
    distance = (width * torch.sigmoid(u * 2)).clamp(min=torch.finfo(u.dtype).smallest_normal)
    return torch.log1p(change / distance)


# The same map squashes both sides of a KL, which leaves it as it was.
OPS = FamilyOps(
    "tanh_normal",
    sys.modules[__name__],
    {**PARAMETERS, "low": LOW, "high": HIGH},
    NORMAL,
    kl=NORMAL_OPS.kl,
)
