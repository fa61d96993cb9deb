"""Lower-triangular factors on torch's BLAS. None is repeated for the vectors that it serves."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def inverse_factor(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """As `cholesky_ex` of the matrix's inverse, which is never formed.

    Factored with its axes reversed, the matrix is U Uᵀ with U upper-triangular, so its inverse is
    L Lᵀ with L the inverse of Uᵀ.
    """
    reversed_factor, failures = torch.linalg.cholesky_ex(matrix.flip(-2, -1))
    upper = reversed_factor.flip(-2, -1)
    return torch.linalg.solve_triangular(upper.mT, identity_like(matrix), upper=False), failures


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def diagonal_of(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def times_transpose(factor: Tensor) -> Tensor:
    """L Lᵀ."""
    with _without_autocast(factor):
        return factor @ factor.mT


def affine(loc: Tensor, factor: Tensor, vectors: Tensor) -> Tensor:
    """loc + L v for each vector. As in torch, it reads the upper triangle too."""
    with _without_autocast(factor):  # ONNX's tracer has no `mT`
        if loc.dim() == 1 and factor.dim() == vectors.dim() == 2:
            return torch.addmm(loc, vectors, factor.t())
        return _by_factor(lambda own, rows: rows @ own.transpose(-2, -1), factor, vectors) + loc


def solved(factor: Tensor, vectors: Tensor) -> Tensor:
    """L⁻¹ v for each vector."""
    return _by_factor(_solve_rows, factor, vectors)


def _solve_rows(factor: Tensor, rows: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(factor, rows.mT, upper=False).mT


def _by_factor(apply: Callable[..., Tensor], factor: Tensor, vectors: Tensor) -> Tensor:
    """`apply` gets the vectors that share a factor as the rows of one matrix. The factors' batch
    shape broadcasts to the vectors'."""
    *batch, size = vectors.shape
    if factor.dim() == 2:
        return apply(factor, vectors.reshape(math.prod(batch), size)).reshape(vectors.shape)
    padded = [1] * (vectors.dim() + 1 - factor.dim()) + [*factor.shape[:-2]]
    own = [dim for dim, extent in enumerate(padded) if extent != 1]
    shared = [dim for dim, extent in enumerate(padded) if extent == 1]
    order = [*own, *shared, len(batch)]
    factors, count = (math.prod([batch[dim] for dim in dims]) for dims in (own, shared))
    grouped = vectors.permute(order)
    found = apply(factor.reshape(factors, size, size), grouped.reshape(factors, count, size))
    return found.reshape(grouped.shape).movedim([*range(len(order))], order).contiguous()


def _without_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Its rounding would lose the smaller eigenvalues, and part a draw from its log-prob."""
    if like.is_meta or not torch.is_autocast_enabled(like.device.type):
        return contextlib.nullcontext()
    return torch.autocast(like.device.type, enabled=False)
