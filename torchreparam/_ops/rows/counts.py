"""Multinomial counts: their draw, their log-prob and their entropy."""

import math
import operator
from functools import partial

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward, can_look, is_finite
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import gathered, is_distributed
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.generator import check_generator, source
from torchreparam._ops.engine.keyed import key_for
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.portable import is_for_onnx
from torchreparam._ops.engine.saving import savable
from torchreparam._ops.engine.validate import lies_within
from torchreparam._ops.rows.categorical import classes_at
from torchreparam._ops.rows.row import LEAST_LOG, Rows, entropy_of
from torchreparam._runtime._backend import ROWS

MAX_TOTAL = 2**53  # up to here, float64 holds every count
_STIRLING_FROM = 24  # from here on, the series has all of float64's digits


def draw(rows: Rows, totals: Tensor, generator: torch.Generator | None) -> Tensor:
    """Counts in the widest dtype. `totals` is int64, and its shape ends in the batch shape."""
    check_generator(generator)
    rows = Rows(rows.tensor.detach(), rows.is_logits)
    if is_distributed(rows.tensor):
        return gathered(lambda rows, totals: draw(rows, totals, generator), rows, totals)
    kernels = kernels_for(rows.tensor, totals, dims=totals.dim() + 1, part=ROWS)
    if kernels is not None:
        return kernels.draw_counts(rows.tensor, rows.is_logits, totals, generator)
    key = key_for(rows.tensor, generator, totals.dim() + 1)
    if key is not None:
        return torch.ops.torchreparam.counts(key, rows.tensor, rows.is_logits, totals)
    rows.require_drawable()
    classes = rows.tensor.shape[-1]
    if totals.is_meta:  # where torch has no `binomial`
        return totals.new_empty((*totals.shape, classes), dtype=rows.widest)
    if is_for_onnx():  # nor has ONNX
        return _trial_by_trial(rows, totals, generator)
    # The trials go down a binary tree over the classes, which takes log(classes) calls.
    level, pairs = rows.weights(rows.widest), []
    while level.shape[-1] > 1:
        width = level.shape[-1]
        if torch.jit.is_tracing() or width % 2:
            level = torch.nn.functional.pad(level, (0, width % 2))
        left, right = level[..., 0::2], level[..., 1::2]
        level = left + right
        pairs.append((left, right, level, width))
    counts = totals.to(rows.widest).unsqueeze(-1)
    for left, right, both, width in reversed(pairs):
        # The rarer side is drawn, since its probability has all its digits. 0 / 0 has no trials.
        prob = (torch.minimum(left, right) / both).nan_to_num(0.0)
        drawn = _binomial(counts, prob.expand(counts.shape), generator)
        to_left = torch.where(left <= right, drawn, counts - drawn)
        counts = torch.stack([to_left, counts - to_left], -1).flatten(-2)[..., :width]
    return counts.expand(*totals.shape, classes).contiguous()


def _trial_by_trial(rows: Rows, totals: Tensor, generator: torch.Generator | None) -> Tensor:
    trials = torch.arange(totals.max(), device=totals.device)  # type: ignore[call-overload]
    is_made = trials.view(-1, *[1] * totals.dim()) < totals
    index = classes_at(rows, 0, rows.uniforms(is_made.shape, generator))
    classes = torch.arange(rows.tensor.shape[-1], device=totals.device)
    return ((index.unsqueeze(-1) == classes) & is_made.unsqueeze(-1)).sum(0).to(rows.widest)


def _binomial(trials: Tensor, prob: Tensor, generator: torch.Generator | None) -> Tensor:
    if torch.compiler.is_compiling():
        # torch can't trace it with symbolic sizes. `index` fixes them, at the cost of a guard.
        shape = [operator.index(size) for size in trials.shape]
        trials, prob = trials.new_empty(shape).copy_(trials), prob.new_empty(shape).copy_(prob)
    return torch.binomial(trials, prob, **source(generator))


def log_prob(rows: Rows, value: Tensor) -> Tensor:
    """In the widest dtype. The shape of `value` ends in that of the rows."""
    kernels = None if value.requires_grad else kernels_for(rows.tensor, value, part=ROWS)
    if kernels is not None:
        return kernels.counts_log_prob(
            rows.tensor, rows.is_logits, value if value.is_floating_point() else value.double()
        )
    rows.require_no_negative_weight()
    return counts_log_prob(rows.is_logits, savable(value), rows.tensor)[0]


def counts_log_prob(is_logits: bool, value: Tensor, parameter: Tensor) -> tuple[Tensor]:
    """The plain formula."""
    rows = Rows(parameter, is_logits)
    # Up to this total, the textbook formula in float64 has the digits that the result needs.
    is_single = rows.working != rows.widest and value.dtype != rows.widest
    forward = partial(_log_prob_by_hand, 2**16 if is_single else _STIRLING_FROM)
    run = ByHand(forward, [_backward], constants=[1], in_rows=True) if is_logits else by_row
    (found,) = run(partial(_log_prob_of_rows, rows), [rows.to(rows.widest), value.to(rows.widest)])
    return (found.squeeze(-1),)


