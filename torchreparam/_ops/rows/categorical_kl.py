"""The KL between rows of classes: the kernel, or the plain formula."""

import math
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward, can_look, is_finite
from torchreparam._ops.engine.devices import density_dtype
from torchreparam._ops.engine.distributed import in_whole_rows
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.rows import registered
from torchreparam._ops.rows.row import Options, Rows

#: Whether a side is logits, and its options.
Side = tuple[bool, Options]


def kl(p: Rows, q: Rows) -> Tensor:
    """Both have the same number of classes, and batch shapes that broadcast."""
    kernels, is_learned = p.kernels(*q.tensors), p.learns_scale or q.learns_scale
    if kernels is not None and not is_learned:
        of_p, of_q = (p.is_logits, p.options_for(kernels)), (q.is_logits, q.options_for(kernels))
        has_dtype = p.dtype is not None or q.dtype is not None
        total = kernels.categorical_kl(p.tensor, of_p, q.tensor, of_q, has_dtype)
        if not has_dtype:
            return total
    elif kernels is not None or (not is_learned and registered.serves(*p.tensors, *q.tensors)):
        total = registered.kl(p, q)
    elif sharded := p.on_shards(q.tensor):
        return sharded.kl(p, q)
    else:
        p.require_no_negative_weight()
        q.require_no_negative_weight()
        total = _unrounded_kl(p, q)
    return total.to(torch.promote_types(p.result_dtype, q.result_dtype))


def categorical_kl(of_p: Side, of_q: Side, unrounded: bool, p: Tensor, q: Tensor) -> tuple[Tensor]:
    total = _unrounded_kl(Rows.of(p, *of_p), Rows.of(q, *of_q))
    dtype = density_dtype(torch.promote_types(p.dtype, q.dtype), p)
    return (total if unrounded else total.to(dtype),)


def _unrounded_kl(p: Rows, q: Rows) -> Tensor:
    working = torch.promote_types(p.working, q.working)
    wide = [each.over(in_whole_rows(each.tensor)).to(working).plain() for each in (p, q)]
    run = _BY_HAND if p.is_logits and q.is_logits else by_row
    return run(_kl_of_rows, wide)[0].squeeze(-1)


def _kl_of_rows(p: Rows, q: Rows) -> list[Tensor]:
    probs, p_logs = p.normalize(p.working)
    _, q_logs = q.normalize(q.working)
    return [_masked_kl(q, probs, p_logs - q_logs, q_logs)[0]]


def _masked_kl(q: Rows, probs: Tensor, gaps: Tensor, q_logs: Tensor) -> tuple[Tensor, ...]:
    """The KL, then the gaps between the logs that count in it, and where it is infinite."""
    is_missing = q_logs == -math.inf if q.is_logits else q.tensor == 0
    has_mass = probs != 0
    # Selecting before the product keeps 0 * inf out of every derivative.
    gaps = torch.where(has_mass & ~is_missing, gaps, 0.0)
    total = (probs * gaps).sum(-1, keepdim=True)
    is_infinite = (has_mass & is_missing).any(-1, keepdim=True)
    # A row with no mass makes the sum NaN, unless all its terms were left out above.
    flaw = 0 * (total.detach() + q_logs.detach().amax(-1, keepdim=True))
    return torch.where(is_infinite, math.inf + flaw, total), gaps, is_infinite


def _kl_by_hand(p: Rows, q: Rows) -> Forward:
    (probs, p_logs), (q_probs, q_logs) = p.normalize(p.working), q.normalize(q.working)
    gaps = p_logs - q_logs
    if can_look(gaps) and is_finite(total := (probs * gaps).sum(-1, keepdim=True)):
        return [total], (probs, q_probs, gaps.sub_(total), None)  # no class is masked
    total, gaps, is_infinite = _masked_kl(q, probs, gaps, q_logs)
    return [total], (probs, q_probs, gaps.sub_(total.masked_fill(is_infinite, 0)), is_infinite)


def _backward(gradient: Tensor, *kept: Any) -> Backward:
    probs, q_probs, centred_gaps, is_infinite = kept
    if is_infinite is not None:
        gradient = gradient.masked_fill(is_infinite, 0)
    return lambda: (probs * centred_gaps).mul_(gradient), lambda: (q_probs - probs).mul_(gradient)


_BY_HAND = ByHand(_kl_by_hand, [_backward], in_rows=True)
FORMULAS["categorical_kl"] = categorical_kl
