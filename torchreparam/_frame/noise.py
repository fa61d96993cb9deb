"""The `noise=` argument of a draw: the caller's own values, antithetic pairs or Sobol points."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchreparam._frame.arguments import broadcasts_to
from torchreparam._frame.sobol import sobol_normals
from torchreparam._ops.engine.devices import together
from torchreparam._ops.engine.distributed import agreed, is_distributed
from torchreparam._ops.engine.gates import is_tracked
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.noise import drawn_noise, leader

Noise = Tensor | str | None

_CHOICES = 'noise must be a Tensor, "antithetic", "sobol" or None'


def chosen_noise(
    noise: object,
    sample_shape: torch.Size,
    shapes: Sequence[torch.Size],
    dtype: torch.dtype,
    parameters: Sequence[Tensor],
    generator: torch.Generator | None,
) -> list[Tensor]:
    """Standard Normal noise of `sample_shape + shape` for each member's shape, in `dtype`.

    A result may be a view, of the caller's tensor too, so it must not be edited in place.
    """
    check_generator(generator)
    if isinstance(noise, Tensor):
        if len(shapes) != 1:
            raise TypeError(
                f"one Tensor can't be the noise of {len(shapes)} members: "
                'pass noise="antithetic" or "sobol", or draw from each member with its own'
            )
        return [_given(noise, (*sample_shape, *shapes[0]), dtype, leader(parameters))]
    if not isinstance(noise, str):
        raise TypeError(f"{_CHOICES}, not {type(noise).__name__}")
    if noise not in ("antithetic", "sobol"):
        raise ValueError(f"{_CHOICES}, not {noise!r}")
    if len(sample_shape) == 0:
        raise ValueError(
            f'noise="{noise}" works along the first dimension of sample_shape, which is empty: '
            "pass a sample_shape such as (16,)"
        )
    count, draws = sample_shape[0], [(*sample_shape[1:], *shape) for shape in shapes]
    make = _antithetic if noise == "antithetic" else _sobol
    return make(count, draws, dtype, parameters, generator)


def has_derivative(noise: Noise) -> bool:
    """Whether it is a tensor with a gradient or a tangent, in any enclosing transform."""
    if not isinstance(noise, Tensor):
        return False
    if torch.compiler.is_compiling():
        return noise.requires_grad
    return is_tracked(noise) or forward_ad.unpack_dual(noise).tangent is not None


def _given(noise: Tensor, shape: Sequence[int], dtype: torch.dtype, like: Any) -> Tensor:
    if not noise.is_floating_point():
        raise TypeError(f"noise must be real floating-point, not {noise.dtype}: convert it first")
    if noise.layout != torch.strided or noise.is_nested:
        raise TypeError(
            "noise must be a dense Tensor, not a sparse or nested one: convert it first"
        )
    if noise.device != like.device and not (noise.is_cpu and noise.dim() == 0):
        raise ValueError(
            f"noise is on {noise.device}, but the parameters are on {like.device}: move it there"
        )
    if not broadcasts_to(noise.shape, shape):
        raise ValueError(
            f"noise of shape {tuple(noise.shape)} doesn't broadcast to the draw's {tuple(shape)}: "
            "reshape it, or pass its leading dimensions as sample_shape"
        )
    if is_distributed(noise) and not is_distributed(like):
        raise TypeError("noise is a DTensor, but no parameter is: pass noise.full_tensor()")
    noise = noise.to(dtype)
    if is_distributed(like) and not is_distributed(noise):
        # The first rank's values overwrite the others', so that has to be in a copy.
        noise = agreed(noise.to(like.device, copy=True), like.device_mesh)
    elif noise.device != like.device:
        noise = together([noise, like])[0]
    return noise.expand(shape)


def _antithetic(
    count: int,
    draws: Sequence[Sequence[int]],
    dtype: torch.dtype,
    parameters: Sequence[Tensor],
    generator: torch.Generator | None,
) -> list[Tensor]:
    if count % 2 != 0:
        raise ValueError(
            f'noise="antithetic" draws in pairs, but sample_shape starts with {count}: make it even'
        )
    halves = drawn_noise([(count // 2, *draw) for draw in draws], dtype, parameters, generator)
    return [torch.cat([half, -half]) for half in halves]


def _sobol(
    count: int,
    draws: Sequence[Sequence[int]],
    dtype: torch.dtype,
    parameters: Sequence[Tensor],
    generator: torch.Generator | None,
) -> list[Tensor]:
    like, sizes = leader(parameters), [math.prod(draw) for draw in draws]
    columns = sobol_normals(count, sum(sizes), like.device, generator).to(dtype)
    if is_distributed(like):
        columns = agreed(columns, like.device_mesh)
    parts = columns.split_with_sizes(sizes, 1)
    return [part.reshape(count, *draw) for part, draw in zip(parts, draws, strict=True)]
