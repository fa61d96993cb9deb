"""The ops of Student's t in plain torch. The twins are in csrc/math/families/student_t.h."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.domains import CONCENTRATION, REAL, SCALE
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.latents import Latents
from torchreparam._ops.engine.noise import drawn_noise
from torchreparam._ops.formulas.elementary import displacement, passes_through_draw
from torchreparam._ops.formulas.gamma_core import follow, relative_logs
from torchreparam._ops.formulas.latent import FromLatents
from torchreparam._ops.formulas.location_scale import restandardize
from torchreparam._ops.formulas.stirling import LOG_ROOT_TWO_PI, Stirling

# From this df on it is a Normal, to the last digit.
_MOST = 2.0**100


class _Freedom:
    """Half of df, and that plus 1/2."""

    def __init__(self, df: Positive) -> None:
        self.df, self.log = df.value().clamp(max=_MOST), df.log().clamp(max=math.log(_MOST))
        self.half = Stirling(self.df / 2, self.log - math.log(2))
        self.next = Stirling(self.half.a + 0.5, (self.half.a + 0.5).log())
        is_large = self.df > 1
        of_large = (1 / self.df.masked_fill(~is_large, 1)).log1p()
        self.log_step = torch.where(is_large, of_large, self.df.log1p() - self.log)

    def log_density(self, z: Tensor, log_size: Tensor, log_scale: Tensor) -> Tensor:
        """`z` is 0 where it is far, and `log_size`, the log of its size, is 0 where it is not."""
        is_far = (z == 0) & (log_size != 0)
        log_sum = torch.where(is_far, log_size * 2 - self.log, (z * (z / self.df)).log1p())
        rests = self.next.rest() - self.half.rest() + (self.half.a * self.log_step - 0.5)
        return rests - (log_scale + LOG_ROOT_TWO_PI) - self.next.a * log_sum

    def is_far(self, z: Tensor) -> Tensor:
        return z.detach().abs() >= self.df.detach().sqrt() * 2.0**30


class _StudentT(FromLatents):
    """A draw's place is z, the value in scales from `loc`."""

    count = 3

    def place(self, *latents: Tensor) -> Tensor:
        return latents[1] * (latents[0] / -2).exp()

    def value(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return parameters[1] + parameters[2].value() * place

    def density(self, place: Tensor, parameters: Sequence[Any]) -> Tensor:
        freedom = _Freedom(parameters[0])
        is_far = freedom.is_far(place)
        log_size = torch.where(is_far, place, 1.0).abs().log()
        return freedom.log_density(torch.where(is_far, 0.0, place), log_size, parameters[2].log())

    def moved(self, place: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
        shift = displacement(old[1]) - displacement(new[1])
        return restandardize(place * displacement(old[2].log()).exp(), shift, new[2])

    def nudged(self, place: Tensor, parameters: Sequence[Any], change: Tensor) -> Tensor:
        return place + change / parameters[2].value()

    def passes(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        scale = parameters[2].value()
        stretch = scale * place.abs().clamp(min=1)
        return passes_through_draw(scale, dtype) & passes_through_draw(stretch, dtype)

    def log_prob(self, value: Tensor, df: Positive, loc: Tensor, scale: Positive) -> tuple[Tensor]:
        freedom = _Freedom(df)
        is_far = freedom.is_far(scale.standardize(value, loc))
        z = scale.standardize(*(torch.where(is_far, 0.0, each) for each in (value, loc)))
        half = torch.where(is_far, value / 2 - loc / 2, 1.0).abs().log()
        log_size = torch.where(is_far, half + (math.log(2) - scale.log()), 0.0)
        return (freedom.log_density(z, log_size, scale.log()),)

    def entropy(self, df: Positive, scale: Positive) -> tuple[Tensor]:
        freedom = _Freedom(df)
        half, slope = freedom.half, freedom.half.slope()
        rests = (half.rest() - slope) - (freedom.next.rest() - freedom.next.slope())
        tails = (freedom.log_step + (0.5 - slope) / half.a) / 2 + rests
        return (scale.log() + (LOG_ROOT_TWO_PI + 0.5) + tails,)


def _latents(
    df: Sequence[Positive], shape: Sequence[int], generator: torch.Generator | None
) -> Tensor:
    """The noise is first, since what torch's sampler takes of a generator depends on all of df."""
    (noise,) = drawn_noise([shape], df[0].tensor.dtype, [df[0].tensor], generator)
    return torch.stack([relative_logs(df, shape, generator, 0.5), noise])


def _follow(df: Positive, t: Tensor) -> tuple[Tensor]:
    return follow(df.log() - math.log(2), t)


_FOLLOW = Op("student_t", "follow", _follow, {"df": CONCENTRATION, "t": REAL})
OPS = FamilyOps(
    "student_t",
    _StudentT(),
    {"df": CONCENTRATION, "loc": REAL, "scale": SCALE},
    Latents({"t": REAL, "normal": REAL}, 1, _latents, _FOLLOW),
)
