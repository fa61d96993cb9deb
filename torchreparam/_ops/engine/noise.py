"""Each kind of noise, for the plain-torch formulas."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import working_dtype
from torchreparam._ops.engine.distributed import agreed, is_distributed
from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.keyed import key_for
from torchreparam._ops.engine.sharded_stream import drawn_part, first_ranks, keyed_part
from torchreparam._ops.engine.shards import Shards, runs_on_shards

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
        if runs_on_shards(*parameters):
            return _sharded_noise(shapes, dtype, parameters, generator, kind)
        noises = drawn_noise(shapes, dtype, [like.to_local()], generator, kind)
        return [agreed(noise, like.device_mesh) for noise in noises]
    key = key_for(like, generator)
    if key is not None:
        return [
            torch.ops.torchreparam.noise(_key_of(key, at), shape, dtype == torch.float64, kind)
            for at, shape in enumerate(shapes)
        ]
    draw, drawn = _torch_draw(kind, like, dtype)
    return [
        draw(shape, dtype=drawn, device=like.device, **source(generator)).to(dtype)
        for shape in shapes
    ]


def _sharded_noise(
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    parameters: Sequence[Tensor],
    generator: torch.Generator | None,
    kind: int,
) -> list[Tensor]:
    """The same noise, cut as the parameters are. Those of each shape come in turn."""
    like, count = leader(parameters), len(parameters) // len(shapes)
    key = key_for(like.to_local(), generator)
    key = key if key is None else first_ranks(key, like.device_mesh)
    draw, drawn = _torch_draw(kind, like, dtype)
    noises = []
    for at, shape in enumerate(shapes):
        own = parameters[at * count : (at + 1) * count]
        shards = Shards.following(own if any(map(is_distributed, own)) else [like], shape)
        if key is None:
            part = drawn_part(draw, shards, drawn, like.device, generator).to(dtype)
        else:
            part = keyed_part(_key_of(key, at), shards, dtype == torch.float64, kind)
        noises.append(shards.joined(part))
    return noises


def _key_of(key: Tensor, position: int) -> Tensor:
    """As in the kernels, each shape's position is added to the last word of the one key."""
    return torch.cat([key[:3], key[3:] + position]) if position else key


def _torch_draw(kind: int, like: Tensor, dtype: torch.dtype) -> tuple[Any, torch.dtype]:
    """torch draws in the dtype of `loc`. Half precision would lose the tails."""
    return (torch.randn, _signed_uniform)[
        kind
    ], like.dtype if like.dtype == torch.float32 else dtype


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
