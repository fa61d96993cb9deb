"""The formulas of `loc + scale * z`. The twins are in csrc/math/families/location_scale.h."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward, can_look, is_finite
from torchreparam._ops.engine.domains import REAL, SCALE
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.portable import is_for_onnx
from torchreparam._ops.formulas.elementary import displacement, passes_through_draw

PARAMETERS = {"loc": REAL, "scale": SCALE}


class LocationScale(ABC):
    """A family says what the law of z is."""

    #: That of z.
    standard_entropy: float
    has_linear_draw = True

    @abstractmethod
    def standard(self, noise: Tensor) -> Tensor:
        """z."""

    @abstractmethod
    def log_density(self, z: Tensor, log_scale: Tensor | float) -> Tensor:
        """That of the value."""

    @abstractmethod
    def descent(self, z: Tensor) -> Tensor:
        """Minus the slope of the log-density of z."""

    def z_score(self, value: Tensor, loc: Tensor, scale: Positive, log_scale: Tensor) -> Tensor:
        """The scale's gradient goes through its log, so that its terms cancel before they are
        divided by the scale."""
        return scale.detach().standardize(value, loc) * torch.exp(-displacement(log_scale))

    def rsample(self, noise: Tensor, loc: Tensor, scale: Positive) -> tuple[Tensor]:
        # Two roundings, as in torch, so that a seed gives torch's Normal draws to the bit.
        return (loc + scale.value() * self.standard(noise),)

    def log_prob(self, value: Tensor, loc: Tensor, scale: Positive) -> tuple[Tensor]:
        log_scale = scale.log()
        return (self.log_density(self.z_score(value, loc, scale, log_scale), log_scale),)

    def rsample_and_log_prob(
        self, noise: Tensor, loc: Tensor, scale: Positive
    ) -> tuple[Tensor, Tensor]:
        z = self.standard(noise)
        # The log-prob does not change with `loc`, but `autograd.grad` must be able to ask. A sum
        # over none of it saves nothing for backward. ONNX would take that for an empty shape.
        zero = 0.0 if is_for_onnx() else loc.unsqueeze(0)[:0].sum(0)
        return loc + scale.value() * z, self.log_density(z, scale.log() + zero)

    def sample_and_log_prob(
        self, noise: Tensor, loc: Tensor, scale: Positive
    ) -> tuple[Tensor, Tensor]:
        z = self.standard(noise)
        sample = loc.detach() + scale.detach().value() * z
        return sample, self.log_density(restandardize(z, -displacement(loc), scale), scale.log())

    def path_only(
        self, noise: Tensor, loc: Tensor, scale: Positive, *, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        z, size, log_scale = self.standard(noise), scale.value(), scale.log()
        passes = passes_through_draw(size.detach(), dtype)
        stretch, shift = (torch.where(passes, 0.0, displacement(each)) for each in (log_scale, loc))
        moved = z * stretch.exp() + scale.detach().divide(shift)
        return loc + size * z, self.log_density(moved, log_scale.detach())

    def through_draw(
        self, noise: Tensor, loc: Tensor, scale: Positive, sample: Tensor, *, dtype: torch.dtype
    ) -> tuple[Tensor]:
        z, size = self.standard(noise), scale.detach().value()
        passes = passes_through_draw(size, dtype)
        shift = torch.where(passes, displacement(sample), 0.0) / torch.where(passes, size, 1.0)
        log_density = self.log_density(z + shift, 0.0)
        return (log_density - log_density.detach(),)

    def entropy(self, scale: Positive) -> tuple[Tensor]:
        return (scale.log() + self.standard_entropy,)

    def by_hand(self) -> dict[str, ByHand]:
        def draw(noise: Tensor, loc: Tensor, scale: Positive) -> Forward:
            z = self.standard(noise)
            return [loc + scale.value() * z], (z, scale)

        def draw_and_score(noise: Tensor, loc: Tensor, scale: Positive) -> Forward:
            (value,), kept = draw(noise, loc, scale)
            return (value, self.log_density(kept[0].expand_as(value), scale.log())), kept

        def score(value: Tensor, loc: Tensor, scale: Positive) -> Forward:
            z = standardized(value, loc, scale)
            return [self.log_density(z, scale.log())], (z, scale)

        def of_draw(gradient: Tensor, z: Tensor, scale: Positive) -> Backward:
            return None, lambda: gradient, lambda: scale.from_value(gradient * z)

        def of_own_score(gradient: Tensor, z: Tensor, scale: Positive) -> Backward:
            return None, None, lambda: scale.from_log(-gradient)

        def of_score(gradient: Tensor, z: Tensor, scale: Positive) -> Backward:
            """The first input is the value, or else the noise of one that is held still."""
            pull = gradient * self.descent(z)
            to_loc = scale.divide(pull)
            return (
                lambda: -to_loc,
                lambda: to_loc,
                lambda: scale.from_log(pull.mul_(z).sub_(gradient)),
            )

        return {
            "rsample": ByHand(draw, [of_draw], constants=[0]),
            "rsample_and_log_prob": ByHand(draw_and_score, [of_draw, of_own_score], constants=[0]),
            "sample_and_log_prob": ByHand(draw_and_score, [None, of_score], constants=[0]),
            "log_prob": ByHand(score, [of_score]),
        }


def standardized(value: Tensor, loc: Tensor, scale: Positive) -> Tensor:
    """`scale.standardize`, for a `ByHand`."""
    if can_look(value) and is_finite(difference := value - loc):
        return scale.divide(difference)
    return scale.standardize(value, loc)


def restandardize(z: Tensor, shift: Tensor, scale: Positive) -> Tensor:
    """`(sample - loc) / scale` of a sample that is held still, with z for its value.

    `shift` is the displacement of `sample - loc`.
    """
    return z * torch.exp(-displacement(scale.log())) + scale.divide(shift)


def standardize_within(
    value: Tensor, loc: Tensor, scale: Positive, lowest: float, highest: float
) -> tuple[Tensor, Tensor]:
    """z, with 0 where a result has reached its limit; and a tensor that is ±inf just there.

    An infinite bound is common (a one-sided truncation), and must not give `scale` a NaN gradient.
    """
    z = scale.standardize(value, loc).detach()
    endless = (z <= lowest) | (z >= highest)
    value, loc = torch.where(endless, 0.0, value), torch.where(endless, 0.0, loc)
    return scale.standardize(value, loc), torch.where(endless, z * math.inf, 0.0)