def _log_prob_of_rows(rows: Rows, wide: Rows, counts: Tensor) -> list[Tensor]:
    """`wide` is the rows in the widest dtype. The textbook formula gives only the derivatives."""
    probs, logs = wide.normalize(rows.widest, rows.working)
    logs = rows.floored(logs)
    total = counts.sum(-1, keepdim=True)
    log_factorials, log_factorial = (counts + 1).lgamma(), (total + 1).lgamma()
    finite = torch.where(logs == -math.inf, 0.0, logs)
    # The derivatives of counts * logs without its value, which may overflow.
    powers = (counts - counts.detach()) * finite + counts.detach() * (finite - finite.detach())
    textbook = log_factorial + (powers - log_factorials).sum(-1, keepdim=True)
    terms = probs, logs, counts, total, log_factorials, log_factorial
    exact = _from_deviances(rows, *[each.detach() for each in terms])
    is_negative = (counts < 0).any(-1, keepdim=True)
    return [torch.where(is_negative, -math.inf, exact + (textbook - textbook.detach()))]


def _log_prob_by_hand(most: int, rows: Rows, counts: Tensor) -> Forward:
    probs, logs = rows.normalize(rows.widest)
    total = counts.sum(-1, keepdim=True)
    log_factorials, log_factorial = (counts + 1).lgamma_(), (total + 1).lgamma_()
    if can_look(total) and lies_within(total, 0, most) and lies_within(counts, 0, most):
        found = log_factorial + (counts * logs).sub_(log_factorials).sum(-1, keepdim=True)
        if is_finite(found):
            return [found], [torch.addcmul(counts, total, probs, value=-1)]
    exact = _from_deviances(rows, probs, logs, counts, total, log_factorials, log_factorial)
    is_negative = (counts < 0).any(-1, keepdim=True)
    counted = torch.where(is_negative | (logs == -math.inf), 0.0, counts)
    slope = torch.addcmul(counted, counted.sum(-1, keepdim=True), probs, value=-1)
    return [exact.masked_fill_(is_negative, -math.inf)], [slope]


def _backward(gradient: Tensor, slope: Tensor) -> Backward:
    return [lambda: gradient * slope]


def _from_deviances(rows: Rows, *terms: Tensor) -> Tensor:
    """The log-prob. The terms of the textbook formula are of size n log n, and cancel, but these
    are of the result's own size (Loader, "Fast and accurate computation of binomial
    probabilities", 2000)."""
    probs, logs, counts, total, log_factorials, log_factorial = terms
    expected = total * probs
    excess = counts - expected
    # log(counts / expected). Where a floor applies, the log-prob is not the probability's log.
    is_near = (excess.abs() < expected / 2) & (logs > rows.floored(logs.new_full((), -math.inf)))
    log_ratio = torch.where(is_near, (excess / expected).log1p(), (counts / total).log() - logs)
    deviance = torch.where(counts == 0, 0.0, counts * log_ratio) - excess
    of_classes = (_stirling_rest(counts, log_factorials) + deviance).sum(-1, keepdim=True)
    return _stirling_rest(total, log_factorial) - of_classes


FORMULAS["counts_log_prob"] = counts_log_prob


def entropy(rows: Rows, totals: Tensor, most: int | None) -> Tensor:
    """n H - log n! + the sum over the classes of E[log count!]. `most` is the largest total, if it
    is known without a look at `totals`."""
    if is_distributed(rows.tensor):
        return gathered(lambda rows, totals: entropy(rows, totals, most), rows, totals)
    if most is None:
        most = int(totals.max()) if totals.numel() and not totals.is_meta else 0
    rows.require_no_negative_weight()
    wide, n = rows.to(rows.widest), totals.to(rows.widest).unsqueeze(-1)
    (found,) = by_row(lambda *gated: [_entropy_of_rows(rows, *gated, most=most)], [wide, n])
    return found.squeeze(-1)


def _entropy_of_rows(rows: Rows, wide: Rows, n: Tensor, *, most: int) -> Tensor:
    probs, logs = wide.normalize(rows.widest, rows.working)
    one_trial = entropy_of(probs, logs).unsqueeze(-1)

    trials = n.unsqueeze(-1)
    counts = torch.arange(most + 1, dtype=n.dtype, device=n.device)
    others = (trials - counts).clamp(min=0)
    log_factorials = (counts + 1).lgamma()
    log_choose = (trials + 1).lgamma() - log_factorials - (others + 1).lgamma()
    log_hit = logs.clamp(min=LEAST_LOG).unsqueeze(-1)
    log_miss = (1 - probs).clamp(min=1e-30).log().unsqueeze(-1)
    log_chances = log_choose + counts * log_hit + others * log_miss
    chances = torch.where(counts <= trials, log_chances, -math.inf).exp()
    return n * one_trial - (n + 1).lgamma() + (chances * log_factorials).sum((-2, -1)).unsqueeze(-1)


def _stirling_rest(x: Tensor, log_factorial: Tensor) -> Tensor:
    """log x! - (x log x - x), which is about log(2π x) / 2."""
    inverse_square = x.square().reciprocal()
    series = 1 / 12 - inverse_square * (
        1 / 360 - inverse_square * (1 / 1260 - inverse_square / 1680)
    )
    large = (2 * math.pi * x).log() / 2 + series / x
    return torch.where(x < _STIRLING_FROM, log_factorial - torch.xlogy(x, x) + x, large)
