"""The formulas of `loc + L z`, for a lower-triangular factor L and standard Normal z.

All tensors are in one working dtype, and `loc` has the whole batch shape.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from torchreparam._ops.engine.by_hand import is_finite
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.engine.forms import LOG
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.validate import has_values
from torchreparam._ops.formulas.elementary import displacement, log_of_ratio
from torchreparam._ops.formulas.normal import OPS as NORMAL_OPS
from torchreparam._ops.formulas.triangular import affine, diagonal_of, identity_like, solved

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_DRAW_AND_SCORE = cast(Op, NORMAL_OPS.rsample_and_log_prob)
_ENTROPY = cast(Op, NORMAL_OPS.entropy)


def log_prob(value: Tensor, loc: Tensor, factor: Tensor) -> Tensor:
    return _sparing_unused(partial(_log_density, None), -1, value - loc, factor)


def scored_noise(
    shape: torch.Size, like: Tensor, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """A standard Normal's draws, and their summed log-prob, in one pass."""
    zero = like.new_zeros(())
    noise, score = _DRAW_AND_SCORE((zero, zero), (None, LOG), shape, like.dtype, 1, generator)
    return noise, score


def log_prob_of_noise(noise: Tensor, score: Tensor | None, loc: Tensor, factor: Tensor) -> Tensor:
    """Of a draw that moves with the parameters. `score` is the noise's own, if that is known."""
    parameters = loc, diagonal_of(factor)  # Normals of these scales have the same density at `loc`
    if score is None:
        return _DRAW_AND_SCORE(parameters, (), noise.shape, loc.dtype, 1, None, noise)[1]
    no_noise = loc.new_zeros(loc.shape)
    at_loc = _DRAW_AND_SCORE(parameters, (), loc.shape, loc.dtype, 1, None, no_noise)[1]
    # A trace's sizes are tensors, whose product with a number would be in float32.
    return torch.add(score, loc.shape[-1], alpha=_LOG_ROOT_TWO_PI) + at_loc


def log_prob_of_constant(noise: Tensor, loc: Tensor, factor: Tensor) -> Tensor:
    """Of a draw that is held still, and from which the parameters move away."""
    shift = affine(displacement(loc), displacement(factor).tril(), noise)
    return _sparing_unused(partial(_log_density, noise), -1, -shift, factor)


def log_prob_through(draw: Tensor, noise: Tensor, factor: Tensor) -> Tensor:
    """Of a draw that moves, under parameters that are held still."""
    score = partial(_log_density, noise.detach())
    return _sparing_unused(score, -1, displacement(draw), factor.detach())


def entropy(loc: Tensor, factor: Tensor) -> Tensor:
    """That of Normals whose scales are L's diagonal."""
    return _ENTROPY((diagonal_of(factor),), (), loc.shape, loc.dtype, 1)[0]


def kl(p_loc: Tensor, p_factor: Tensor, q_loc: Tensor, q_factor: Tensor) -> Tensor:
    return _sparing_unused(_kl, 1, p_loc - q_loc, p_factor, q_factor)


def _log_density(noise: Tensor | None, offset: Tensor, factor: Tensor) -> Tensor:
    """At `offset` from the draw that this noise makes, or else from `loc`."""
    z = solved(factor, offset) if noise is None else noise + solved(factor, offset)
    return -((z * 0.5) * z).sum(-1) - (diagonal_of(factor).log() + _LOG_ROOT_TWO_PI).sum(-1)


def _kl(offset: Tensor, p: Tensor, q: Tensor) -> Tensor:
    """With E = Q⁻¹ P - I, it is |Q⁻¹ offset|² / 2 + |E|² / 2 + tr E - log det(Q⁻¹ P).

    E is made from P - Q, so no term is of the order of 1 where the two are close.
    """
    z, difference = solved(q, offset), p - q.tril()
    excess = torch.linalg.solve_triangular(q, difference, upper=False)
    log_ratios = log_of_ratio(diagonal_of(p), diagonal_of(q), diagonal_of(difference))
    of_factors = ((excess * 0.5) * excess).sum(-1) + (diagonal_of(excess) - log_ratios)
    return ((z * 0.5) * z).sum(-1) + of_factors.sum(-1)


def _sparing_unused(
    formula: Callable[..., Tensor], sign: int, offset: Tensor, *factors: Tensor
) -> Tensor:
    """`formula(offset, *factors)`, where a result that the loss leaves out adds 0 to each gradient.

    Gates around the formula would repeat a factor for each vector. So it runs on sound stand-ins,
    and what was unsound is added afterwards, between gates. `sign` is that of the result at an
    infinite offset.
    """
    if has_values(offset, *factors) and is_finite(result := formula(offset, *factors)):
        return result
    is_sound, stand_ins = offset.isfinite(), []
    flaws = offset.masked_fill(is_sound, 0)
    for factor in factors:
        rows_are_sound = factor.tril().isfinite().all(-1) & (diagonal_of(factor) > 0)
        stand_in = identity_like(factor) + displacement(factor)
        stand_ins.append(torch.where(rows_are_sound.unsqueeze(-1), factor, stand_in))
        flaws = flaws + torch.where(rows_are_sound, 0.0, math.nan)
    result = formula(torch.where(is_sound, offset, 0.0), *stand_ins)

    def with_flaws(result: Tensor, flaws: Tensor) -> list[Tensor]:
        # The last factor is 1, and takes a flaw to every gradient of a result that is used.
        return [result + sign * flaws.square().sum(-1, keepdim=True) * displacement(result).exp()]

    return by_row(with_flaws, [result.unsqueeze(-1), flaws])[0].squeeze(-1)
