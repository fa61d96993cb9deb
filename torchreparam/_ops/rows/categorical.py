"""Draws, log-probs and entropies of rows of classes: the kernels, or the plain formulas."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward
from torchreparam._ops.engine.clamping import clamped
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import gathered, in_whole_rows
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.keyed import key_for
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.portable import can_search, descending_order
from torchreparam._ops.engine.validate import has_values, lies_within, require
from torchreparam._ops.rows import registered
from torchreparam._ops.rows.request import (
    DISTINCT,
    DRAWS_LAST,
    ENTROPY,
    LOG_PROB,
    LOGITS,
    UNROUNDED,
    draws_last,
    shaped_like,
)
from torchreparam._ops.rows.row import LEAST_LOG, Options, Rows, entropy_of
from torchreparam._runtime._backend import ROWS

# The gradients of more draws than this from one row are summed in float64.
_FEW_DRAWS = 8
# Beside its row's largest. Its fourth power, as in a third derivative, is in float64's range.
_LEAST_WEIGHT = 1e-60


def draw(
    rows: Rows, request: int, shape: Sequence[int], generator: torch.Generator | None
) -> Sequence[Tensor]:
    """Classes of this shape, then what `request` asks for."""
    check_generator(generator)
    request |= rows.request
    kernels = rows.kernels(dims=len(shape))
    if kernels is None:
        if not request & DISTINCT and (sharded := rows.on_shards()):
            return sharded.draw(rows, request, shape, generator)
        index = _classes_without_kernels(rows.detach(), request, shape, generator)
    elif rows.learns_scale:
        index = draw(rows.detach(), request & DRAWS_LAST, shape, generator)[0]
    else:
        options = rows.options_for(kernels)
        found = kernels.draw_classes(rows.tensor, request, shape, generator, options)
        return found if rows.dtype is None else [found[0], *_rounded(rows, found[1:])]
    if not request & (LOG_PROB | ENTROPY):
        return (index,)
    by_op = kernels is not None or _is_for_compiler(rows, request, index)
    # The caller may edit the classes that it gets, so backward has its own.
    return index.clone(), *(_by_op if by_op else _by_formula)(rows, request, index)


def _classes_without_kernels(
    rows: Rows, request: int, shape: Sequence[int], generator: torch.Generator | None
) -> Tensor:
    if rows.has_options and registered.serves(*rows.tensors):
        key = key_for(rows.tensor, generator, len(shape))
        if key is not None:
            return registered.classes(key, rows, request & (LOGITS | DRAWS_LAST), shape)
    return gathered(lambda own: _classes(own, request, shape, generator), rows.plain())


def _classes(
    rows: Rows, request: int, shape: Sequence[int], generator: torch.Generator | None
) -> Tensor:
    key = key_for(rows.tensor, generator, max(rows.tensor.dim(), len(shape)))
    if key is not None:
        # The kernel that draws without replacement always scores too.
        asked = request if request & DISTINCT else request & (LOGITS | DRAWS_LAST)
        return torch.ops.torchreparam.classes(key, rows.tensor, asked, shape)
    rows.require_drawable()
    if request & DISTINCT:
        return _race(rows, rows.uniforms(rows.tensor.shape, generator), shape[-1])
    return classes_at(rows, request, rows.uniforms(tuple(shape), generator))


def surely_are_classes(value: Tensor, classes: int) -> bool:
    """True if a kernel can look at `value`, and finds only class indices."""
    kernels = kernels_for(value, part=ROWS) if value.dtype == torch.int64 else None
    return kernels is not None and kernels.classes_are_valid(value, classes)


def score(rows: Rows, request: int, value: Tensor | None) -> Sequence[Tensor]:
    """What `request` asks for. `value` is int64, and its shape ends in the rows' batch shape."""
    request |= rows.request
    kernels = rows.kernels() if value is None else rows.kernels(value)
    if kernels is not None and not rows.learns_scale:
        found = kernels.score_classes(rows.tensor, request, value, rows.options_for(kernels))
        return found if rows.dtype is None else _rounded(rows, found)
    if kernels is not None or _is_for_compiler(rows, request, value):
        return _by_op(rows, request, value)
    if sharded := rows.on_shards():
        return sharded.score(rows, request, value)
    rows.require_no_negative_weight()
    if value is not None:
        value = checked_classes(value, rows.tensor.shape[-1])
    return _by_formula(rows, request, value)


