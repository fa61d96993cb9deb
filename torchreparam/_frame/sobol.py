"""Randomised Sobol points, as standard Normal noise.

The first 2^m points of the sequence put one point in each of 2^m cells of each dimension. A call
renames each dimension's cells by a random digital shift, and places each point anywhere in its
cell, independently. So each point alone is uniform. On the gradients of logistic regressions that
has the variance of Owen's scrambling, and the shift alone has up to five times as much.
"""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from torchreparam._ops.engine.generator import source
from torchreparam._runtime import _torch_private

# A uniform is the middle of one of 2^52 steps, which is exact in float64. The tails reach 8.2 σ.
_BITS = 52
_MOST_CACHED = 2**17  # elements, which is 1 MiB for each entry of the cache


def sobol_normals(
    count: int, dims: int, device: torch.device, generator: torch.Generator | None
) -> Tensor:
    """`count` points of `dims` dimensions, as the rows of a float64 tensor."""
    if dims > SobolEngine.MAXDIM:
        raise ValueError(
            f'noise="sobol" takes at most {SobolEngine.MAXDIM} elements in a draw, but got {dims}, '
            "counting batch, event and all sample dimensions but the first: "
            'use noise="antithetic", or draw fewer elements'
        )
    if count > 2**SobolEngine.MAXBIT:
        raise ValueError(
            f'noise="sobol" takes at most 2**{SobolEngine.MAXBIT} draws, but got {count}: '
            "make them in several calls"
        )
    # A CUDA graph could outlive an entry of the cache that it reads.
    is_cached = _torch_private.is_plain_eager() and device.type == "cpu"
    points = _cached_points if is_cached and 0 < count * dims <= _MOST_CACHED else _points
    cell_width = 2 ** (_BITS - _cell_bits(count))
    shift = torch.randint(2**_BITS, (dims,), device=device, **source(generator))
    # The place within each cell comes first. The rest is in place, to spare large allocations.
    steps = torch.randint(cell_width, (count, dims), device=device, **source(generator))
    steps = steps.bitwise_xor_(points(count, dims, device)).bitwise_xor_(shift).double()
    centered = steps.sub_(2 ** (_BITS - 1) - 0.5).mul_(2.0 ** (1 - _BITS))  # in (-1, 1)
    return centered.erfinv_().mul_(math.sqrt(2))


def _cell_bits(count: int) -> int:
    # With comparisons alone, one compiled program serves all counts up to the next power of two.
    bits = 0
    while 2**bits < count:
        bits += 1
    return bits


def _points(count: int, dims: int, device: torch.device) -> Tensor:
    """The start of the sequence, as integers of `_BITS` bits."""
    if not torch.compiler.is_dynamo_compiling() and _torch_private.has_no_values():
        directions = _torch_private.as_constant(_directions(torch.device("cpu"))).to(device)
    else:
        directions = _directions(device)
    # Dynamo would fix `dims` at its present value if it were in a subscript of the constant.
    leading = directions.narrow(0, 0, _cell_bits(count)).narrow(1, 0, dims)
    points = torch.zeros((1, dims), dtype=torch.int64, device=device)
    for direction in (leading.long() * 2 ** (_BITS - SobolEngine.MAXBIT)).unbind():
        points = torch.cat([points, points.flip(0) ^ direction])  # a Gray code, as torch's order is
    return points.narrow(0, 0, count)


_cached_points = functools.lru_cache(maxsize=16)(_points)
_tables: dict[torch.device, Tensor] = {}


@_torch_private.run_while_tracing
def _directions(device: torch.device) -> Tensor:
    """torch's direction numbers, with a row for each bit and a column for each dimension."""

    def table() -> Tensor:
        by_dimension = SobolEngine(SobolEngine.MAXDIM).sobolstate
        return _torch_private.with_fixed_sizes(by_dimension.T.contiguous().to(device, torch.int32))

    if device not in _tables:
        # Modes, tracers and transforms belong to a thread, so a new one makes an ordinary tensor.
        with ThreadPoolExecutor(1) as thread:
            _tables.setdefault(device, thread.submit(table).result())
    return _tables[device]
