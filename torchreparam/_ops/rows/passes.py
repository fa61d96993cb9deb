"""The passes over a part of some rows: the kernels, or plain torch a piece at a time.

Forward weighs the part alone. Backward is given the mass of the whole rows, and so writes the
part's gradient as if the other classes were there.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.rows.part import Mass, Part, Piece, pieces, rows_at
from torchreparam._ops.rows.request import DRAWS_LAST, ENTROPY, LOG_PROB, LOGITS
from torchreparam._ops.rows.row import LEAST_LOG
from torchreparam._runtime._backend import ROWS

# The loops for rows of up to this many classes keep no mass: their backward finds it again.
_SHORT = 64


def mass_of(part: Part, with_moment: bool) -> Tensor:
    """The three numbers of each row's `Mass`."""
    batch, kernels = part.logits.shape[:-1], _kernels_for(part)
    if kernels is not None:
        request = LOGITS | (ENTROPY if with_moment else 0)
        *_, numbers = kernels.scores_forward(part.logits, request, None, _options(kernels, part))
        return numbers.view(*batch, 3)
    numbers = _of_no_class(part, batch, 3)
    for piece in pieces(batch, part.logits):
        rows_at(numbers, piece).copy_(torch.cat(part.at(piece).mass(part.working, with_moment), -1))
    return numbers


def gradient_of_scores(
    part: Part,
    mass: Mass,
    picks: Any,
    upstream: Sequence[Tensor | None],
    needed: Sequence[bool],
) -> list[Tensor | None]:
    """Those of the logits and the scale. `picks` count from the part's first class, so those of
    other parts are out of range. `upstream` is that of their log-probs, and that of the entropy."""
    of_log_probs, of_entropy = upstream
    kernels = None if needed[1] else _kernels_for(part)
    if kernels is None:
        gradients = _Gradients(part, needed, part.logits.shape)
        for piece in pieces(part.logits.shape[:-1], part.logits):
            rest = (rows_at(each, piece) for each in (picks, *upstream))
            gradients.add(piece, mass, *_of_scaled_logits(part.at(piece), mass.at(piece), *rest))
        return gradients.finished()
    request = LOGITS | (0 if of_entropy is None else ENTROPY)
    index = None
    if of_log_probs is not None:
        request |= LOG_PROB | DRAWS_LAST
        index = torch.where(_is_among(picks, part), picks, 0)
    gradient = kernels.scores_backward(
        *(part.logits, request, index, _options(kernels, part), torch.cat(mass, -1)),
        *(of_log_probs, None if of_entropy is None else of_entropy.squeeze(-1)),
    )
    if index is not None:  # The first class stood in for those of other parts.
        first = part.first_class()
        gradient[..., :1] = _of_logits(first, *_of_scaled_logits(first, mass, picks, *upstream))
    return [gradient, None]


def own_entries(part: Part, picks: Tensor) -> Tensor:
    """0 for a class of another part's."""
    if not part.classes:
        return part.logits.new_zeros(picks.shape, dtype=part.widest)
    is_own = _is_among(picks, part)
    index = torch.where(is_own, picks, 0)
    mask = None if part.mask is None else part.mask.expand(part.logits.shape).gather(-1, index)
    entries = Part(part.logits.gather(-1, index), 1.0, mask).entries()
    return torch.where(is_own, entries.to(part.widest), 0.0).contiguous()


def _is_among(picks: Tensor, part: Part) -> Tensor:
    return (picks >= 0) & (picks < part.classes)


