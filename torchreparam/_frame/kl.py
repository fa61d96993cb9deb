"""`kl_divergence`, and the rule for two of one elementwise family."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import (
    FLOATS,
    check_same_device,
    common_shape,
    floating,
    result_dtype,
)
from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.parameters import Forms, Held
from torchreparam._frame.protocol import distribution_of
from torchreparam._ops.engine.elementwise import Op
from torchreparam._runtime._torch_private import kl_rule, run_while_tracing

#: The family of each class whose KL is known to be the fused one. A subclass may have its own rule.
FAMILY_OF: dict[type, Any] = {}
_FOUND_RULES = SimpleNamespace()


def kl_divergence(p: Any, q: Any) -> Tensor:
    """KL(p ‖ q): torch's `kl_divergence`, which also takes `torchreparam.nn` modules.

    For a Joint `p` it is the total over the members. `q` is then a matching Joint, or one
    distribution that broadcasts to every member.

    >>> posterior = tr.nn.Joint([tr.nn.Normal(torch.ones(3), 1.0), tr.nn.Normal(2.0, 1.0)])
    >>> kl_divergence(posterior, tr.Normal(0.0, 1.0)).item()
    3.5
    """
    if hasattr(type(p), "_total_kl"):
        return p._total_kl(q)
    if hasattr(type(q), "_total_kl"):
        raise TypeError("q is a Joint, so p must be one too")
    p, q = distribution_of("p", p), distribution_of("q", q)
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


def summed_kl(p: td.Distribution, q: td.Distribution) -> Tensor:
    """Over every dimension of p, so it does not matter which of them each side calls its event."""
    shape = p.batch_shape + p.event_shape

    def recast(own: Any, other: Any) -> Any:
        return FAMILY_OF.get(type(own), Elementwise)._as_kind_of(own, other, shape)

    return kl_divergence(recast(p, q), recast(q, p)).sum()


def divergence(p: td.Distribution, q: td.Distribution) -> Tensor:
    """torch's `kl_divergence`, in a form that compiles."""
    if torch.compiler.is_compiling():
        rule = getattr(_FOUND_RULES, _find_rule(type(p), type(q)))
        if rule is not NotImplemented:
            return rule(p, q)
    return td.kl_divergence(p, q)


@run_while_tracing
def _find_rule(p: type, q: type) -> str:
    """Dynamo can't trace torch's search, nor call a function that it was handed as a constant. So
    this gives a name, under which it can read the rule."""
    rule = kl_rule(p, q)
    name = f"rule_{id(rule)}"
    setattr(_FOUND_RULES, name, rule)
    return name


def register(ours: type, theirs: type, rule: Callable[[Any, Any], Tensor]) -> None:
    """For our class on either side, and on both, without which torch warns of an ambiguity."""
    for p, q in ((ours, ours), (ours, theirs), (theirs, ours)):
        td.register_kl(p, q)(rule)


def register_family(family: Any, namesake: type | None = None) -> None:
    """Makes the family's KL op, if it has one, the rule for two of it or of torch's class."""

    def rule(p: td.Distribution, q: td.Distribution) -> Tensor:
        return fused_kl(family, p, q, 0)

    FAMILY_OF.update(dict.fromkeys((family, namesake or family), family))
    if family._ops.kl is not None:
        register(family, namesake or family, rule)


def held_as(family: Any, distribution: Any) -> Held:
    """The parameters of one of the family, or of torch's namesake."""
    if isinstance(distribution, family):
        return distribution._held()
    return family._held_by_namesake(distribution)


def kl_call(family: Any, p: Held, q: Held) -> tuple[Op, list[Tensor], Forms]:
    """The op of the KL between two of the family, and its arguments and their forms."""
    family._check_kl(p[0], q[0])
    op = family._ops.kl
    count = len(op.domains) // 2
    forms = p[1][:count] + q[1][:count]
    is_unformed = op.unformed is not None and not any(forms)
    return op.unformed if is_unformed else op, [*p[0][:count], *q[0][:count]], forms


def fused_kl(family: Any, p: td.Distribution, q: td.Distribution, event_dims: int) -> Tensor:
    shape, q_shape = p.batch_shape + p.event_shape, q.batch_shape + q.event_shape
    batched = len(shape) > 0, len(q_shape) > 0
    if q_shape and q_shape != shape:
        shape = common_shape(p=shape, q=q_shape)
    op, arguments, forms = kl_call(family, held_as(family, p), held_as(family, q))
    dtype, count = arguments[0].dtype, len(arguments) // 2
    if dtype not in FLOATS or not all(each.dtype == dtype and each.is_cpu for each in arguments):
        names = [f"{side}.{name}" for side in "pq" for name in family._names[:count]]
        named = dict(zip(names, arguments, strict=True))
        check_same_device(**named)
        dtype = result_dtype(
            *((each.dtype, batched[at // count]) for at, each in enumerate(arguments))
        )
        arguments = [floating(name, each, dtype) for name, each in named.items()]
    return op(arguments, forms, shape, dtype, event_dims)[0]
