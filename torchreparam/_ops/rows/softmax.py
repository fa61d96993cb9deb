"""The softmax of rows, with or without Gumbel noise: the kernels, or the plain formula.

As csrc/math/rows/softmax.h. The rows are logits, and of the options they have only a scale.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.distributed import in_whole_rows
from torchreparam._ops.engine.fallback import GRADIENTS, needs_formula
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.keyed import key_for
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.library import define_op, library
from torchreparam._ops.engine.noise import SIGNED_UNIFORM, drawn_noise
from torchreparam._ops.rows import registered
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime._backend import ROWS
from torchreparam._runtime._torch_private import is_in_transform

# As `SoftmaxKind` in csrc/ops/rows/softmax.h. A hard result has the soft one's gradient.
SOFT, HARD, LOG = range(3)


def randomness_for(rows: Rows, generator: torch.Generator | None) -> Tensor:
    """A key if a kernel can take these rows, or else the noise of that key."""
    check_generator(generator)
    logits = rows.tensor
    if _is_by_row(rows):
        kernels = rows.kernels()
        if kernels is not None:
            return kernels.draw_key([logits], generator)
        key = key_for(logits, generator, logits.dim()) if registered.serves(*rows.tensors) else None
        if key is not None:
            return key
    return drawn_noise([logits.shape], rows.working, [logits], generator, SIGNED_UNIFORM)[0]


def any_randomness(rows: Rows) -> Tensor:
    """Of the kind that `randomness_for` gives in eager mode, but taken from no generator."""
    if _is_by_row(rows) and rows.kernels() is not None:
        return rows.tensor.new_zeros(4, dtype=torch.int64)
    return rows.tensor.new_ones(rows.tensor.shape, dtype=rows.working)


def softmax(
    rows: Rows, randomness: Tensor | None, kind: int, dtype: torch.dtype, unimix: float = 0.0
) -> Tensor:
    """In `dtype`, which is the logits' own or their working dtype."""
    logits, scale = rows.tensor, 1.0 if rows.scale is None else rows.scale
    if randomness is None or not randomness.is_floating_point():
        kernels = rows.kernels()
        if kernels is not None:
            return kernels.softmax(logits, scale, randomness, kind, unimix, dtype)
        if registered.serves(*rows.tensors):
            scale = registered.as_tensor(scale, rows)
            found = torch.ops.torchreparam.softmax(logits, scale, randomness, kind, unimix, dtype)
            return found[1 if kind == HARD else 0]
        if randomness is not None:
            in_double = rows.working == torch.float64
            randomness = torch.ops.torchreparam.noise(
                randomness, logits.shape, in_double, SIGNED_UNIFORM
            )
    return by_formula(rows, randomness, kind, unimix).to(dtype)


def _is_by_row(rows: Rows) -> bool:
    """Whether the scale is one number for each row, and makes no more rows than there are."""
    if not isinstance(rows.scale, Tensor):
        return True
    *batch, last = rows.scale.shape
    pairs = zip(batch[::-1], rows.tensor.shape[-2::-1], strict=False)
    fits = len(batch) < rows.tensor.dim() and all(size in (1, own) for size, own in pairs)
    return fits and last == 1


def by_formula(rows: Rows, noise: Tensor | None, kind: int, unimix: float) -> Tensor:
    """In the working dtype. Here the scale may broadcast against the logits in any way."""
    rows, scale = rows.over(in_whole_rows(rows.tensor)).to(rows.working), rows.scale
    noise = None if noise is None else in_whole_rows(noise)
    if noise is None:
        (shares,) = by_row(lambda own: [own.tensor.softmax(-1)], [Rows(rows.plain().tensor, True)])
        return shares * (1 - unimix) + unimix / shares.shape[-1] if unimix else shares
    rows.require_drawable()
    if isinstance(scale, Tensor) and scale.shape[-1] != 1:
        # The classes of a row have scales of their own, so even an offset of them all counts.
        scores = rows.tensor + gumbel(noise)
        is_masked = scores == -math.inf
        scores = scores.masked_fill(is_masked, 0) * scale.to(scores.dtype)
        ranked = scores = scores.masked_fill(is_masked, -math.inf)
    else:
        ranked = rows.relative(rows.working) + gumbel(noise)
        scores = Rows(ranked, True, scale).plain().tensor
    # The gates keep a masked class's upstream gradient, which may be NaN, from the rest of its row.
    if kind == LOG:
        logs = scores.log_softmax(-1)
        return logs.masked_fill(logs == -math.inf, -math.inf)
    shares = scores.softmax(-1)
    shares = shares.masked_fill(shares == 0, 0)
    if kind == SOFT:
        return shares
    return straight_through(shares, ranked.argmax(-1).expand(shares.shape[:-1]))


