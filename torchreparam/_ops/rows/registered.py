"""The row kernels as registered ops, with their backward.

Compiled code calls these, for a compiler's own loops would make several copies of the logits. So
does an eager call whose temperature needs a gradient, which the kernels' own node takes for a
constant.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.fallback import (
    FORMULAS,
    are_untransformed,
    gradients_by,
    needs_formula,
)
from torchreparam._ops.engine.library import can_call_kernels, define_op, library
from torchreparam._ops.engine.saving import savable
from torchreparam._ops.rows import words
from torchreparam._ops.rows.pieces import gradient_in_pieces
from torchreparam._ops.rows.request import DRAWS_LAST, ENTROPY, LOG_PROB, UNROUNDED, draws_last
from torchreparam._ops.rows.row import Options, Rows
from torchreparam._runtime._backend import ROWS

_ops = torch.ops.torchreparam
_OPTIONS = "Tensor? {0}scale, Tensor? {0}kept"
_SCORED = f"Tensor rows, {_OPTIONS.format('')}, int request, Tensor? value"
_PAIR = ", ".join(f"Tensor {s}, {_OPTIONS.format(s + '_')}, bool {s}_is_logits" for s in "pq")
# The doubles that backward keeps of a row, and of a pair of rows.
_OF_ROW, _OF_PAIR = 3, 8


def serves(*tensors: Tensor) -> bool:
    """Whether a compiler is at work, and can be given these ops for these tensors."""
    if not torch.compiler.is_compiling() or not are_untransformed(tensors):
        return False
    return all(can_call_kernels(each, ROWS, each.dim()) for each in tensors)


def classes(key: Tensor, rows: Rows, request: int, shape: Sequence[int]) -> Tensor:
    return _ops.kept_class(key, *_arguments(rows), request, shape)


def filter_classes(rows: Rows, limits: Sequence[float | Tensor]) -> Tensor:
    return _ops.filter_classes(*_arguments(rows), *[as_tensor(each, rows) for each in limits])


def scores(rows: Rows, request: int, value: Tensor | None) -> list[Tensor]:
    """In the working dtype."""
    value = None if value is None else savable(value)
    return _asked(request, _ops.scores(*_arguments(rows), request | UNROUNDED, value))


def kl(p: Rows, q: Rows) -> Tensor:
    """In the working dtype."""
    return _ops.kl(*_arguments(p), p.is_logits, *_arguments(q), q.is_logits)[0]


def _arguments(rows: Rows) -> tuple[Tensor, Tensor | None, Tensor | None]:
    kept = rows.kept
    if kept is not None and not words.is_packed(kept):
        kept = _ops.pack_mask(kept)
    return savable(rows.tensor), None if rows.scale is None else as_tensor(rows.scale, rows), kept


def as_tensor(numbers: float | Tensor, rows: Rows) -> Tensor:
    """So that a number which changes from call to call is an input of the program."""
    if isinstance(numbers, Tensor):
        return numbers
    return torch.ones(1, dtype=torch.float64, device=rows.tensor.device) * numbers


def _options(scale: Tensor | None, kept: Tensor | None) -> Options:
    if scale is None:
        return None if kept is None else (1.0, kept)
    return scale, kept


def _asked(request: int, pair: Sequence[Any]) -> list[Any]:
    """Of a log-prob and an entropy."""
    return [pair[at] for at, bit in enumerate((LOG_PROB, ENTROPY)) if request & bit]


def _op(schema: str, meta: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """The function that this decorates gets the kernels, and then the op's arguments."""

    def define(run: Callable[..., Any]) -> None:
        define_op(schema, ROWS, run, meta)

    return define


def _words_like(tensor: Tensor, classes: int) -> Tensor:
    return tensor.new_empty((*tensor.shape[:-1], words.words_for(classes)), dtype=torch.int32)


