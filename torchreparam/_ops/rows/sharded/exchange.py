"""Scores, KLs and draws of whole rows, from each rank's part and a few numbers a row.

All the tensors here are ordinary ones. The ranks that share some rows get the same results, and
must give them the same upstream gradients.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.fallback import gradients_by
from torchreparam._ops.engine.shards import COPIES, Shards
from torchreparam._ops.rows import passes
from torchreparam._ops.rows.part import Mass, Part

#: The same op on parts that have all the classes. It gives the higher derivatives.
Formula = Callable[..., Sequence[Tensor]]


def scores(
    shards: Shards, part: Part, picks: Tensor | None, has_entropy: bool, formula: Formula
) -> Sequence[Tensor]:
    """The log-probs of `picks`, of shape (*batch, draws), and the entropy, of shape (*batch, 1)."""
    return _Scores.apply(*part, picks, has_entropy, shards, formula)


def kl(shards: Shards, p: Part, q: Part, formula: Formula) -> Tensor:
    """Of shape (*batch, 1)."""
    return _Kl.apply(*p, *q, shards, formula)


def classes_at(
    shards: Shards, part: Part, uniforms: Tensor, invert: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The class that each uniform stands for, and which rows have mass.

    As a kernel finds a tile and then a class, this finds a shard, where `invert` finds the class.
    That takes uniforms, and which rows have mass in the part.
    """
    masses, place = shards.stacked(passes.mass_of(part, with_moment=False))
    whole, log_shares = part.joined(Mass.unpacked(masses))
    shares = log_shares.exp().nan_to_num(0.0)
    # A parallel scan could round a massless shard's sum above the one before it.
    sums = [torch.zeros_like(shares[0])]
    for share in shares:
        sums.append(sums[-1] + share)
    points = uniforms.clamp(max=1 - torch.finfo(uniforms.dtype).eps / 2) * sums[-1]
    before, after = sums[place], sums[place + 1]
    is_own = (before <= points) & (points < after)
    within = torch.where(is_own, (points - before) / (after - before), 0.0)
    index = invert(within, masses[place, ..., 1:2] > 0) + shards.bounds()[-1].start
    return shards.summed(torch.where(is_own, index, 0).contiguous(), 1), whole.total > 0


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> tuple[Tensor, ...]:
        part, (picks, has_entropy, shards, formula) = Part(*given[:3]), given[3:]
        masses, _ = shards.stacked(passes.mass_of(part, has_entropy))
        mass, _ = part.joined(Mass.unpacked(masses))
        found = [mass.entropy()] if has_entropy else []
        if picks is not None:
            own = passes.own_entries(part, picks - shards.bounds()[-1].start)
            entries = shards.summed(own, 1)
            found.insert(0, part.scaled(entries - mass.reference) - mass.log_total())
        ctx.shards, ctx.formula, ctx.has_entropy = shards, formula, has_entropy
        ctx.set_materialize_grads(False)
        _save(ctx, *part, picks, *mass)
        return tuple(each.to(part.working) for each in found)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, needed, shards = _saved(ctx), ctx.needs_input_grad[:2], ctx.shards
        part, picks, mass = Part(*saved[:3]), saved[3], Mass(*saved[4:])
        if all(each is None for each in gradients):
            return (None,) * 7
        if torch.is_grad_enabled():
            found = _by_gathering(ctx, [part], gradients, picks)
        else:
            upstream = (
                None if picks is None else gradients[0],
                gradients[-1] if ctx.has_entropy else None,
            )
            picks = None if picks is None else picks - shards.bounds()[-1].start
            found = _finished(
                shards, passes.gradient_of_scores(part, mass, picks, upstream, needed)
            )
        return *found, None, None, None, None


class _Kl(torch.autograd.Function):
    """The KL between the shards' shares, plus the mean under p of the KL within a shard."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        p, q, (shards, ctx.formula) = Part(*given[:3]), Part(*given[3:6]), given[6:]
        numbers, _ = shards.stacked(passes.divergence_of(p, q))
        p_mass, p_logs = p.joined(Mass.unpacked(numbers[..., :3]))
        q_mass, q_logs = q.joined(Mass.unpacked(numbers[..., 3:6]))
        within = numbers[..., 6:].masked_fill(numbers[..., 4:5] == 0, math.inf)
        dtype, shares = torch.promote_types(p.working, q.working), p_logs.exp()
        terms = torch.where(shares.to(dtype) == 0, 0.0, shares * (within + (p_logs - q_logs)))
        found = terms.sum(0)
        ctx.shards = shards
        _save(ctx, *p, *q, torch.cat([*p_mass, *q_mass, found], -1))
        return found.to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *saved, numbers = _saved(ctx)
        p, q, needs = Part(*saved[:3]), Part(*saved[3:]), ctx.needs_input_grad
        if torch.is_grad_enabled():
            return *_by_gathering(ctx, [p, q], gradients), None, None
        found = passes.gradient_of_kl(p, q, numbers, gradients[0], needs[:2] + needs[3:5])
        return *_finished(ctx.shards, found[:2]), *_finished(ctx.shards, found[2:]), None, None


def _finished(shards: Shards, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One for each field of a part. Every shard adds to that of the scale."""
    of_logits, of_scale = gradients
    return [of_logits, None if of_scale is None else shards.summed(of_scale, 1), None]


def _by_gathering(
    ctx: Any, parts: Sequence[Part], gradients: Sequence[Tensor | None], *rest: Any
) -> list[Tensor | None]:
    """The gradients of the parts' fields, with a graph of their own."""
    fields: list[Any] = [each for part in parts for each in part]
    cuts = tuple(cut if cut == -1 else COPIES for cut in ctx.shards.cuts)

    def with_all_classes(tensor: Any) -> Any:
        if tensor is None:
            return None
        shards = Shards(ctx.shards.mesh, tensor.shape[:-1] + ctx.shards.shape[-1:], cuts)
        return shards.whole_in(1).local(shards.joined(tensor))

    def outputs(*given: Any) -> Sequence[Tensor]:
        triples = (given[at : at + 3] for at in range(0, len(given), 3))
        wholes = [Part(with_all_classes(x), s, with_all_classes(mask)) for x, s, mask in triples]
        return ctx.formula(*wholes, *rest)

    return gradients_by(outputs, fields, ctx.needs_input_grad, gradients)


def _save(ctx: Any, *given: Any) -> None:
    """Tensors, numbers and None."""
    ctx.numbers = [None if isinstance(each, Tensor) else each for each in given]
    if any(ctx.needs_input_grad):
        ctx.save_for_backward(*map(_to_save, given))


def _to_save(given: Any) -> Any:
    """Autograd refuses an inference tensor."""
    if not isinstance(given, Tensor):
        return None
    return given.clone() if given.is_inference() else given


def _saved(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.numbers, strict=True)
    return [number if tensor is None else tensor for tensor, number in pairs]
