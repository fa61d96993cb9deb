"""`kl_divergence` for modules and Joints."""

from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._ops.engine.elementwise import Member
from torchreparam.distributions._independent import Independent
from torchreparam.distributions._kl import PLAIN_NORMALS, divergence, kl_op
from torchreparam.nn._distribution import Distribution
from torchreparam.nn._joint import Joint
from torchreparam.nn._members import (
    Calls,
    NormalParts,
    add_up,
    current,
    distribution_of,
    naming,
    shape_of,
)


def kl_divergence(p: Any, q: Any) -> Tensor:
    """KL(p ‖ q): torch's `kl_divergence`, which also takes `torchreparam.nn` modules.

    For a Joint `p` it is the total over the members. `q` is then a matching Joint, or one
    distribution that broadcasts to every member.

    >>> posterior = tr.nn.Joint([tr.nn.Normal(torch.ones(3), 1.0), tr.nn.Normal(2.0, 1.0)])
    >>> kl_divergence(posterior, tr.Normal(0.0, 1.0)).item()
    3.5
    """
    if isinstance(p, Joint):
        return _joint_kl(p, q)
    if isinstance(q, Joint):
        raise TypeError("q is a Joint, so p must be one too")
    return _divergence(distribution_of("p", p), distribution_of("q", q))


def _divergence(p: td.Distribution, q: td.Distribution) -> Tensor:
    try:
        return divergence(p, q)
    except NotImplementedError as error:
        why = (
            str(error) or f"there is no KL from this {type(p).__name__} to this {type(q).__name__}"
        )
        raise NotImplementedError(
            f"{why}. Estimate it as `(p.log_prob(x) - q.log_prob(x)).mean(0)` with "
            "`x = p.rsample((n,))`, or add a rule with torch.distributions.register_kl"
        ) from error


def _joint_kl(joint: Joint, prior: Any) -> Tensor:
    if isinstance(prior, Joint):
        priors = joint._keyed("q", prior._contained(prior._current(for_kl=True)))
    else:
        priors = dict.fromkeys(joint._entries, current("q", prior, for_kl=True))
    calls, terms = Calls(), []
    for key, p in joint._current(for_kl=True).items():
        q = priors[key]
        shape, q_shape = shape_of(p), shape_of(q)
        if q_shape and q_shape != shape and not _broadcasts_to(q_shape, shape):
            raise ValueError(
                f"q of shape {tuple(q_shape)} does not broadcast to member {key!r} of shape "
                f"{tuple(shape)}"
            )
        if type(p) is NormalParts and type(q) is NormalParts and p.loc.dtype == q.loc.dtype:
            op, logs = kl_op(p.is_log, q.is_log)
            call = Member((p.loc, p.spread, q.loc, q.spread), logs, shape, len(shape))
            calls.add(key, op, p.loc.dtype, p.loc, call)
        else:
            terms.append(naming(key, _member_kl, p, q).sum())
    return add_up(calls.run()[1] + terms)


def _broadcasts_to(shape: torch.Size, target: torch.Size) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _member_kl(*pair: Any) -> Tensor:
    p: Any
    q: Any
    p, q = (each.distribution() if type(each) is NormalParts else each for each in pair)
    # The result is summed over every dimension, so it does not matter which are called events.
    while type(p) in (Independent, td.Independent):
        p = p.base_dist
    while type(q) in (Independent, td.Independent):
        q = q.base_dist
    full = td.MultivariateNormal | td.LowRankMultivariateNormal
    if isinstance(p, full) and type(q) in PLAIN_NORMALS:
        q = _as_multivariate(q, shape_of(p))
    elif isinstance(q, full) and type(p) in PLAIN_NORMALS:
        p = _as_multivariate(p, shape_of(p))
    return _divergence(p, q)


def _as_multivariate(normal: td.Normal, shape: torch.Size) -> td.MultivariateNormal:
    """torch has no rule between the two families."""
    normal = normal.expand(shape)
    return td.MultivariateNormal(normal.loc, scale_tril=normal.scale.diag_embed())


def _refuse_module(p: Any, q: Any) -> Tensor:
    raise NotImplementedError(
        f"torch's kl_divergence takes no module, but got {type(p).__name__} and "
        f"{type(q).__name__}: use torchreparam.kl_divergence"
    )


for _ours in (Distribution, Joint):
    for _other in (td.Distribution, torch.nn.Module):
        td.register_kl(_ours, _other)(_refuse_module)
        td.register_kl(_other, _ours)(_refuse_module)
