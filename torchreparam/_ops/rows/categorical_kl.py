"""The KL between rows of classes: the kernel, or the plain formula."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.devices import density_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import in_whole_rows
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.left_out import one_by_row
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
    return (one_by_row(_kl_of_rows, *wide).to(density_dtype(dtype, p)),)


def _kl_of_rows(p: Rows, q: Rows) -> Tensor:
    probs, p_logs = p.normalize(p.working)
    _, q_logs = q.normalize(q.working)
    is_missing = q_logs == -math.inf if q.is_logits else q.tensor == 0
    has_mass = probs != 0
    # Selecting before the product keeps 0 * inf out of every derivative.
    total = (probs * torch.where(has_mass & ~is_missing, p_logs - q_logs, 0.0)).sum(-1)
    is_infinite = (has_mass & is_missing).any(-1)
    # A row with no mass makes the sum NaN, unless all its terms were left out above.
    flaw = 0 * (total.detach() + q_logs.detach().amax(-1))
    return torch.where(is_infinite, math.inf + flaw, total)


FORMULAS["categorical_kl"] = categorical_kl
