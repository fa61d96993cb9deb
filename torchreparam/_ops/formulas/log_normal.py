"""LogNormal's ops in plain torch. The twins are in csrc/math/families/log_normal.h."""

import sys

import torch
from torch import Tensor

from torchreparam._ops.engine.domains import ABOVE_ZERO
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive, stopped
from torchreparam._ops.engine.noise import NORMAL
from torchreparam._ops.formulas.elementary import (
    cancels_well,
    displacement,
    floored,
    passes_through_draw,
)
from torchreparam._ops.formulas.location_scale import PARAMETERS, restandardize
from torchreparam._ops.formulas.normal import OPS as NORMAL_OPS
from torchreparam._ops.formulas.normal import normal

Pair = tuple[Tensor, Tensor]


def rsample(noise: Tensor, loc: Tensor, scale: Positive, *, dtype: torch.dtype) -> tuple[Tensor]:
    return (_exp(normal.rsample(noise, loc, scale)[0], dtype),)


def rsample_and_log_prob(
    noise: Tensor, loc: Tensor, scale: Positive, *, dtype: torch.dtype
) -> Pair:
    (u,) = normal.rsample(noise, loc, scale)
    return _exp(u, dtype), normal.log_density(noise, scale.log()) - u


def sample_and_log_prob(noise: Tensor, loc: Tensor, scale: Positive, *, dtype: torch.dtype) -> Pair:
    u, log_prob = normal.sample_and_log_prob(noise, loc, scale)
    return _exp(u, dtype), log_prob - u


def path_only(noise: Tensor, loc: Tensor, scale: Positive, *, dtype: torch.dtype) -> Pair:
    (value,) = rsample(noise, loc, scale, dtype=dtype)
    loc, scale = stopped(_passes(value, scale, dtype), loc, scale)
    (u,) = normal.rsample(noise, loc, scale)
    z = noise * displacement(scale.log()).exp() + scale.detach().divide(displacement(loc))
    return value, normal.log_density(z, scale.detach().log()) - u


def through_draw(
    noise: Tensor, loc: Tensor, scale: Positive, value: Tensor, *, dtype: torch.dtype
) -> tuple[Tensor]:
    loc, scale = loc.detach(), scale.detach()
    (drawn,) = rsample(noise, loc, scale, dtype=dtype)
    return (_change(noise, loc, scale, value, drawn, _passes(drawn, scale, dtype)),)


def own_log_prob(
    noise: Tensor, loc: Tensor, scale: Positive, value: Tensor, *, dtype: torch.dtype
) -> Pair:
    (drawn,) = rsample(noise, loc.detach(), scale.detach(), dtype=dtype)
    passes = _passes(drawn, scale, dtype) & cancels_well(scale.detach().value(), dtype)
    _, total = rsample_and_log_prob(noise, *stopped(passes, loc, scale), dtype=dtype)
    loc, scale = stopped(~passes, loc, scale)
    return drawn, total + _change(noise, loc, scale, value, drawn, passes)


def log_prob(value: Tensor, loc: Tensor, scale: Positive) -> tuple[Tensor]:
    u = value.log()
    return (normal.log_prob(u, loc, scale)[0] - u.clamp(min=-1000.0),)  # not inf - inf at 0


def entropy(loc: Tensor, scale: Positive) -> tuple[Tensor]:
    return (normal.entropy(scale)[0] + loc,)


def _exp(u: Tensor, dtype: torch.dtype) -> Tensor:
    return floored(u.detach().exp(), u, dtype)


def _passes(value: Tensor, scale: Positive, dtype: torch.dtype) -> Tensor:
    """Where the value can carry the log-prob's gradient."""
    stretch = value.detach() * scale.detach().value().clamp(max=1)
    return passes_through_draw(stretch, dtype) & passes_through_draw(value.detach(), dtype)


def _change(
    noise: Tensor, loc: Tensor, scale: Positive, value: Tensor, drawn: Tensor, passes: Tensor
) -> Tensor:
    """Zero, with the gradient of the value's log-prob where that passes. `drawn` is a constant."""
    shift = (torch.where(passes, displacement(value), 0.0) / drawn).log1p()
    z = restandardize(noise, shift - displacement(loc), scale)
    return torch.where(passes, displacement(normal.log_density(z, scale.log()) - shift), 0.0)


# The same map is applied on both sides of a KL, which leaves it as it was.
OPS = FamilyOps("log_normal", sys.modules[__name__], PARAMETERS, NORMAL, ABOVE_ZERO, NORMAL_OPS.kl)
