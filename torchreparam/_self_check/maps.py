"""The self-check of the noise, of validation, and of every elementwise op."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchreparam._ops.engine import validate
from torchreparam._ops.engine.elementwise import OPS, Op
from torchreparam._ops.engine.forms import EXP, LOG, LOGIT, SOFTPLUS, Form
from torchreparam._ops.formulas.normal import OPS as normal
from torchreparam._self_check import stream
from torchreparam._self_check.compare import Bench, require, require_close

_CLAMPED, _FLOORED = (EXP, 0.5, -2.6, math.inf), (SOFTPLUS, 1.0, 0.125, math.inf)
# The form of every positive argument, a dtype, the shape, that of the odd arguments, and the
# event's dimensions. The clamp cuts off some of a scale's usual range. After two flat arrays come
# sums along rows and along columns, and the last two of those are for the tiled kernel.
_CASES = [
    (_CLAMPED, torch.float32, (2100,), (2100,), 0),
    (LOG, torch.float16, (4200,), (4200,), 0),
    (None, torch.bfloat16, (200, 24), (200, 24), 1),
    (None, torch.float32, (1000, 17), (17,), 1),
    (_FLOORED, torch.float32, (999, 17), (17,), 1),
    (LOG, torch.float64, (400, 22), (22,), 1),
]


def check_core(bench: Bench) -> None:
    key = bench.integers((4,), 2**32)
    words = bench.kernels.philox_words(key.to(bench.device), 3200).cpu().long() % 2**32
    require("the random stream", words == stream.words(key, 3200))
    for dtype in torch.float32, torch.float64:
        wide = dtype == torch.float64
        for (kind, exact), count in itertools.product(enumerate(stream.KINDS), (3000, 3001)):
            found = bench.kernels.noise(key.to(bench.device), [count], wide, kind)
            require_close(f"noise in {dtype}", found, exact(key, count, wide), dtype)
            starts = torch.tensor([0, count - 300], device=bench.device)
            runs = bench.kernels.noise_runs(key.to(bench.device), starts, 300, wide, kind)
            require(f"runs of noise in {dtype}", runs == torch.stack([found[:300], found[-300:]]))
        concentration = bench.uniform((1500,), -3, 3, dtype).exp()
        found = bench.kernels.relative_logs(key.to(bench.device), concentration.to(bench.device))
        right = stream.relative_logs(key, concentration)
        require_close(f"Gamma draws in {dtype}", found, right, dtype)
    for dtype in torch.float32, torch.float64, torch.float16, torch.bfloat16:
        _check_domains(bench, dtype)


def check_family(bench: Bench, family: str) -> None:
    if family == normal.rsample.family:
        _check_scalars(bench)
        _check_members(bench)
    unformed = {op.unformed for op in OPS}
    for op in (each for each in OPS if each.family == family):
        for form, dtype, shape, odd_shape, event_dims in _CASES:
            _check_op(
                bench, op, None if op in unformed else form, dtype, (shape, odd_shape), event_dims
            )


def _check_domains(bench: Bench, dtype: torch.dtype) -> None:
    odd_ones = 1, 0.5, 0, -1, -math.inf, math.nan
    for domain in range(validate.BOOLEAN + 1):
        for odd_one, count in itertools.product(odd_ones, (1101, 1104)):
            values = torch.ones(count, dtype=dtype)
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
                [x, loc, scale.to(bench.device)], (), (), x.dtype, 0, None
            ),
            lambda x: normal.log_prob.plain((), x.shape, x.dtype, 0, None, x, loc, scale),
            bench.uniform(shape, -1, 1, torch.float32),
        )


def _check_members(bench: Bench) -> None:
    """More than one launch holds, each with a stream of its own."""
    shapes = [(3, 1 + 40 * index) for index in range(13)]
    op = normal.rsample_and_log_prob
    assert op is not None

    def ours(*given: Tensor) -> Sequence[Tensor]:
        members = [((), shape, 1) for shape in shapes]
        return bench.kernels.run_members(op.name, given, members, torch.float32, bench.seeded())

    def formula(*given: Tensor) -> Sequence[Tensor]:
        key, found = bench.seeded_key(), []
        for index, shape in enumerate(shapes):
            noise = stream.noise(key, math.prod(shape), False, index).view(shape)
            found.append(
                op.plain((), shape, noise.dtype, 1, noise, *given[2 * index : 2 * index + 2])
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
    form: Form | None,
    dtype: torch.dtype,
    shapes: tuple[Sequence[int], Sequence[int]],
    event_dims: int,
) -> None:
    shape = shapes[0]
    forms = [
        form and LOGIT if domain.is_chance else form if domain.is_positive else None
        for domain in op.domains.values()
    ]
    arguments = []
    for position, domain in enumerate(op.domains.values()):
        low, high = (_raw(each, forms[position]) for each in domain.usual)
        arguments.append(bench.uniform(shapes[position % 2], low, high, dtype))
    noise = None
    if op.noise is not None:
        noise = stream.KINDS[op.noise](
            bench.seeded_key(), math.prod(shape), dtype == torch.float64
        ).view(shape)
    kernel = getattr(bench.kernels, op.name)

    def ours(*given: Tensor) -> Sequence[Tensor]:
        return kernel(given, forms, shape, dtype, event_dims, bench.seeded())

    def formula(*given: Tensor) -> Sequence[Tensor]:
        return op.plain(forms, shape, torch.float64, event_dims, noise, *given)

    # With a sequel, the outputs' gradients meet at the draw and are rounded there. One at a time,
    # they can't cancel.
    for part in (slice(None),) if op.sequel is None else (slice(1), slice(1, None)):
        bench.compare(
            f"{op.name} in {dtype}",
            lambda *given, part=part: ours(*given)[part],
            lambda *given, part=part: formula(*given)[part],
            *arguments,
        )


def _raw(value: float, form: Form | None) -> float:
    """What makes this value, but for a clamp."""
    if form is None:
        return value
    if form == LOGIT:
        return math.log(value / (1 - value))
    kind, factor, floor, _ = form
    return math.log(math.expm1(value - floor)) if kind == SOFTPLUS else math.log(value) / factor
