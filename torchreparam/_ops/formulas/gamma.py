"""The Gamma's ops in plain torch. The twins are in csrc/math/families/gamma.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.domains import CONCENTRATION, FROM_ZERO, REAL, SCALE
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.latents import Latents
from torchreparam._ops.formulas.concentration import (
    Concentration,
    concentration_of,
    log_of_quotient,
    log_of_value,
    shape_kl,
)
from torchreparam._ops.formulas.elementary import (
    above_tangent,
    cancels_well,
    displacement,
    floored,
    passes_through_draw,
)
from torchreparam._ops.formulas.gamma_core import FOLLOW, relative_logs
from torchreparam._ops.formulas.latent import Saturating
from torchreparam._ops.formulas.stirling import LOG_ROOT_TWO_PI


class _Gamma(Saturating):
    """A draw's place is its relative log."""

    count = 2

    def place(self, *latents: Tensor) -> Tensor:
        return latents[0]

    def value(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        still = [each.detach() for each in parameters]
        return floored(_drawn(place.detach(), *still), place + _log_mean(*parameters), dtype)

    def density(self, place: Tensor, parameters: Sequence[Any]) -> Tensor:
        shape = concentration_of(parameters[0])
        return _height(shape, parameters[1]) - shape.cost_at(place)

    def moved(self, place: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
        return place + displacement(_log_mean(*old)) - displacement(_log_mean(*new))

    def nudged(self, place: Tensor, parameters: Sequence[Any], change: Tensor) -> Tensor:
        return place + (change / _drawn(place, *parameters)).log1p()

    def passes(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return passes_through_draw(_drawn(place, *parameters), dtype)

    def cancels(self, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return cancels_well(parameters[0].value().rsqrt(), dtype)

    def log_rsample(self, concentration: Positive, rate: Positive, t: Tensor) -> tuple[Tensor]:
        return (_log_mean(concentration, rate) + t,)

    def log_prob(self, value: Tensor, concentration: Positive, rate: Positive) -> tuple[Tensor]:
        shape, scaled = concentration_of(concentration), value * rate.value()
        excess, rough = scaled - shape.a, log_of_value(value, shape.a) + (rate.log() - shape.log)
        t = log_of_quotient(excess / shape.a, scaled / shape.a, rough)
        return (_height(shape, rate) - shape.cost(t, excess),)

    def entropy(self, concentration: Positive, rate: Positive) -> tuple[Tensor]:
        shape = concentration_of(concentration)
        return (shape.log / 2 + (LOG_ROOT_TWO_PI + 0.5) - rate.log() + shape.entropy_rest(),)

    def kl(
        self,
        p_concentration: Positive,
        p_rate: Positive,
        q_concentration: Positive,
        q_rate: Positive,
    ) -> tuple[Tensor]:
        p, q = concentration_of(p_concentration), concentration_of(q_concentration)
        of_shapes, log = shape_kl(p, q, q.a - p.a)
        r, s = p_rate.value(), q_rate.value()
        t = log_of_quotient((s - r) / r, s / r, q_rate.log() - p_rate.log()) - log
        return (q.a * above_tangent(t) + of_shapes,)


def _log_mean(concentration: Positive, rate: Positive) -> Tensor:
    return concentration.log() - rate.log()


def _drawn(t: Tensor, concentration: Positive, rate: Positive) -> Tensor:
    root = (t / 2).exp()
    return rate.divide(concentration.value() * root) * root


def _height(shape: Concentration, rate: Positive) -> Tensor:
    """The log-prob of the mean."""
    return rate.log() - (shape.log / 2 + shape.rest() + LOG_ROOT_TWO_PI)


LATENTS = Latents({"t": REAL}, 1, relative_logs, FOLLOW)
OPS = FamilyOps(
    "gamma", _Gamma(), {"concentration": CONCENTRATION, "rate": SCALE}, LATENTS, FROM_ZERO
)
