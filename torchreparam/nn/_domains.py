"""Maps between a constrained value and the unconstrained tensor, of one shape, that stores it.

torch's own transforms leave their domain in floating point: `exp` reaches 0 and inf, and `L Lᵀ`
gets too ill-conditioned to factor. These stay inside for any finite input. They are part of the
`state_dict` format.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from torchreparam._ops.formulas.triangular import times_transpose
from torchreparam.nn import _masks

#: A kind and its bounds. It is plain data, for it is pickled with the module.
Domain = tuple[Any, ...]

REAL: Domain = ("real",)
#: The bounds are other arguments, so there is no map.
DEPENDENT: Domain = ("dependent",)
POSITIVE: Domain = ("beyond", 0.0, 1)
SIMPLEX: Domain = ("simplex",)
#: The logits of classes. They are real, but for the `-inf` of a masked class.
LOGITS: Domain = ("logits",)

_ABOVE = (constraints.greater_than, constraints.greater_than_eq)
_BETWEEN = (constraints.interval, constraints.half_open_interval)


def domain_of(constraint: constraints.Constraint) -> Domain:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    bounds = [getattr(constraint, name, 0) for name in ("lower_bound", "upper_bound")]
    if constraints.is_dependent(constraint) or any(isinstance(each, Tensor) for each in bounds):
        return DEPENDENT
    if isinstance(constraint, _ABOVE):
        return ("beyond", float(bounds[0]), 1)
    if isinstance(constraint, constraints.less_than):
        return ("beyond", float(bounds[1]), -1)
    if isinstance(constraint, _BETWEEN):
        return ("between", float(bounds[0]), float(bounds[1]))
    for kind in ("real", "simplex", "lower_cholesky", "positive_definite"):
        if type(constraint) is type(getattr(constraints, kind)):
            return (kind,)
    return ("registered", constraint)


def are_class_logits(family: Any, name: str) -> bool:
    """torch constrains them as it does any real vector, so they are known by their `probs`."""
    found = family.arg_constraints
    return (
        name == "logits" and isinstance(found, dict) and found.get("probs") is constraints.simplex
    )


def constrain(domain: Domain, raw: Tensor) -> Tensor:
    kind, *bounds = domain
    if kind == "real":
        return raw
    if kind == "logits":
        return raw.masked_fill(_masks.is_near_floor(raw), -math.inf)
    info = torch.finfo(raw.dtype)
    if kind == "beyond":
        bound, side = bounds
        gap = _exp_within(raw, *reach(bound, raw.dtype))
        return gap if (bound, side) == (0, 1) else bound + side * gap
    if kind == "between":
        low, high = bounds
        value = low + (high - low) * raw.sigmoid()
        return value.clamp(low + _least_gap(low, info), high - _least_gap(high, info))
    if kind == "simplex":
        return raw.softmax(-1)
    if kind == "registered":
        return transform_to(bounds[0])(raw)
    # L Lᵀ, and its inverse, are then far from overflow.
    least, most = (each**0.75 for each in reach(0, raw.dtype))
    diagonal = _exp_within(raw.diagonal(0, -2, -1), least, most)
    factor = raw.tril(-1).clamp(-most, most) + diagonal.diag_embed()
    if kind == "lower_cholesky":
        return factor
    product = times_transpose(factor)
    return (product + product.mT) * (0.5 * _jitter(raw))


def unconstrain(domain: Domain, value: Tensor) -> Tensor:
    """A new tensor. On the edge of a domain it is infinite, unless that is a masked class."""
    kind, *bounds = domain
    if kind == "real":
        return value.clone(memory_format=torch.contiguous_format)
    if kind == "logits":
        return _masks.floored(value, value.dtype).contiguous()
    if kind == "registered":
        return transform_to(bounds[0]).inv(value).clone(memory_format=torch.contiguous_format)
    wide = value.cpu().double()
    if kind == "beyond":
        raw = ((wide - bounds[0]) * bounds[1]).log()
    elif kind == "between":
        raw = (wide - bounds[0]).log() - (bounds[1] - wide).log()
    elif kind == "simplex":
        raw = wide.log().clamp(min=_masks.floor(value.dtype))
    else:
        if kind == "positive_definite":
            factor, failed = torch.linalg.cholesky_ex(wide / _jitter(value).cpu().double())
            wide = torch.linalg.cholesky(wide) if failed.any() else factor
        raw = wide.tril(-1) + wide.diagonal(0, -2, -1).log().diag_embed()
    return raw.to(value, memory_format=torch.contiguous_format)


def reach(bound: float, dtype: torch.dtype) -> tuple[float, float]:
    """The least and the most distance of a learned value from its bound.

    The families square and invert their parameters, so there is room for that, but for float16,
    which has none to spare.
    """
    info, power = torch.finfo(dtype), 1 if dtype == torch.float16 else 0.5
    return max(_least_gap(bound, info), 2 * info.smallest_normal**power), info.max**power / 2


def _least_gap(bound: float, info: torch.finfo) -> float:
    """A distance from the bound that rounding can't close."""
    return max(2 * info.eps * abs(bound), 2 * info.smallest_normal)


def _exp_within(raw: Tensor, least: float, most: float) -> Tensor:
    return raw.clamp(math.log(least), math.log(most)).exp()


def _jitter(matrix: Tensor) -> Tensor:
    """Factors that raise a diagonal by a few roundings, which is enough for Cholesky to succeed."""
    size = matrix.shape[-1]
    identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    return 1 + identity * (4 * size * torch.finfo(matrix.dtype).eps)
