"""A rank's part of the random numbers that the first rank would draw for a whole tensor.

Ranks may have one seed or a seed each. Left to themselves, shards would then repeat each other's
noise, or replicas would disagree. So all take the first rank's key, or the state of its generator.
Each rank's own generator moves on as it would have for the whole draw.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.distributed import agreed
from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.shards import Shards
from torchreparam._runtime import _backend

# On a CPU, torch turns uniforms into Normal draws 16 at a time, and treats the last 16 apart. So
# pieces continue each other if each but the last is a multiple of that, and the last no shorter.
_PIECE = 2**15
# A draw of up to this many elements is about as small as the generator's state.
_FEW = 2**10


def first_ranks(tensor: Tensor, mesh: Any) -> Tensor:
    found: Any = agreed(tensor, mesh)
    return found.to_local().to(tensor.device)


def positions(shards: Shards, device: torch.device, dims: int | None = None) -> Tensor:
    """Where this rank's elements lie in the whole, or where its runs along all but the first
    `dims` dimensions start."""
    found = torch.zeros((), dtype=torch.int64, device=device)
    for dim, (size, part) in enumerate(zip(shards.shape, shards.bounds(), strict=True)):
        own = part if dims is None or dim < dims else part[:1]
        found = found.unsqueeze(-1) * size + (torch.arange(len(own), device=device) + own.start)
    return found


def keyed_part(key: Tensor, shards: Shards, in_double: bool, kind: int) -> Tensor:
    """Of the kernels' noise."""
    if not any(shards.cuts):
        return torch.ops.torchreparam.noise(key, shards.shape, in_double, kind)
    extension: Any = _backend.extension(key.device.type)
    noise = extension.noise_runs(key, *_runs(shards, key.device), in_double, kind)
    return noise.view(shards.local_shape)


def drawn_part(
    draw: Callable[..., Tensor],
    shards: Shards,
    dtype: torch.dtype,
    device: torch.device,
    generator: torch.Generator | None,
) -> Tensor:
    """Of `draw(shape)`, which is like `torch.rand`. torch's generator can't skip ahead, so a CPU
    goes through the whole stream, a piece at a time, and keeps what is its own."""
    count = shards.shape.numel()
    if device.type != "cpu" or count <= _FEW:
        whole = draw(shards.shape, dtype=dtype, device=device, **source(generator))
        return _part_of(first_ranks(whole, shards.mesh), shards)
    own = torch.default_generator if generator is None else generator
    state = first_ranks(own.get_state(), shards.mesh)

    def pieces(generator: torch.Generator) -> Iterator[tuple[int, Tensor]]:
        starts = range(0, max(count - _PIECE, 0) + 1, _PIECE)
        for start, end in zip(starts, [*starts[1:], count], strict=True):
            yield start, draw((end - start,), dtype=dtype, device=device, generator=generator)

    if not torch.equal(state, own.get_state()):
        for _ in pieces(own):
            pass
        own = torch.Generator().set_state(state)
    part, filled = torch.empty(shards.local_shape, dtype=dtype, device=device), 0
    for start, piece in pieces(own):
        kept = _own_elements(piece, start, shards)
        part.view(-1)[filled : filled + len(kept)] = kept
        filled += len(kept)
    return part


def _own_elements(piece: Tensor, start: int, shards: Shards) -> Tensor:
    """Of a piece of the flattened whole."""
    places = torch.arange(start, start + len(piece), device=piece.device)
    is_own = torch.ones_like(piece, dtype=torch.bool)
    for dim, part in enumerate(shards.bounds()):
        if len(part) < shards.shape[dim]:
            step = math.prod(shards.shape[dim + 1 :])
            within = places % (step * shards.shape[dim])
            is_own &= (within >= part.start * step) & (within < (part.start + len(part)) * step)
    return piece[is_own]


def _runs(shards: Shards, device: torch.device) -> tuple[Tensor, int]:
    """The starts and the length of the stretches of the whole that make up this rank's part."""
    last_cut = len(shards.shape) + max(cut for cut in shards.cuts if cut < 0)
    starts = positions(shards, device, last_cut)
    return starts.flatten(), shards.local_shape[last_cut:].numel()


def _part_of(whole: Tensor, shards: Shards) -> Tensor:
    slices: Sequence[slice] = [slice(each.start, each.stop) for each in shards.bounds()]
    return whole[tuple(slices)].clone() if any(shards.cuts) else whole
