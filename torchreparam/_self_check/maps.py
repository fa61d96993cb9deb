"""The self-check of the noise, of validation, and of every elementwise op."""

import inspect
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchreparam._ops.engine import validate
from torchreparam._ops.engine.elementwise import OPS, Op
from torchreparam._ops.formulas import normal
from torchreparam._self_check import stream
from torchreparam._self_check.compare import Bench, require, require_close

# A dtype, the shape, that of the odd arguments, and the event's dimensions. The first three are
# flat arrays. The last two have sums along rows and along columns, the latter split among blocks.
_CASES = [
    (torch.float32, (2100,), (2100,), 0),
    (torch.float16, (4200,), (4200,), 0),
    (torch.bfloat16, (4200,), (4200,), 0),
    (torch.float32, (1000, 17), (17,), 1),
    (torch.float64, (400, 22), (22,), 1),
]
# Of an argument, by its name in the formula.
_RANGES = {"low": (-2.0, -1.0), "high": (1.0, 2.0), "scale": (0.4, 0.8), "log_scale": (-1.0, -0.5)}
# No noise can then saturate a float16 draw, which would send its gradient another way.
_NARROW = {**_RANGES, "scale": (0.25, 0.35), "log_scale": (-1.35, -1.05)}


def check(bench: Bench) -> None:
    key = bench.integers((4,), 2**32)
    for dtype in torch.float32, torch.float64:
        wide = dtype == torch.float64
        found = bench.kernels.noise(key.to(bench.device), [3001], wide)
        require_close(f"noise in {dtype}", found, stream.noise(key, 3001, wide), dtype)
        _check_domains(bench, dtype)
    _check_scalars(bench)
    _check_members(bench)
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


def _check_scalars(bench: Bench) -> None:
    """One is passed by value, and the other is in the device's memory."""
    loc, scale = torch.tensor(0.25), torch.tensor(0.75)
    for shape in (2100,), (2101,):
        bench.compare(
            "a log-prob under scalars",
            lambda x: bench.kernels.normal_log_prob(
                [x, loc, scale.to(bench.device)], 0, (), x.dtype, 0, None
            ),
            lambda x: normal.log_prob.plain(0, x.shape, x.dtype, 0, None, x, loc, scale),
            bench.uniform(shape, -1, 1, torch.float32),
        )


def _check_members(bench: Bench) -> None:
    """More than one launch holds, each with a stream of its own."""
    shapes = [(3, 1 + 40 * index) for index in range(13)]
    op = normal.rsample_and_log_prob

    def ours(*given: Tensor) -> Sequence[Tensor]:
        members = [(0, shape, 1) for shape in shapes]
        return bench.kernels.run_members(op.name, given, members, torch.float32, bench.seeded())

    def formula(*given: Tensor) -> Sequence[Tensor]:
        key, found = bench.seeded_key(), []
        for index, shape in enumerate(shapes):
            noise = stream.noise(key, math.prod(shape), False, index).view(shape)
            found.append(
                op.plain(0, shape, noise.dtype, 1, noise, *given[2 * index : 2 * index + 2])
            )
        values, log_probs = zip(*found, strict=True)
        return [*values, torch.stack(log_probs).sum(0)]

    arguments = [
        bench.uniform(shape[1:], 0.4, 0.8, torch.float32) for shape in shapes for _ in "ls"
    ]
    bench.compare("a call of many members", ours, formula, *arguments)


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
    arguments, ranges = [], _NARROW if op.routed else _RANGES
    for position, name in enumerate(inspect.getfullargspec(op.formula).args[op.draws :]):
        if position in op.spreads:
            name = "log_scale" if as_logs else "scale"
        arguments.append(bench.uniform(shapes[position % 2], *ranges.get(name, (-0.5, 0.5)), dtype))

    noise = None
    if op.draws:
        noise = stream.noise(bench.seeded_key(), math.prod(shape), dtype == torch.float64).view(
            shape
        )
    kernel = getattr(bench.kernels, op.name)

    def ours(*given: Tensor) -> Sequence[Tensor]:
        return kernel(given, logs, shape, dtype, event_dims, bench.seeded())

    def formula(*given: Tensor) -> Sequence[Tensor]:
        return op.plain(logs, shape, torch.float64, event_dims, noise, *given)

    # With a sequel, the outputs' gradients meet at the draw and are rounded there. One at a time,
    # they can't cancel.
    for part in (slice(None),) if op.sequel is None else (slice(1), slice(1, None)):
        bench.compare(
            f"{op.name} in {dtype}",
            lambda *given, part=part: ours(*given)[part],
            lambda *given, part=part: formula(*given)[part],
            *arguments,
        )
