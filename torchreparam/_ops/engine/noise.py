"""Each kind of noise, for the plain-torch formulas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import working_dtype
from torchreparam._ops.engine.distributed import agreed, is_distributed
from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.keyed import key_for

# As `Noise` in csrc/math/formula.h. The second is uniform on [-1, 1], and never 0.
NORMAL, SIGNED_UNIFORM = range(2)


def drawn_noise(
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    parameters: Sequence[Tensor],
    generator: torch.Generator | None,
    kind: int | None = NORMAL,
) -> list[Any]:
    """Noise of each shape, in the working dtype of a draw in `dtype` from these parameters."""
    if kind is None:
        return [None] * len(shapes)
    like, dtype = leader(parameters), working_dtype(dtype, parameters)
    if is_distributed(like):
        noises = drawn_noise(shapes, dtype, [like.to_local()], generator, kind)
        return [agreed(noise, like) for noise in noises]
    key = key_for(like, generator)
    if key is not None:
        # As in the kernels, each shape's position is added to the last word of the one key.
        keys = [key, *(torch.cat([key[:3], key[3:] + at]) for at in range(1, len(shapes)))]
        return [
            torch.ops.torchreparam.noise(own, shape, dtype == torch.float64, kind)
            for own, shape in zip(keys, shapes, strict=True)
        ]
    # torch draws in the dtype of `loc`. Half precision would lose the tails.
    drawn = like.dtype if like.dtype == torch.float32 else dtype
    draw = (torch.randn, _signed_uniform)[kind]
    return [
        draw(shape, dtype=drawn, device=like.device, **source(generator)).to(dtype)
        for shape in shapes
    ]


def leader(parameters: Sequence[Tensor]) -> Any:
    """The parameter whose mesh or device the noise takes."""
    found = parameters[0]
    for each in parameters:
        if is_distributed(each):
            return each
        if found.is_cpu and not each.is_cpu:
            found = each
    return found


def _signed_uniform(shape: Sequence[int], **options: Any) -> Tensor:
    """Its size falls away from the middle of `rand`'s range, as that in torch's Laplace does."""
    uniform = torch.rand(shape, **options)
    step = torch.finfo(uniform.dtype).eps / 2  # between the values that `rand` gives
    return torch.where(uniform < 0.5, -2 * uniform - step, 2 - 2 * uniform)
