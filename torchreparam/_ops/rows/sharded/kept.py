"""The classes that rows keep, where those are DTensors: bools that are cut as the logits are."""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.shards import Shards
from torchreparam._ops.engine.validate import holds
from torchreparam._ops.rows import kept, words
from torchreparam._ops.rows.row import Rows
from torchreparam._ops.rows.sharded.ops import local_rows


def within(rows: Rows, mask: Tensor | None, among: Tensor | None) -> Rows:
    shards, sets = Shards.following([rows.tensor], rows.tensor.shape), []
    if mask is not None:
        sets.append(shards.fitted(mask.shape).joined(shards.local(mask).clone()))
    if among is not None:
        classes = shards.bounds()[-1]
        own = kept.mask_of(shards.whole_in(1).local(among) - classes.start, len(classes))
        sets.append(shards.fitted(among.shape[:-1] + shards.shape[-1:]).joined(own))
    if len(sets) == 2:
        both = shards.fitted(torch.broadcast_shapes(sets[0].shape, sets[1].shape))
        sets = [both.joined(both.local(sets[0]) & both.local(sets[1]))]
    return rows._replace(kept=sets[0])


def filtered(rows: Rows, limits: kept.Limits) -> Rows:
    """It gathers the classes, unless each row is to keep its likeliest or all that it has."""
    is_greedy = _is_greedy(limits)
    if is_greedy and isinstance(limits.top_k, Tensor) and holds(limits.top_k == math.inf, ""):
        return rows  # a tensor of temperatures, of which none is 0
    shards = Shards.following([rows.tensor], rows.tensor.shape)
    of_filter = shards if is_greedy else shards.whole_in(1)
    own = local_rows(rows.detach(), of_filter)
    limits = kept.Limits(
        *(shards.whole_in(1).local(each) if isinstance(each, Tensor) else each for each in limits)
    )
    bools = torch.zeros_like(own.tensor, dtype=torch.bool)
    if bools.numel():
        found = kept.filtered(own, limits).kept
        assert found is not None
        bools = words.as_bools(found, own.tensor.shape[-1])
    if of_filter.cutting(1):
        best, place = shards.stacked(_likeliest_here(own, shards)[0])
        stays = (best.argmax(0) == place) | ~(best[place] < math.inf)
        bools = bools & (stays | (limits.top_k != 1))
    return rows._replace(kept=shards.joined(shards.local(of_filter.joined(bools))))


def _is_greedy(limits: kept.Limits) -> bool:
    top_k, top_p, min_p = limits
    if top_p is not None or min_p is not None:
        return False
    return (
        holds((top_k == 1) | (top_k == math.inf), "") if isinstance(top_k, Tensor) else top_k == 1
    )


def likeliest(rows: Rows) -> Tensor:
    shards = Shards.following([rows.tensor], rows.tensor.shape)
    entry, index = _likeliest_here(local_rows(rows.detach(), shards), shards)
    (entries, _), (indices, _) = shards.stacked(entry), shards.stacked(index)
    return shards.without(1).joined(indices.gather(0, entries.argmax(0, keepdim=True))[0, ..., 0])


def _likeliest_here(own: Rows, shards: Shards) -> tuple[Tensor, Tensor]:
    """The entry and the class, each of shape (*batch, 1). An empty shard is never the first."""
    shape = (*own.tensor.shape[:-1], 1)
    if own.tensor.numel() == 0:
        return own.tensor.new_full(shape, -math.inf), own.tensor.new_zeros(shape, dtype=torch.int64)
    index = kept.likeliest(own).unsqueeze(-1)
    picked = own._replace(scale=None).map(lambda x: x.expand(own.tensor.shape).gather(-1, index))
    return picked.masked(), index + shards.bounds()[-1].start