_op("pack_mask(Tensor mask) -> Tensor", lambda mask: _words_like(mask, mask.shape[-1]))(
    lambda kernels, mask: kernels.pack_mask(mask)
)
_op("pack_classes(Tensor among, SymInt classes) -> Tensor", _words_like)(
    lambda kernels, among, classes: kernels.pack_classes(among, classes)
)


@_op(
    f"filter_classes(Tensor rows, {_OPTIONS.format('')}, Tensor top_k, Tensor top_p, Tensor min_p)"
    " -> Tensor",
    lambda rows, *_: _words_like(rows, rows.shape[-1]),
)
def _filter(kernels: Any, rows: Tensor, scale: Any, kept: Any, *limits: Tensor) -> Tensor:
    return kernels.filter_classes(rows, _options(scale, kept), *limits)


@_op(
    f"kept_class(Tensor key, Tensor rows, {_OPTIONS.format('')}, int request, SymInt[] shape)"
    " -> Tensor",
    lambda key, *rest: key.new_empty(rest[-1]),
)
def _kept_class(kernels: Any, key: Tensor, rows: Tensor, *rest: Any) -> Tensor:
    scale, kept, request, shape = rest
    return kernels.classes_of_key(key, rows, request, shape, _options(scale, kept))


def _meta_scores(rows: Tensor, _: Any, __: Any, request: int, value: Any) -> tuple[Tensor, ...]:
    batch, working = rows.shape[:-1], torch.promote_types(rows.dtype, torch.float32)
    return (
        rows.new_empty(value.shape if request & LOG_PROB else 0, dtype=working),
        rows.new_empty(batch if request & ENTROPY else 0, dtype=working),
        rows.new_empty((math.prod(batch), _OF_ROW), dtype=torch.float64),
    )


