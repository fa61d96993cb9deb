"""The classes that rows of logits keep: from a mask, from a list, and through the filters.

Rank order is by logit, then by the lower index. csrc/math/rows/kept.h has the same rules.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import gathered, is_distributed
from torchreparam._ops.engine.portable import descending_order
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._ops.engine.validate import has_values
from torchreparam._ops.rows import registered, words
from torchreparam._ops.rows.row import Rows
from torchreparam._runtime._backend import ROWS

# A share that falls short of its limit by no more than this meets it.
_SLACK = 2.0**-40


class Limits(NamedTuple):
    """Each is None, a number, or a tensor of shape (*batch, 1) in the widest dtype."""

    top_k: float | Tensor | None = None
    top_p: float | Tensor | None = None
    min_p: float | Tensor | None = None


def within(rows: Rows, mask: Tensor | None, among: Tensor | None) -> Rows:
    """`mask` ends in the classes. In `among`, an index that is out of range is padding."""
    if sharded := rows.on_shards():
        return sharded.within(rows, mask, among)
    given, classes = [each for each in (mask, among) if each is not None], rows.tensor.shape[-1]
    packer = kernels_for(rows.tensor, *given, part=ROWS)
    if packer is None and registered.serves(rows.tensor, *given):
        packer = torch.ops.torchreparam  # type: ignore[assignment]
    sets = []
    if mask is not None:
        sets.append(mask.clone() if packer is None else packer.pack_mask(mask))
    if among is not None:
        sets.append((mask_of if packer is None else packer.pack_classes)(among, classes))
    return rows._replace(kept=sets[0] if len(sets) == 1 else sets[0] & sets[1])


def mask_of(among: Tensor, classes: int) -> Tensor:
    places = torch.where((among >= 0) & (among < classes), among, classes)
    nothing = among.new_zeros((*among.shape[:-1], classes + 1), dtype=torch.bool)
    return nothing.scatter(-1, places, torch.ones_like(places, dtype=torch.bool))[..., :classes]


def filtered(rows: Rows, limits: Limits, largest_k: float = math.inf) -> Rows:
    """A row with NaN or +inf stays as it is, so that the fault shows when the row is used.

    No finite number in a tensor of `top_k` is above `largest_k`.
    """
    if sharded := rows.on_shards():
        return sharded.filtered(rows, limits)
    constant = rows.detach()
    tensors = [each for each in limits if isinstance(each, Tensor)]
    top_k, top_p, min_p = limits
    filled = [
        math.inf if top_k is None else top_k,
        1.0 if top_p is None else top_p,
        0.0 if min_p is None else min_p,
    ]
    kernels = constant.kernels(*tensors)
    if kernels is not None:
        kept = kernels.filter_classes(constant.tensor, constant.options_for(kernels), *filled)
    elif registered.serves(*constant.tensors, *tensors):
        kept = registered.filter_classes(constant, filled)
    else:
        kept = by_sorting(constant, limits, largest_k)
    return rows._replace(kept=kept)


def by_sorting(rows: Rows, limits: Limits, largest_k: float = math.inf) -> Tensor:
    """It counts how many classes each row keeps. Only the ties of the last need their index."""
    logits, (top_k, top_p, min_p) = rows.masked(), limits
    classes, scale = logits.shape[-1], 1.0 if rows.scale is None else rows.scale
    largest = logits.amax(-1, keepdim=True)
    kept = logits > -math.inf

    def log_weights(entries: Tensor) -> Tensor:
        return (entries.to(rows.widest) - largest.to(rows.widest)) * scale

    if top_k is not None or top_p is not None:
        most = _to_rank(limits, largest_k, classes)
        ranked = logits.topk(most).values
        counted = torch.ones_like(ranked, dtype=torch.bool)
        if isinstance(top_k, Tensor):
            counted = counted & (torch.arange(most, device=logits.device) < top_k)
        if top_p is not None:
            sums = torch.where(counted, log_weights(ranked).exp(), 0.0).cumsum(-1)
            before = torch.nn.functional.pad(sums[..., :-1], (1, 0))
            is_needed = (before <= 0) | (before < top_p * (1 - _SLACK) * sums[..., -1:])
            if isinstance(top_p, Tensor):
                is_needed = is_needed | (top_p >= 1)
            counted = counted & is_needed
        count = counted.sum(-1, keepdim=True).clamp(min=1)
        last = ranked.gather(-1, count - 1)
        is_above, is_tie = logits > last, logits == last
        ties = count - is_above.sum(-1, keepdim=True)
        stays = is_above | (is_tie & (is_tie.long().cumsum(-1) <= ties))
        if isinstance(top_k, Tensor) and top_p is None:
            stays = stays | (top_k >= classes)
        kept = kept & stays
    if min_p is not None:
        least = (min_p + torch.zeros_like(largest, dtype=rows.widest)).log() - _SLACK
        kept = kept & (log_weights(logits) >= least)
    is_faulty = ~(largest < math.inf) & (logits != -math.inf)
    return kept | is_faulty


def _to_rank(limits: Limits, largest_k: float, classes: int) -> int:
    """How many of a row's likeliest are put in order. A row that keeps them all needs none."""
    top_k = limits.top_k
    if not isinstance(top_k, Tensor):
        most = math.inf if top_k is None else top_k
    elif has_values(top_k) and top_k.numel():
        needed = top_k if limits.top_p is not None else top_k.where(top_k < classes, 1)
        most = needed.max().item()
    else:
        most = largest_k if limits.top_p is None else math.inf
    return classes if most == math.inf else min(int(most), classes)


def likeliest(rows: Rows) -> Tensor:
    """The first class in rank order."""
    if sharded := rows.on_shards():
        return sharded.likeliest(rows)
    if rows.kept is None:
        return rows.tensor.argmax(-1)
    if rows.kernels() is None:
        return rows.masked().argmax(-1)
    first = filtered(rows, Limits(top_k=1)).kept
    assert first is not None
    return words.first_of(first)


def in_rank_order(rows: Rows) -> Tensor:
    """Each row's classes whose probability is not exactly 0, padded with -1 to the longest."""
    if is_distributed(rows.tensor):
        return gathered(in_rank_order, Rows(rows.detach().masked(), rows.is_logits))
    entries, masked = rows.tensor.detach(), -math.inf if rows.is_logits else 0.0
    index = None
    if rows.kept is not None and words.is_packed(rows.kept) and not is_recorded():
        index = words.listed(rows.kept).expand(*entries.shape[:-1], -1)
        entries = entries.gather(-1, index.clamp(min=0)).masked_fill(index < 0, masked)
    else:
        entries = rows.detach().masked()
    order = descending_order(entries)
    is_kept = entries.gather(-1, order) != masked
    ranked = (order if index is None else index.gather(-1, order)).masked_fill(~is_kept, -1)
    width = is_kept.sum(-1).max().item() if is_kept.numel() else 0
    return ranked.narrow_copy(-1, 0, width)  # type: ignore[arg-type]
