"""TanhNormal's ops in plain torch. The twins are in csrc/math/families/tanh_normal.h.

The value is `low + (high - low) * sigmoid(2 u)`. With `below = value - low` and
`above = high - value`, u is `log(below / above) / 2`, and the squash's slope is
`2 below above / (high - low)`.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchreparam._ops.engine.elementwise import Op, Spread
from torchreparam._ops.formulas.normal import (
    displacement,
    log_density,
    normal_log_prob,
    normal_rsample,
    passes_through_draw,
    restandardize,
)
from torchreparam._ops.formulas.normal_kl import log_of_ratio


def squash(u: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Measured from the middle or from a bound, whichever is nearer."""
    width, negative = high - low, u < 0
    to_bound = width * torch.sigmoid(torch.where(negative, u, -u) * 2)
    from_bound = torch.where(negative, low + to_bound, high - to_bound)
    return torch.where(u.abs() < 0.5, (low + high + width * u.tanh()) * 0.5, from_bound)


def tanh_normal_rsample(
    noise: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor
) -> tuple[Tensor]:
    return (squash(normal_rsample(noise, loc, spread)[0], low, high),)


def tanh_normal_rsample_and_log_prob(
    noise: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    (u,) = normal_rsample(noise, loc, spread)
    return squash(u, low, high), log_density(noise, spread.log_scale()) - _log_slope(u, high - low)


def tanh_normal_sample_and_log_prob(
    noise: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    (u,) = normal_rsample(noise, loc.detach(), spread.detach())
    log_prob = _log_prob_near(noise, u, 0.0, loc, spread, low, high)
    return squash(u, low.detach(), high.detach()), log_prob


def tanh_normal_path_only(
    noise: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor, *, least: float
) -> tuple[Tensor, Tensor]:
    (value,) = tanh_normal_rsample(noise, loc, spread, low, high)
    _, passes = _drawn(noise, loc, spread, low, high, least)
    loc, spread, low, high = _stopped(passes, loc, spread, low, high)
    (u,) = normal_rsample(noise, loc, spread)
    width = high - low
    # The value moves, and is scored against bounds that stand still.
    log_below = _log_growth(displacement(low), width, u)
    log_above = _log_growth(-displacement(high), width, -u)
    shift = (log_below - log_above) * 0.5 + displacement(loc)
    z = noise * displacement(spread.log_scale()).exp() + spread.detach().divide(shift)
    log_slope = _log_slope(u, width) + log_below + log_above + displacement(width.log())
    return value, log_density(z, spread.log_scale().detach()) - log_slope


def tanh_normal_through_draw(
    noise: Tensor,
    loc: Tensor,
    spread: Spread,
    low: Tensor,
    high: Tensor,
    value: Tensor,
    *,
    least: float,
) -> tuple[Tensor]:
    u, passes = _drawn(noise, loc, spread, low, high, least)
    shift = torch.where(passes, displacement(value), 0.0)
    still = loc.detach(), spread.detach(), low.detach(), high.detach()
    return (torch.where(passes, displacement(_log_prob_near(noise, u, shift, *still)), 0.0),)


def tanh_normal_own_log_prob(
    noise: Tensor,
    loc: Tensor,
    spread: Spread,
    low: Tensor,
    high: Tensor,
    value: Tensor,
    *,
    least: float,
) -> tuple[Tensor, Tensor]:
    parameters = loc, spread, low, high
    u, passes = _drawn(noise, *parameters, least)
    passes = passes & (spread.detach().scale() >= 2.0**-9)
    shift = torch.where(passes, displacement(value), 0.0)
    by_value = _log_prob_near(noise, u, shift, *_stopped(~passes, *parameters))
    again, total = tanh_normal_rsample_and_log_prob(noise, *_stopped(passes, *parameters))
    return again.detach(), total + torch.where(passes, displacement(by_value), 0.0)


def tanh_normal_log_prob(
    value: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor
) -> tuple[Tensor]:
    below, above = value - low, high - value
    u = log_of_ratio(below, above, value * 2 - (low + high)) * 0.5
    log_slope = below.log() + (above / (high - low) * 2).log()
    return (normal_log_prob(u, loc, spread)[0] - log_slope,)


def _drawn(
    noise: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor, least: float
) -> tuple[Tensor, Tensor]:
    """u as a constant, and where its value can carry the log-prob's gradient."""
    (u,) = normal_rsample(noise, loc.detach(), spread.detach())
    slope = _log_slope(u, (high - low).detach()).exp()
    return u, passes_through_draw(slope * spread.detach().scale().clamp(max=1), least)


def _stopped(
    where: Tensor, loc: Tensor, spread: Spread, low: Tensor, high: Tensor
) -> tuple[Tensor, Spread, Tensor, Tensor]:
    """The parameters, with no gradient from these elements."""
    loc, raw, low, high = (
        torch.where(where, each.detach(), each) for each in (loc, spread.tensor, low, high)
    )
    return loc, Spread(raw, spread.is_log), low, high


def _log_prob_near(
    noise: Tensor,
    u: Tensor,
    shift: Tensor | float,
    loc: Tensor,
    spread: Spread,
    low: Tensor,
    high: Tensor,
) -> Tensor:
    """The log-prob of the value at the constant u, whose displacement is `shift`."""
    width = high - low
    # Its distances to the bounds change as it or they move.
    log_below = _log_growth(shift - displacement(low), width.detach(), u)
    log_above = _log_growth(displacement(high) - shift, width.detach(), -u)
    z = restandardize(noise, (log_below - log_above) * 0.5 - displacement(loc), spread)
    log_slope = _log_slope(u, width.detach()) + log_below + log_above - displacement(width.log())
    return log_density(z, spread.log_scale()) - log_slope


def _log_slope(u: Tensor, width: Tensor) -> Tensor:
    # Past 40, softplus is the identity even in float64. DTensor can't differentiate logsigmoid.
    both_ways = softplus(u * 2, threshold=40) + softplus(u * -2, threshold=40)
    return (width.log() + math.log(2)) - both_ways


def _log_growth(change: Tensor, width: Tensor, u: Tensor) -> Tensor:
    """log(1 + change / distance), for the distance from `low` of the value at u."""
    # Floored, so that a change of 0 stays 0 where the value has met the bound.
    distance = (width * torch.sigmoid(u * 2)).clamp(min=torch.finfo(u.dtype).smallest_normal)
    return torch.log1p(change / distance)


rsample = Op(tanh_normal_rsample, spreads=(1,), draws=True)
rsample_and_log_prob = Op(tanh_normal_rsample_and_log_prob, spreads=(1,), draws=True, summed=1)
sample_and_log_prob = Op(tanh_normal_sample_and_log_prob, spreads=(1,), draws=True, summed=1)
_through_draw = Op(tanh_normal_through_draw, spreads=(1,), draws=True, summed=0, routed=True)
path_only = Op(
    tanh_normal_path_only, spreads=(1,), draws=True, summed=1, sequel=_through_draw, routed=True
)
own_log_prob = Op(tanh_normal_own_log_prob, spreads=(1,), draws=True, summed=1, routed=True)
log_prob = Op(tanh_normal_log_prob, spreads=(2,), summed=0)
