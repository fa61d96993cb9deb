"""Draws, scores and KLs of rows that are DTensors.

A rank that has whole rows calls the ordinary op on them. Logits that are sharded by class go
through `exchange.py`, and weights that are sharded so are gathered first.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from torchreparam._ops.engine.keyed import key_for
from torchreparam._ops.engine.philox import uniforms_at
from torchreparam._ops.engine.sharded_stream import drawn_part, first_ranks, positions
from torchreparam._ops.engine.shards import Shards
from torchreparam._ops.engine.validate import require
from torchreparam._ops.rows import categorical, categorical_kl
from torchreparam._ops.rows.part import Part, pieces, rows_at
from torchreparam._ops.rows.request import (
    DRAWS_LAST,
    ENTROPY,
    LOG_PROB,
    LOGITS,
    draws_last,
    shaped_like,
)
from torchreparam._ops.rows.row import Rows
from torchreparam._ops.rows.sharded import exchange


def local_rows(rows: Rows, shards: Shards) -> Rows:
    """Each rank that shares a row gets the whole gradient of its scale."""
    scale = shards.whole_in(1).local(rows.scale) if isinstance(rows.scale, Tensor) else rows.scale
    return rows._replace(scale=None).map(shards.local)._replace(scale=scale)


def score(rows: Rows, request: int, value: Tensor | None) -> Sequence[Tensor]:
    rows.require_no_negative_weight()
    shards = _shards_of(rows)
    own, of_results, index = local_rows(rows, shards), [], None
    if value is not None:
        of_results.append(_of_classes(shards, request, value.shape))
        given, last = of_results[0].local(value), rows.tensor.shape[-1] - 1
        index = given.clamp(0, last)  # where the check can't stop the program in time
        require(
            of_results[0].all(index == given), f"value must hold class indices from 0 to {last}"
        )
    if request & ENTROPY:
        of_results.append(shards.without(1))
    if shards.cutting(1):
        parts = [each.to(own.result_dtype) for each in _scores(shards, own, request, index)]
    else:
        parts = [*categorical.score(own, request, index)]
    sources = [*rows.tensors, *own.tensors]
    return [each.result(part, sources) for each, part in zip(of_results, parts, strict=True)]


def _scores(shards: Shards, own: Rows, request: int, index: Tensor | None) -> list[Tensor]:
    def formula(whole: Part, picks: Tensor | None) -> list[Tensor]:
        asked = request & (LOG_PROB | ENTROPY) | DRAWS_LAST
        found = [*categorical.score(whole.as_rows(), asked, picks)]
        return [*found[:-1], found[-1].unsqueeze(-1)] if request & ENTROPY else found

    picks = None if index is None else draws_last(own.tensor, request, index)
    found = [*exchange.scores(shards, Part.of(own), picks, bool(request & ENTROPY), formula)]
    if index is not None:
        found[0] = shaped_like(index, request, found[0])
    if request & ENTROPY:
        found[-1] = found[-1].squeeze(-1)
    return found


def kl(p: Rows, q: Rows) -> Tensor:
    p.require_no_negative_weight()
    q.require_no_negative_weight()
    shards = _shards_of(p, q)
    p_own, q_own = local_rows(p, shards), local_rows(q, shards)

    def formula(*wholes: Part) -> list[Tensor]:
        return [categorical_kl.kl(*map(Part.as_rows, wholes)).unsqueeze(-1)]

    if shards.cutting(1):
        part = exchange.kl(shards, Part.of(p_own), Part.of(q_own), formula).squeeze(-1)
        part = part.to(torch.promote_types(p_own.result_dtype, q_own.result_dtype))
    else:
        part = categorical_kl.kl(p_own, q_own)
    return shards.without(1).result(part, [*p.tensors, *q.tensors, *p_own.tensors, *q_own.tensors])


def draw(
    rows: Rows, request: int, shape: Sequence[int], generator: torch.Generator | None
) -> Sequence[Tensor]:
    """With replacement."""
    rows.require_no_negative_weight()
    shards = _shards_of(rows)
    own, of_classes = local_rows(rows.detach(), shards), _of_classes(shards, request, shape)
    device = own.tensor.device
    key = key_for(own.tensor, generator, max(own.tensor.dim(), len(shape)))
    if key is None:
        uniforms = drawn_part(torch.rand, of_classes, own.widest, device, generator)
    else:
        uniforms = uniforms_at(first_ranks(key, shards.mesh), positions(of_classes, device))
    invert = partial(_classes_at, own, key is not None)
    points = draws_last(own.tensor, request, uniforms)
    if rows.is_logits:
        picks, has_mass = exchange.classes_at(shards, Part.of(own), points, invert)
    else:
        has_mass = own.has_mass().unsqueeze(-1)
        picks = invert(points, has_mass)
    require(of_classes.all(has_mass), rows.why_not_drawable)
    index = of_classes.joined(shaped_like(uniforms, request, picks))
    return [index, *(score(rows, request, index) if request & (LOG_PROB | ENTROPY) else ())]


def _classes_at(rows: Rows, is_keyed: bool, uniforms: Tensor, has_mass: Tensor) -> Tensor:
    """Both are of shape (*batch, draws). A row with no mass gives some class."""
    found = torch.zeros_like(uniforms, dtype=torch.int64)
    kernels = rows.kernels(uniforms) if is_keyed else None
    request = DRAWS_LAST | rows.request & LOGITS
    for piece in pieces(rows.tensor.shape[:-1], rows.tensor):
        some, points = rows.map(partial(rows_at, piece=piece)).plain(), rows_at(uniforms, piece)
        some = some.over(torch.where(rows_at(has_mass, piece), some.tensor, 1.0))
        rows_at(found, piece).copy_(
            categorical.classes_at(some, request, points)
            if kernels is None
            else kernels.classes_at(some.tensor, request, points)[0]
        )
    return found


def are_valid(rows: Rows) -> bool:
    """DTensor's own maximum can lose a NaN, and fails on an empty shard."""
    shards = Shards.following([rows.tensor], rows.tensor.shape)
    entries, masked = shards.local(rows.tensor.detach()), -math.inf if rows.is_logits else 0
    counts = entries.new_zeros((2, *entries.shape[:-1]), dtype=torch.int32)
    if entries.shape[-1] > 0:
        largest = entries.amax(-1)
        is_sound = largest < math.inf
        is_sound &= True if rows.is_logits else entries.amin(-1) >= 0
        counts += torch.stack([largest > masked, ~is_sound])
    with_mass, flawed = shards.summed(counts, 1)
    return bool(shards.without(1).all((with_mass > 0) & (flawed == 0)))


def _shards_of(*sides: Rows) -> Shards:
    tensors = [each.tensor for each in sides]
    shards = Shards.following(tensors, torch.broadcast_shapes(*(each.shape for each in tensors)))
    return shards if all(each.is_logits for each in sides) else shards.whole_in(1)


def _of_classes(shards: Shards, request: int, shape: Sequence[int]) -> Shards:
    """Class indices are cut as their rows' batch is."""
    batch = shards.whole_in(1) if request & DRAWS_LAST else shards.without(1)
    return batch._replace(shape=torch.Size(shape))