def _of_scaled_logits(
    part: Part, mass: Mass, picks: Tensor, of_log_probs: Tensor | None, of_entropy: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient, and which rows are in the loss."""
    logs = part.log_probs(mass, part.working)
    gradient, slope, is_used = logs.exp(), logs.new_zeros(()), logs.new_zeros((), dtype=torch.bool)
    if of_entropy is not None:
        slope = logs.clamp_(min=LEAST_LOG).add_(mass.entropy().to(logs.dtype)).mul_(-of_entropy)
        is_used = of_entropy != 0
    if of_log_probs is None:
        return gradient.mul_(slope), is_used
    total = of_log_probs.sum(-1, keepdim=True, dtype=part.widest)
    gradient.mul_(slope - total.to(logs.dtype))
    is_own = _is_among(picks, part)
    index, hits = torch.where(is_own, picks, 0), torch.where(is_own, of_log_probs, 0.0)
    if picks.shape[-1] > 1:
        gradient, hits = gradient.to(part.widest), hits.to(part.widest)
    return gradient.scatter_add_(-1, index, hits), is_used | (of_log_probs != 0).any(-1, True)


def divergence_of(p: Part, q: Part) -> Tensor:
    """For each pair of rows, the seven numbers of p's mass, q's, and the KL within the part."""
    batch = torch.broadcast_shapes(p.logits.shape, q.logits.shape)[:-1]
    kernels = _kernels_for(p, q)
    if kernels is not None:
        _, numbers = kernels.kl_forward(*_sides(kernels, p, q))
        return numbers.view(*batch, 8)[..., :7]
    numbers, dtype = _of_no_class(p, batch, 7), torch.promote_types(p.working, q.working)
    for piece in pieces(batch, p.logits):
        p_piece, q_piece = p.at(piece), q.at(piece)
        p_mass, q_mass = p_piece.mass(dtype), q_piece.mass(dtype)
        probs, gaps = _probs_and_gaps(p_piece, p_mass, q_piece, q_mass)
        kl = gaps.mul_(probs).sum(-1, keepdim=True).to(p.widest)
        rows_at(numbers, piece).copy_(torch.cat(torch.broadcast_tensors(*p_mass, *q_mass, kl), -1))
    return numbers


def gradient_of_kl(
    p: Part, q: Part, numbers: Tensor, upstream: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """Those of p's logits and scale, and of q's. The seven numbers are of the whole rows."""
    kernels = None if needed[1] or needed[3] else _kernels_for(p, q)
    if kernels is not None:
        kept = torch.nn.functional.pad(numbers, (0, 1), value=1.0)  # logits have no floor
        given = *_sides(kernels, p, q), kept, upstream.squeeze(-1)
        of_p, of_q = kernels.kl_backward(*given, needed[::2])
        return [of_p, None, of_q, None]
    shape = torch.broadcast_shapes(p.logits.shape, q.logits.shape)
    to_p, to_q = _Gradients(p, needed[:2], shape), _Gradients(q, needed[2:], shape)
    p_mass, q_mass = Mass.unpacked(numbers[..., :3]), Mass.unpacked(numbers[..., 3:6])
    kls = numbers[..., 6:].to(upstream.dtype)
    slopes = upstream.masked_fill(kls == math.inf, 0)  # an infinite KL is a constant
    for piece in pieces(shape[:-1], p.logits):
        q_piece, kl, slope = q.at(piece), rows_at(kls, piece), rows_at(slopes, piece)
        probs, gaps = _probs_and_gaps(p.at(piece), p_mass.at(piece), q_piece, q_mass.at(piece))
        if any(needed[:2]):
            to_p.add(piece, p_mass, gaps.sub_(kl).mul_(probs).mul_(slope), slope != 0)
        if any(needed[2:]):
            q_probs = q_piece.log_probs(q_mass.at(piece), probs.dtype).exp_()
            to_q.add(piece, q_mass, (q_probs - probs).mul_(slope), slope != 0)
    return to_p.finished() + to_q.finished()


def _probs_and_gaps(p: Part, p_mass: Mass, q: Part, q_mass: Mass) -> tuple[Tensor, Tensor]:
    """p's probabilities, and log(p / q), which is 0 where p has no mass."""
    dtype = torch.promote_types(p.working, q.working)
    logs, log_total = p.log_weights(p_mass.reference, dtype), p_mass.log_total()
    gaps = logs - q.log_weights(q_mass.reference, dtype)
    gaps -= (log_total - q_mass.log_total()).to(dtype)  # rounded once, so close rows keep digits
    probs = logs.sub_(log_total.to(dtype)).exp_()
    return probs, gaps.masked_fill_(probs == 0, 0)


class _Gradients:
    """Those of a part's logits and scale, from that of each piece of its scaled logits."""

    def __init__(self, part: Part, needed: Sequence[bool], shape: torch.Size) -> None:
        self.part, self.is_summed = part, part.logits.numel() != shape.numel()
        logits, self.of_logits, self.of_scale = part.logits, None, None
        if needed[0]:
            dtype = part.widest if self.is_summed else logits.dtype
            self.of_logits = logits.new_zeros(logits.shape, dtype=dtype)
        if needed[1]:
            self.of_scale = logits.new_zeros(part.scale.shape, dtype=part.widest)

    def add(self, piece: Piece, mass: Mass, gradient: Tensor, is_used: Tensor) -> None:
        part = self.part.at(piece)
        if self.of_scale is not None:
            gaps = part.entries().to(gradient.dtype) - mass.at(piece).reference.to(gradient.dtype)
            terms = gaps.mul_(gradient).masked_fill_(part.entries() == -math.inf, 0)
            sums = terms.sum(-1, keepdim=True, dtype=part.widest).masked_fill_(~is_used, 0)
            target = rows_at(self.of_scale, piece)
            target += sums.sum_to_size(target.shape)
        if self.of_logits is not None:
            found, target = _of_logits(part, gradient, is_used), rows_at(self.of_logits, piece)
            if self.is_summed:
                target += found.to(target.dtype).sum_to_size(target.shape)
            else:
                target.copy_(found.view(target.shape))

    def finished(self) -> list[Tensor | None]:
        pairs = (self.of_logits, self.part.logits), (self.of_scale, self.part.scale)
        return [found if found is None else found.to(given.dtype) for found, given in pairs]


def _of_logits(part: Part, gradient: Tensor, is_used: Tensor) -> Tensor:
    """A masked class, and a row that the loss leaves out, get 0 whatever they hold."""
    counts = is_used if part.mask is None else is_used & part.mask
    return part.scaled(gradient).masked_fill_(~counts, 0)


def _of_no_class(part: Part, batch: Sequence[int], count: int) -> Tensor:
    """What an empty shard has: a total of 0, at a reference that is no row's largest."""
    numbers = part.logits.new_zeros((*batch, count), dtype=part.widest)
    numbers[..., 0:6:3] = torch.finfo(part.widest).min
    return numbers


def _kernels_for(*parts: Part) -> Any:
    if parts[0].classes <= _SHORT:
        return None
    tensors = [each for part in parts for each in part if isinstance(each, Tensor)]
    return kernels_for(*tensors, dims=max(each.dim() for each in tensors), part=ROWS)


def _options(kernels: Any, part: Part) -> Any:
    return part.as_rows().options_for(kernels)


def _sides(kernels: Any, p: Part, q: Part) -> tuple[Any, ...]:
    return p.logits, (True, _options(kernels, p)), q.logits, (True, _options(kernels, q))
