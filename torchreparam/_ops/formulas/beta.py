"""The Beta's ops in plain torch. The twins are in csrc/math/families/beta.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.domains import CONCENTRATION, FRACTION, REAL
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
    passes_through_draw,
)
from torchreparam._ops.formulas.gamma_core import FOLLOW, relative_logs
from torchreparam._ops.formulas.latent import Saturating
from torchreparam._ops.formulas.stirling import LOG_ROOT_TWO_PI


class _Shape:
    def __init__(self, concentration1: Positive, concentration0: Positive) -> None:
        self.first, self.second = concentration_of(concentration1), concentration_of(concentration0)
        self.means = _means(concentration1, concentration0)
        is_first = self.first.log > self.second.log
        log = torch.where(is_first, self.first.log, self.second.log)
        log_total = log - torch.where(is_first, *self.means).log()
        self.total = Concentration(self.first.a + self.second.a, log_total)

    def log_height(self) -> Tensor:
        total = self.total.log
        return ((total - self.first.log) + (total - self.second.log) + total) / 2

    def at_mean(self) -> Tensor:
        rests = self.total.rest() - self.first.rest() - self.second.rest()
        return rests - LOG_ROOT_TWO_PI + self.log_height()


def _means(concentration1: Positive, concentration0: Positive) -> tuple[Tensor, Tensor]:
    """Each one's share of their sum, also where that is out of range."""
    a, b = concentration1.value(), concentration0.value()
    logit = concentration1.log() - concentration0.log()
    is_usual = (a + b >= 2.0**-100) & (a + b < torch.inf)
    total = (a + b).masked_fill(~is_usual, 1)
    return (
        torch.where(is_usual, a / total, logit.sigmoid()),
        torch.where(is_usual, b / total, (-logit).sigmoid()),
    )


class _Draw:
    """Both sides of a value, and the relative log of each."""

    def __init__(self, difference: Tensor, means: tuple[Tensor, Tensor]) -> None:
        is_low = difference < 0
        low, high = difference.masked_fill(~is_low, 0), -difference.masked_fill(is_low, 0)
        first, second = means[0] * low.exp(), means[1] * high.exp()
        total, least = first + second, low + high
        self.x, self.y = first / total, second / total
        # The sum is 1 plus this. Its log's derivatives are taken from this too where it is small.
        change = torch.where(is_low, *means) * torch.where(
            least > -1, above_tangent(least) + least, least.exp() - 1
        )
        is_near = change > -0.5
        log_total = torch.where(is_near, change.masked_fill(~is_near, 0).log1p(), total.log())
        self.u, self.v = low - log_total, high - log_total


class _Beta(Saturating):
    """A draw's place is the difference of its latents: its logit, less that of the mean."""

    count = 2

    def place(self, *latents: Tensor) -> Tensor:
        return latents[0] - latents[1]

    def value(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        draw, limits = _Draw(place.detach(), _means(*_still(parameters))), torch.finfo(dtype)
        x, y = draw.x.clamp(min=limits.tiny), draw.y.clamp(min=limits.tiny)
        # The sigmoid's change, for a change of 0 in the logit, with no difference that cancels.
        growth = displacement(place + _logit(*parameters)).exp() - 1
        return x.clamp(max=1 - limits.eps / 2) + x * y * growth / (1 + x * growth)

    def density(self, place: Tensor, parameters: Sequence[Any]) -> Tensor:
        shape = _Shape(*parameters)
        draw = _Draw(place, shape.means)
        return shape.at_mean() - (shape.first.cost_at(draw.u) + shape.second.cost_at(draw.v))

    def moved(self, place: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
        return place + displacement(_logit(*old)) - displacement(_logit(*new))

    def nudged(self, place: Tensor, parameters: Sequence[Any], change: Tensor) -> Tensor:
        draw = _Draw(place, _means(*parameters))
        return place + (change / draw.x).log1p() - (-change / draw.y).log1p()

    def passes(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        draw = _Draw(place, _means(*parameters))
        return passes_through_draw(draw.x * draw.y, dtype)

    def cancels(self, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return cancels_well((parameters[0].value() * _means(*parameters)[1]).rsqrt(), dtype)

    def log_prob(
        self, value: Tensor, concentration1: Positive, concentration0: Positive
    ) -> tuple[Tensor]:
        shape = _Shape(concentration1, concentration0)
        excess = shape.second.a * value - shape.first.a * (1 - value)
        log_prob = shape.at_mean()
        sides = (shape.first, value, excess), (shape.second, 1 - value, -excess)
        for (own, side, change), mean in zip(sides, shape.means, strict=True):
            offset = shape.total.log - own.log
            t = log_of_quotient(change / own.a, side / mean, log_of_value(side, own.a) + offset)
            log_prob = log_prob - own.cost(t, change)
        return (log_prob,)

    def entropy(self, concentration1: Positive, concentration0: Positive) -> tuple[Tensor]:
        shape = _Shape(concentration1, concentration0)
        of_sum = shape.total.entropy_rest() + (shape.total.slope() - 0.5) / shape.total.a
        rests = shape.first.entropy_rest() + shape.second.entropy_rest() - of_sum
        return (rests + (LOG_ROOT_TWO_PI + 0.5 - shape.log_height()),)

    def kl(
        self,
        p_concentration1: Positive,
        p_concentration0: Positive,
        q_concentration1: Positive,
        q_concentration0: Positive,
    ) -> tuple[Tensor]:
        p, q = (
            _Shape(p_concentration1, p_concentration0),
            _Shape(q_concentration1, q_concentration0),
        )
        changes = q.first.a - p.first.a, q.second.a - p.second.a
        of_totals, log_total = shape_kl(p.total, q.total, changes[0] + changes[1])
        kl = -of_totals
        for own, other, change in zip(
            (p.first, p.second), (q.first, q.second), changes, strict=True
        ):
            of_shapes, log = shape_kl(own, other, change)
            kl = kl + of_shapes + other.a * above_tangent(log_total - log)
        return (kl,)


def _logit(concentration1: Positive, concentration0: Positive) -> Tensor:
    return concentration1.log() - concentration0.log()


def _still(parameters: Sequence[Positive]) -> list[Positive]:
    return [each.detach() for each in parameters]


OPS = FamilyOps(
    "beta",
    _Beta(),
    {"concentration1": CONCENTRATION, "concentration0": CONCENTRATION},
    Latents({"t1": REAL, "t0": REAL}, 2, relative_logs, FOLLOW),
    FRACTION,
)
