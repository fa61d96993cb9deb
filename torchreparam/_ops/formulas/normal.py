"""The Normal's ops in plain torch. The twins are in csrc/math/families/normal.h."""

import math

import torch
from torch import Tensor

from torchreparam._frame.arguments import gradients_are_off
from torchreparam._ops.engine.elementwise import Op, Spread
from torchreparam._ops.engine.left_out import MODERATE
from torchreparam._ops.engine.portable import is_for_onnx
from torchreparam._ops.engine.validate import has_values, lies_within
from torchreparam._runtime._torch_private import is_exporting, is_in_transform

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def log_density(z: Tensor, log_scale: Tensor) -> Tensor:
    return (z * -0.5) * z - (log_scale + LOG_ROOT_TWO_PI)


def normal_rsample(noise: Tensor, loc: Tensor, spread: Spread) -> tuple[Tensor]:
    # Two roundings, as in torch, so that a seed gives torch's draws to the bit.
    return (loc + spread.scale() * noise,)


def normal_log_prob(value: Tensor, loc: Tensor, spread: Spread) -> tuple[Tensor]:
    log_scale = spread.log_scale()
    return (log_density(z_score(value, loc, spread, log_scale), log_scale),)


def normal_rsample_and_log_prob(
    noise: Tensor, loc: Tensor, spread: Spread
) -> tuple[Tensor, Tensor]:
    (sample,) = normal_rsample(noise, loc, spread)
    # The log-prob does not change with `loc`, but `autograd.grad` must be able to ask. A sum over
    # none of it saves nothing for backward. An ONNX exporter would take that for an empty shape.
    zero = 0.0 if is_for_onnx() else loc.unsqueeze(0)[:0].sum(0)
    return sample, log_density(noise, spread.log_scale() + zero)


def normal_sample_and_log_prob(noise: Tensor, loc: Tensor, spread: Spread) -> tuple[Tensor, Tensor]:
    (sample,) = normal_rsample(noise, loc.detach(), spread.detach())
    return sample, log_density(restandardize(noise, -displacement(loc), spread), spread.log_scale())


def normal_path_only(
    noise: Tensor, loc: Tensor, spread: Spread, *, least: float
) -> tuple[Tensor, Tensor]:
    (sample,) = normal_rsample(noise, loc, spread)
    passes = passes_through_draw(spread.detach().scale(), least)
    log_scale = spread.log_scale()
    stretch, shift = (torch.where(passes, 0.0, displacement(each)) for each in (log_scale, loc))
    z = noise * stretch.exp() + spread.detach().divide(shift)
    return sample, log_density(z, log_scale.detach())


def normal_through_draw(
    noise: Tensor, loc: Tensor, spread: Spread, sample: Tensor, *, least: float
) -> tuple[Tensor]:
    scale = spread.detach().scale()
    passes = passes_through_draw(scale, least)
    shift = torch.where(passes, displacement(sample), 0.0) / torch.where(passes, scale, 1.0)
    return ((shift * -0.5 - noise) * shift,)


def passes_through_draw(stretch: Tensor, least: float) -> Tensor:
    return (stretch >= least) & (stretch < 2.0**40)


def normal_entropy(spread: Spread) -> tuple[Tensor]:
    return (spread.log_scale() + (0.5 + LOG_ROOT_TWO_PI),)


def z_score(value: Tensor, loc: Tensor, spread: Spread, log_scale: Tensor) -> Tensor:
    """`(value - loc) / scale`, for a result that squares it.

    No factor in its derivatives is infinite, so an element that is masked out gets a gradient of 0
    and not 0 * inf. Where z is infinite, two factors of the largest number overflow in its place.
    The scale's gradient goes through the caller's `log_scale`, so that its terms cancel before they
    are divided by the scale.
    """
    if has_values(value, loc, spread.tensor) and is_moderate(spread):
        z = spread.divide(value - loc)
        if lies_within(z, -MODERATE, MODERATE):
            return z  # nothing can overflow, so a quarter of the steps below will do
    if gradients_are_off():
        return spread.standardize(value, loc)
    still, largest = spread.detach(), torch.finfo(value.dtype).max
    z = still.standardize(value.detach(), loc.detach())
    shift = still.divide(displacement(value) - displacement(loc))
    steepness = (z.abs() - largest).clamp(1.0, largest)  # 1 for a finite z, with no mask to save
    moved = z.clamp(-largest, largest) + shift * steepness
    return moved * torch.exp(-displacement(log_scale))


def is_moderate(spread: Spread) -> bool:
    return lies_within(*spread.watched()[0])


def restandardize(noise: Tensor, shift: Tensor, spread: Spread) -> Tensor:
    """`(sample - loc) / scale` of a sample that is held still, with the noise for its value.

    `shift` is the displacement of `sample - loc`.
    """
    return noise * torch.exp(-displacement(spread.log_scale())) + spread.divide(shift)


def displacement(x: Tensor) -> Tensor:
    """Zero, with the gradient of `x`. It is zero for an infinite `x` too."""
    if torch.compiler.is_compiling() and not is_in_transform() and not is_exporting():
        # `nan_to_num` saves a mask, and Inductor takes longer to store one than for all the rest.
        zero = x.clone()
        zero.detach().zero_()
        return zero
    if is_for_onnx():  # which has no gradients, and whose `nan_to_num` gives a scalar a dimension
        return torch.zeros_like(x)
    return torch.nan_to_num(x - x.detach(), nan=0.0)


rsample = Op(normal_rsample, spreads=(1,), draws=True)
log_prob = Op(normal_log_prob, spreads=(2,), summed=0)
rsample_and_log_prob = Op(normal_rsample_and_log_prob, spreads=(1,), draws=True, summed=1)
sample_and_log_prob = Op(normal_sample_and_log_prob, spreads=(1,), draws=True, summed=1)
_through_draw = Op(normal_through_draw, spreads=(1,), draws=True, summed=0, routed=True)
path_only = Op(
    normal_path_only, spreads=(1,), draws=True, summed=1, sequel=_through_draw, routed=True
)
entropy = Op(normal_entropy, spreads=(0,), summed=0)