def gumbel(noise: Tensor) -> Tensor:
    """From noise that is uniform on [-1, 1], as the kernels make it."""
    half = noise * 0.5
    base = (noise < 0).to(noise.dtype)
    uniform = base + half
    return -(-uniform.log() - ((base - uniform) + half)).log()


def straight_through(shares: Tensor, index: Tensor) -> Tensor:
    """One-hot rows of these classes, with the gradient of `shares`, which broadcasts to them."""
    index = index.unsqueeze(-1)
    shares = in_whole_rows(shares).expand(*index.shape[:-1], -1)
    zeros = shares - shares.detach()  # A row that can be drawn from is finite.
    # Under `vmap`, the classes may have a batch that the shares lack.
    add = zeros.scatter_add if is_in_transform() else zeros.scatter_add_
    return add(-1, index, shares.new_ones(()).expand(index.shape))


def _gradients(
    scale: float | Tensor, kind: int, unimix: float, result: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    """Of the logits and of each row's scale, in a way that can be differentiated again."""
    working = torch.promote_types(result.dtype, torch.float32)
    result, upstream = result.to(working), upstream.to(working)
    nothing = -math.inf if kind == LOG else unimix / result.shape[-1]
    is_left_out = (upstream == 0).all(-1, keepdim=True)
    is_masked = (result == nothing) | (result.isnan() & is_left_out)
    result, upstream = result.masked_fill(is_masked, nothing), upstream.masked_fill(is_masked, 0)
    shares = result.exp() if kind == LOG else result - nothing
    total = shares.sum(-1, keepdim=True)
    pulls = upstream if kind == LOG else upstream * shares
    of_scaled = pulls - shares * (pulls.sum(-1, keepdim=True) / total.masked_fill(total == 0, 1))
    logs = (
        result.masked_fill(is_masked, 0) if kind == LOG else shares.masked_fill(is_masked, 1).log()
    )
    factor = scale.to(working) if isinstance(scale, Tensor) else scale
    return of_scaled * factor, (of_scaled * logs).sum(-1, keepdim=True) / scale


GRADIENTS["softmax"] = _gradients

# Compiled code calls these two. The second result of each is empty unless it is asked for.
_OPTIONS = "int kind, float unimix, ScalarType dtype"


def _with_second(found: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return found[0], found[1] if len(found) > 1 else found[0].new_empty(0)


def _meta_softmax(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, kind, _, dtype = rest
    count = 2 if kind == HARD else 1
    return _with_second([logits.new_empty(logits.shape, dtype=dtype) for _ in range(count)])


def _meta_backward(result: Tensor, scale: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, dtype, with_scale = rest
    found = [result.new_empty(result.shape, dtype=dtype)]
    return _with_second([*found, scale.new_empty((*result.shape[:-1], 1))] if with_scale else found)


define_op(
    f"softmax(Tensor logits, Tensor scale, Tensor? key, {_OPTIONS}) -> (Tensor, Tensor)",
    ROWS,
    lambda kernels, *given: _with_second(kernels.softmax_forward(*given)),
    _meta_softmax,
)
define_op(
    f"softmax_backward(Tensor result, Tensor scale, Tensor upstream, {_OPTIONS}, bool with_scale)"
    " -> (Tensor, Tensor)",
    ROWS,
    lambda kernels, *given: _with_second(kernels.softmax_backward(*given)),
    _meta_backward,
)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    logits, scale, _, ctx.kind, ctx.unimix, _ = inputs
    ctx.dtype = logits.dtype
    ctx.save_for_backward(output[0], scale)
    ctx.set_materialize_grads(False)
    if ctx.kind != HARD:
        ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    (result, scale), with_scale = ctx.saved_tensors, ctx.needs_input_grad[1]
    given = [each for each in gradients[: 2 if ctx.kind == HARD else 1] if each is not None]
    if not given:
        return (None,) * 6
    upstream = sum(given[1:], given[0])
    if needs_formula([upstream]):
        of_logits, of_scale = _gradients(scale, ctx.kind, ctx.unimix, result, upstream)
    else:
        of_logits, of_scale = torch.ops.torchreparam.softmax_backward(
            result, scale, upstream, ctx.kind, ctx.unimix, ctx.dtype, with_scale
        )
    return of_logits, of_scale.sum_to_size(scale.shape) if with_scale else None, *[None] * 4


torch.library.register_autograd(
    "torchreparam::softmax", _differentiate, setup_context=_save, lib=library
)