def checked_classes(value: Tensor, classes: int) -> Tensor:
    """A copy, so backward needs no other. It is in range even where the check comes too late."""
    inside = value.clamp(0, classes - 1)
    named = "the last" if torch.compiler.is_compiling() else classes - 1
    require(inside == value, f"value must hold class indices from 0 to {named}")
    return inside


def _is_for_compiler(rows: Rows, request: int, value: Tensor | None) -> bool:
    """A learned temperature needs the formula anyway, and a compiler fuses that."""
    if request & DISTINCT or rows.learns_scale:
        return False
    return registered.serves(*rows.tensors, *([] if value is None else [value]))


def _by_op(rows: Rows, request: int, value: Tensor | None) -> list[Tensor]:
    return _rounded(rows, registered.scores(rows, request, value))


def _by_formula(rows: Rows, request: int, value: Tensor | None) -> list[Tensor]:
    return _rounded(rows, categorical(request | UNROUNDED, value, rows.plain().tensor))


def _rounded(rows: Rows, results: Sequence[Tensor]) -> list[Tensor]:
    dtype = rows.result_dtype
    return [each if each.dtype == dtype else each.to(dtype) for each in results]


def categorical(request: int, index: Tensor | None, parameter: Tensor) -> list[Tensor]:
    """The log-prob of `index`, the entropy, or both."""
    rows = Rows(in_whole_rows(parameter), bool(request & LOGITS))
    dtype = rows.working if request & UNROUNDED else rows.result_dtype
    if index is not None and request & DISTINCT:
        return [rows.floored(gathered(_distinct_log_probs, rows, index)).to(dtype)]

    def scores(rows: Rows, *picks: Tensor) -> list[Tensor]:
        probs, logs = rows.normalize(rows.working)
        found = []
        if picks:
            table = logs if picks[0].shape[-1] <= _FEW_DRAWS else logs.to(rows.widest)
            found.append(rows.floored(table.gather(-1, picks[0])))
        if request & ENTROPY:
            found.append(entropy_of(probs, logs).unsqueeze(-1))
        return found

    picks = [] if index is None else [draws_last(rows.tensor, request, index)]
    if rows.is_logits and all(each.shape[-1] <= _FEW_DRAWS for each in picks):
        # The two outputs' gradients are added before they are rounded to the parameter's dtype.
        by_hand = _SCORES_BY_HAND[request & (LOG_PROB | ENTROPY)]
        outputs = [*by_hand(scores, [rows.to(rows.working), *picks])]
    else:
        outputs = by_row(scores, [rows, *picks])
    if index is not None:
        outputs[0] = shaped_like(index, request, outputs[0])
    if request & ENTROPY:
        outputs[-1] = outputs[-1].squeeze(-1)
    return [each if each.dtype == dtype else each.to(dtype) for each in outputs]


def _with_options(
    request: int, index: Tensor | None, options: Options, parameter: Tensor
) -> list[Tensor]:
    rows = Rows.of(parameter, bool(request & LOGITS), options)
    found = categorical(request | UNROUNDED, index, rows.plain().tensor)
    return found if request & UNROUNDED else _rounded(rows, found)


FORMULAS["categorical"] = _with_options


def _scores_by_hand(has_entropy: bool, rows: Rows, picks: Tensor | None = None) -> Forward:
    probs, logs = rows.normalize(rows.working)
    found, centred = [] if picks is None else [logs.gather(-1, picks)], None
    if has_entropy:
        found.append(0 - (probs * logs.clamp_(min=LEAST_LOG)).sum(-1, keepdim=True))
        centred = logs.add_(found[-1])  # the logs, less their mean
    return found, (probs, picks, centred)


def _of_log_prob(gradient: Tensor, probs: Tensor, picks: Tensor, _: Tensor | None) -> Backward:
    spread = probs * -(gradient if picks.shape[-1] == 1 else gradient.sum(-1, keepdim=True))
    return [lambda: spread.scatter_add_(-1, picks, gradient)]


def _of_entropy(gradient: Tensor, probs: Tensor, _: Tensor | None, centred: Tensor) -> Backward:
    return [lambda: (probs * centred).mul_(-gradient)]


_SCORES_BY_HAND = {
    request: ByHand(partial(_scores_by_hand, request != LOG_PROB), backward, in_rows=True)
    for request, backward in (
        (LOG_PROB, [_of_log_prob]),
        (ENTROPY, [_of_entropy]),
        (LOG_PROB | ENTROPY, [_of_log_prob, _of_entropy]),
    )
}


