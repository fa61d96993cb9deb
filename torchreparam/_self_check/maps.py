"""The self-check of the noise, of validation, and of every elementwise op."""

import inspect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchreparam._ops import validate
from torchreparam._ops.elementwise import OPS, Op
from torchreparam._self_check import stream
from torchreparam._self_check.compare import Bench, require, require_close

# A dtype, the shape, that of the odd arguments, and the event's dimensions. The first three are
# flat arrays. The last two have sums along rows and along columns, the latter split among blocks.
_CASES = [
    (torch.float32, (1100,), (1100,), 0),
    (torch.float16, (2200,), (2200,), 0),
    (torch.bfloat16, (2200,), (2200,), 0),
    (torch.float32, (1000, 17), (17,), 1),
    (torch.float64, (400, 22), (22,), 1),
]
# Of an argument, by its name in the formula.
_RANGES = {"low": (-2.0, -1.0), "high": (1.0, 2.0), "scale": (0.4, 0.8), "log_scale": (-1.0, -0.5)}


def check(bench: Bench) -> None:
    key = bench.integers((4,), 2**32)
    for dtype in torch.float32, torch.float64:
        wide = dtype == torch.float64
        found = bench.kernels.noise(key.to(bench.device), [3001], wide)
        require_close(f"noise in {dtype}", found, stream.noise(key, 3001, wide), dtype)
        _check_domains(bench, dtype)
    for op in OPS:
        for index, (dtype, shape, odd_shape, event_dims) in enumerate(_CASES):
            as_logs = op.name.endswith("of_logs") or (
                index % 2 == 1 and not op.name.endswith("of_scales")
            )
            _check_op(bench, op, as_logs, dtype, (shape, odd_shape), event_dims)


def _check_domains(bench: Bench, dtype: torch.dtype) -> None:
    for domain in validate.REAL, validate.NON_NEGATIVE, validate.POSITIVE, validate.LOG_OF_POSITIVE:
        for odd_one in 1.0, 0.0, -1.0, -math.inf, math.nan:
            values = torch.ones(1100, dtype=dtype)
            values[-1] = odd_one
            found = bench.kernels.all_inside([values.to(bench.device)], [domain])
            require("validation", validate.inside(values, domain).all() == found)


def _check_op(
    bench: Bench,
    op: Op,
    as_logs: bool,
    dtype: torch.dtype,
    shapes: tuple[Sequence[int], Sequence[int]],
    event_dims: int,
) -> None:
    shape = shapes[0]
    logs = sum(1 << position for position in op.spreads) if as_logs else 0
    arguments = []
    for position, name in enumerate(list(inspect.signature(op.formula).parameters)[op.draws :]):
        if position in op.spreads:
            name = "log_scale" if as_logs else "scale"
        arguments.append(
            bench.uniform(shapes[position % 2], *_RANGES.get(name, (-0.5, 0.5)), dtype)
        )

    generator = torch.Generator(bench.device)
    noise = None
    if op.draws:
        key = torch.randint(2**32, (4,), device=bench.device, generator=generator.manual_seed(1))
        noise = stream.noise(key, math.prod(shape), dtype == torch.float64).view(shape)
    kernel = getattr(bench.kernels, op.name)

    def ours(*given: Tensor) -> Sequence[Tensor]:
        return kernel(given, logs, shape, dtype, event_dims, generator.manual_seed(1))

    def formula(*given: Tensor) -> Sequence[Tensor]:
        return op.plain(logs, shape, torch.float64, event_dims, noise, *given)

    bench.compare(f"{op.name} in {dtype}", ours, formula, *arguments)
