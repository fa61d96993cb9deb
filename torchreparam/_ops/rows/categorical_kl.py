"""The KL between rows of classes: the kernel, or the plain formula."""

import math
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import Backward, ByHand, Forward, can_look, is_finite
from torchreparam._ops.engine.devices import density_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import in_whole_rows
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime._backend import ROWS


def kl(p: Rows, q: Rows) -> Tensor:
    """Both have the same number of classes, and batch shapes that broadcast."""
    kernels = kernels_for(p.tensor, q.tensor, part=ROWS)
    if kernels is not None:
        return kernels.categorical_kl(*p, *q)
    p.require_no_negative_weight()
    q.require_no_negative_weight()
    return categorical_kl(p.is_logits, q.is_logits, p.tensor, q.tensor)[0]


def categorical_kl(p_is_logits: bool, q_is_logits: bool, p: Tensor, q: Tensor) -> tuple[Tensor]:
    p, q = in_whole_rows(p), in_whole_rows(q)
    dtype = torch.promote_types(p.dtype, q.dtype)
    working = torch.promote_types(dtype, torch.float32)
    wide = Rows(p.to(working), p_is_logits), Rows(q.to(working), q_is_logits)
    run = _BY_HAND if p_is_logits and q_is_logits else by_row
    (total,) = run(_kl_of_rows, wide)
    return (total.squeeze(-1).to(density_dtype(dtype, p)),)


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