def classes_at(rows: Rows, request: int, uniforms: Tensor) -> Tensor:
    """The first class whose running sum exceeds each uniform's share of the total."""
    weights = rows.weights(rows.working)
    sums = weights.cumsum(-1, dtype=rows.widest)
    shares = draws_last(rows.tensor, request, uniforms).clamp(
        max=1 - torch.finfo(sums.dtype).eps / 2
    )
    # A parallel scan may round a masked class's sum above the one before it.
    if not can_search(shares.shape[-1]):
        sums = torch.where(weights > 0, sums, 0.0)
        exceeds = sums.unsqueeze(-2) > (shares * sums.amax(-1, keepdim=True)).unsqueeze(-1)
        return shaped_like(uniforms, request, exceeds.int().argmax(-1))
    if not sums.is_cpu or torch.compiler.is_compiling():
        sums = torch.where(weights > 0, sums, 0.0).cummax(-1).values
    thresholds = shares * sums[..., -1:]
    found = torch.searchsorted(sums.contiguous(), thresholds.contiguous(), right=True)
    return shaped_like(uniforms, request, found.clamp(max=sums.shape[-1] - 1))


def _race(rows: Rows, uniforms: Tensor, draws: int) -> Tensor:
    """The classes with the largest log-weight plus Gumbel noise, in order."""
    is_masked = rows.tensor == (-math.inf if rows.is_logits else 0)
    require(
        (~is_masked).sum(-1) >= draws,
        "can't draw without replacement: num_samples is more than the classes that are not "
        f"masked in a row of {rows.name}",
    )
    limits = torch.finfo(rows.widest)
    logs = rows.relative(rows.widest) if rows.is_logits else rows.tensor.to(rows.widest).log()
    logs = logs.clamp(min=limits.min).masked_fill(is_masked, -math.inf)
    noise = -(-uniforms.clamp(min=limits.tiny).log()).log()
    if has_values(logs):
        best, order = (logs + noise).topk(min(draws + 1, logs.shape[-1]))
        if not (best[..., 1:] == best[..., :-1]).any():
            return order[..., :draws].contiguous()
    # Far below the largest logit the noise is rounded out of the score. Sorting by the noise
    # first lets it break those ties.
    noise, order = noise.sort(descending=True)
    ranks = descending_order(logs.gather(-1, order) + noise)
    return order.gather(-1, ranks[..., :draws])


def _distinct_log_probs(rows: Rows, index: Tensor) -> Tensor:
    return by_row(lambda *inputs: [_conditional_log_probs(*inputs)], [rows, index])[0]


def _conditional_log_probs(rows: Rows, index: Tensor) -> Tensor:
    """Each draw's log-prob among the classes that were left.

    What was left is summed from the last draw back, by doubling, since taking a drawn weight from
    the total would cancel. Each total is relative to the largest entry in it.
    """
    if rows.working != rows.widest and has_values(rows.tensor):
        weights = rows.weights(rows.widest)
        drawn = weights.gather(-1, index)
        if lies_within(drawn, _LEAST_WEIGHT, 1):  # so one reference serves for all
            never_drawn = weights.scatter(-1, index, 0.0).sum(-1, keepdim=True)
            return (drawn / (drawn.flip(-1).cumsum(-1).flip(-1) + never_drawn)).log()
    entries = rows.tensor.to(rows.widest)
    picked = entries.gather(-1, index)
    left = entries.scatter(-1, index[..., :-1], -math.inf if rows.is_logits else 0.0)

    def weight(entry: Tensor, reference: Tensor) -> Tensor:
        return (entry - reference).exp() if rows.is_logits else entry / reference

    # The last term is all that was left for the last draw, and each other is one draw.
    largest = left.detach().amax(-1, keepdim=True)
    reference = torch.cat([picked.detach()[..., :-1], largest], -1)
    steps = [1]
    while steps[-1] * 2 < index.shape[-1]:
        steps.append(steps[-1] * 2)
    for step in steps:  # a running maximum from the back, as ONNX has no `cummax`
        ahead = torch.cat([reference[..., step:], reference[..., -step:]], -1)
        reference = torch.maximum(reference, ahead)
    weights = weight(picked, reference)
    total = torch.cat([weights[..., :-1], weight(left, largest).sum(-1, keepdim=True)], -1)
    for step in steps:
        later = total[..., step:] * weight(reference[..., step:], reference[..., :-step])
        total = total + torch.nn.functional.pad(later, (0, step))
    if rows.is_logits:
        return picked - reference - total.log()
    return clamped(weights, torch.finfo(weights.dtype).tiny).log() - total.log()
