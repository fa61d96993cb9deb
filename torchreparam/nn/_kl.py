"""The KL of a Joint, and what torch's `kl_divergence` says of a module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.kl import FAMILY_OF, kl_divergence
from torchreparam.distributions._independent import Independent
from torchreparam.nn._members import add_up, as_distribution, naming, shape_of


def total_kl(members: Mapping[Any, Any], priors: Any) -> Tensor:
    groups: dict[Any, tuple[list[Tensor], list[Any]]] = {}
    terms = []
    for key, p in members.items():
        q = priors[key]
        shape, q_shape = shape_of(p), shape_of(q)
        if q_shape and q_shape != shape and not _broadcasts_to(q_shape, shape):
            raise ValueError(
                f"q of shape {tuple(q_shape)} does not broadcast to member {key!r} of shape "
                f"{tuple(shape)}"
            )
        if type(p) is tuple and type(q) is tuple and p[0][:2] == q[0][:2] and p[0][0]._ops.kl:
            (kind, of_p, p_forms, _, _), (_, of_q, q_forms, _, _) = p, q
            op = kind[0]._ops.kl
            count = len(op.domains) // 2
            if count < len(of_p):
                naming(key, kind[0]._check_kl, of_p, of_q)
            forms = p_forms[:count] + q_forms[:count]
            arguments, calls = groups.setdefault((op.taking(forms), *kind[1:]), ([], []))
            arguments += (*of_p[:count], *of_q[:count])
            calls.append((forms, shape, len(shape)))
        else:
            terms.append(naming(key, _member_kl, as_distribution(p), as_distribution(q)).sum())
    totals = [op.over(*group, dtype)[0] for (op, dtype, _), group in groups.items()]
    return add_up(totals + terms)


def _broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _member_kl(p: Any, q: Any) -> Tensor:
    # The result is summed over every dimension, so it does not matter which are called events.
    while type(p) in (Independent, td.Independent):
        p = p.base_dist
    while type(q) in (Independent, td.Independent):
        q = q.base_dist
    full = td.MultivariateNormal | td.LowRankMultivariateNormal
    if isinstance(p, full) and _is_normal(q):
        q = _as_multivariate(q, shape_of(p))
    elif isinstance(q, full) and _is_normal(p):
        p = _as_multivariate(p, shape_of(p))
    return kl_divergence(p, q)


def _is_normal(distribution: Any) -> bool:
    return isinstance(distribution, td.Normal) and type(distribution) in FAMILY_OF


def _as_multivariate(normal: td.Normal, shape: torch.Size) -> td.MultivariateNormal:
    """torch has no rule between the two families."""
    normal = normal.expand(shape)
    return td.MultivariateNormal(normal.loc, scale_tril=normal.scale.diag_embed())


def _refuse_module(p: Any, q: Any) -> Tensor:
    raise NotImplementedError(
        f"torch's kl_divergence takes no module, but got {type(p).__name__} and "
        f"{type(q).__name__}: use torchreparam.kl_divergence"
    )


def refuse_in_torch(*modules: type) -> None:
    for ours in modules:
        for other in (td.Distribution, torch.nn.Module):
            td.register_kl(ours, other)(_refuse_module)
            td.register_kl(other, ours)(_refuse_module)