@_op(f"scores({_SCORED}) -> (Tensor, Tensor, Tensor)", _meta_scores)
def _scores(kernels: Any, rows: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The log-prob and the entropy, each empty unless it is asked for, and what backward needs."""
    scale, kept, request, value = rest
    *found, masses = kernels.scores_forward(rows, request, value, _options(scale, kept))
    log_prob = found[0] if request & LOG_PROB else found[0].new_empty(0)
    return log_prob, found[-1] if request & ENTROPY else found[0].new_empty(0), masses


@_op(
    f"scores_backward({_SCORED}, Tensor masses, Tensor? of_log_prob, Tensor? of_entropy) -> Tensor",
    lambda rows, *_: rows.new_empty(rows.shape),
)
def _scores_backward(kernels: Any, rows: Tensor, *rest: Any) -> Tensor:
    scale, kept, request, value, *others = rest
    return kernels.scores_backward(rows, request, value, _options(scale, kept), *others)


def _save_scores(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    rows, scale, kept, ctx.request, value = inputs
    ctx.save_for_backward(rows, scale, kept, value, output[-1])
    is_asked = ctx.request & LOG_PROB, ctx.request & ENTROPY, False
    ctx.mark_non_differentiable(*[output[at] for at in range(3) if not is_asked[at]])


def _differentiate_scores(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    (rows, scale, kept, value, masses), request = ctx.saved_tensors, ctx.request
    needed, upstream = ctx.needs_input_grad, _asked(request, gradients)
    formula = FORMULAS["categorical"]
    if needs_formula(upstream):

        def whole(rows: Tensor, scale: Tensor | None = None) -> Sequence[Tensor]:
            return formula(request, value, _options(scale, kept), rows)

        return *gradients_by(whole, [rows, scale], needed, upstream), None, None, None

    def piece(rows: Tensor, scale: Tensor, kept: Any, value: Any) -> Sequence[Tensor]:
        found = formula(request | DRAWS_LAST, value, (scale, kept), rows)
        return [*found[:-1], found[-1].unsqueeze(-1)] if request & ENTROPY else found

    of_log_prob = gradients[0] if request & LOG_PROB else None
    of_entropy = gradients[1] if request & ENTROPY else None
    of_rows = of_scale = None
    if needed[0]:
        saved = rows, scale, kept, request, value, masses
        of_rows = _ops.scores_backward(*saved, of_log_prob, of_entropy)
    if needed[1]:
        if of_log_prob is not None:
            value, upstream[0] = (draws_last(rows, request, each) for each in (value, of_log_prob))
        if of_entropy is not None:
            upstream[-1] = of_entropy.unsqueeze(-1)
        of_scale = gradient_in_pieces(piece, [rows, scale, kept, value], 1, upstream)
    return of_rows, of_scale, None, None, None


def _sides(pair: Sequence[Any]) -> tuple[Any, ...]:
    """From the arguments of an op to those of a kernel."""
    p, p_scale, p_kept, p_is_logits, q, q_scale, q_kept, q_is_logits = pair
    return p, (p_is_logits, _options(p_scale, p_kept)), q, (q_is_logits, _options(q_scale, q_kept))


def _meta_kl(*pair: Any) -> tuple[Tensor, Tensor]:
    p, q = pair[0], pair[4]
    batch = torch.broadcast_shapes(p.shape[:-1], q.shape[:-1])
    working = torch.promote_types(torch.promote_types(p.dtype, q.dtype), torch.float32)
    kept = p.new_empty(math.prod(batch) * _OF_PAIR, dtype=torch.float64)
    return p.new_empty(batch, dtype=working), kept


@_op(f"kl({_PAIR}) -> (Tensor, Tensor)", _meta_kl)
def _kl(kernels: Any, *pair: Any) -> tuple[Tensor, ...]:
    return tuple(kernels.kl_forward(*_sides(pair)))


def _meta_kl_backward(*arguments: Any) -> tuple[Tensor, ...]:
    sides = zip((arguments[0], arguments[4]), arguments[-1], strict=True)
    return tuple(rows.new_empty(rows.shape if need else 0) for rows, need in sides)


@_op(
    f"kl_backward({_PAIR}, Tensor saved, Tensor upstream, bool[2] needed) -> (Tensor, Tensor)",
    _meta_kl_backward,
)
def _kl_backward(kernels: Any, *arguments: Any) -> tuple[Tensor, ...]:
    """A gradient that is not needed is empty."""
    sides = _sides(arguments[:8])
    found = zip(sides[::2], kernels.kl_backward(*sides, *arguments[8:]), strict=True)
    return tuple(rows.new_empty(0) if each is None else each for rows, each in found)


def _save_kl(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.forms = inputs[3], inputs[7]
    ctx.save_for_backward(*inputs[:3], *inputs[4:7], output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate_kl(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, saved = ctx.saved_tensors
    pair, needed = [*tensors[:3], ctx.forms[0], *tensors[3:], ctx.forms[1]], ctx.needs_input_grad

    def formula(*pair: Any) -> Sequence[Tensor]:
        p, of_p, q, of_q = _sides(pair)
        return [FORMULAS["categorical_kl"](of_p, of_q, True, p, q)[0].unsqueeze(-1)]

    by_row = [upstream.unsqueeze(-1)]
    if needs_formula(by_row):
        return tuple(gradients_by(formula, pair, needed, by_row))
    found: list[Tensor | None] = [None] * len(pair)
    if needed[0] or needed[4]:
        of_p, of_q = _ops.kl_backward(*pair, saved, upstream, [needed[0], needed[4]])
        found[0], found[4] = of_p if needed[0] else None, of_q if needed[4] else None
    for at in 1, 5:
        if needed[at]:
            found[at] = gradient_in_pieces(formula, pair, at, by_row)
    return tuple(found)


torch.library.register_autograd(
    "torchreparam::scores", _differentiate_scores, setup_context=_save_scores, lib=library
)
torch.library.register_autograd(
    "torchreparam::kl", _differentiate_kl, setup_context=_save_kl, lib=library
)
