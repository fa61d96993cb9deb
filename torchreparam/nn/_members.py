"""A Joint's members at their current values, in the parts that an op takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import FLOATS
from torchreparam._frame.elementwise import fuses
from torchreparam._frame.kl import FAMILY_OF, held_as
from torchreparam._frame.parameters import Forms
from torchreparam._frame.protocol import distribution_of, overrides
from torchreparam._ops.engine.saving import is_recorded
from torchreparam.distributions._independent import Independent, unwrapped
from torchreparam.nn._distribution import Distribution

_DRAWS = ("sample", "rsample", "sample_and_log_prob", "rsample_and_log_prob")
_METHODS = (*_DRAWS, "log_prob", "entropy")

#: What the members of a batch share: an elementwise family, a dtype, and a device (True for CPUs).
Kind = tuple[Any, torch.dtype, Any]
#: A member's kind, parameters, forms and shape, and its distribution if that had to be built.
Parts = tuple[Kind, Sequence[Tensor], Forms, torch.Size, Any]


def current(members: Mapping[Any, Any], for_kl: bool = False) -> dict[Any, Any]:
    """Each member's `Parts` if the kernels can take it among others, or else its distribution."""
    classes = () if is_recorded() else {*map(type, members.values())}
    plain = [kind for kind in classes if _only_constructs(kind)]
    return {
        key: (type(member) in plain and _stored_parts(member)) or _built(key, member, for_kl)
        for key, member in members.items()
    }


def shape_of(member: Any) -> torch.Size:
    return member[3] if type(member) is tuple else member.batch_shape + member.event_shape


def as_distribution(member: Any) -> Any:
    if type(member) is not tuple:
        return member
    (family, _, _), tensors, forms, _, distribution = member
    return family._from_parts(tensors, forms, False) if distribution is None else distribution


def bare(distribution: Any, *methods: str) -> Any:
    """Without the plain Independents around it. A Joint sums every dimension anyway."""
    is_wrapped = type(distribution) in (Independent, td.Independent)
    return unwrapped(distribution, *methods)[0] if is_wrapped else distribution


def _only_constructs(kind: type) -> bool:
    """Whether it is a class of modules that makes and uses its distribution as ours does."""
    return issubclass(kind, Distribution) and all(
        getattr(kind, name) is getattr(Distribution, name)
        for name in ("__call__", "forward", *_METHODS)
    )


def _stored_parts(module: Distribution) -> Parts | None:
    """Straight from a module that has nothing to validate. Building its distribution would take
    longer than all the rest of a small member's step."""
    state = module.__dict__  # past nn.Module's attribute hook
    direct, family = state["_direct"], state["_family"]
    if direct is None or state["_forward_hooks"] or state["_forward_pre_hooks"]:
        return None
    names, by_dtype, validates = direct
    if (family._validate_args if validates is None else validates) or family._ops.own_log_prob:
        return None
    learned = state["_modules"]["raw"]._parameters
    tensors: list[Tensor] = []
    for name in names:
        each = learned[name] if name in learned else module._raw(name)
        if not tensors:
            shape, dtype, place = each.shape, each.dtype, each.is_cpu or each.device
        elif (each.dtype, each.is_cpu or each.device) != (dtype, place) or (
            each.shape != shape and each.dim()
        ):
            return None
        tensors.append(each)
    forms = by_dtype.get(dtype)
    return None if forms is None else ((family, dtype, place), tensors, forms, shape, None)


def _built(key: Any, member: Any, for_kl: bool) -> Any:
    is_module = isinstance(member, Distribution)
    if is_module and not for_kl and overrides(member, Distribution, *_METHODS):
        return member
    distribution = distribution_of(key, member)
    inner = bare(distribution, *_METHODS)
    family = FAMILY_OF.get(type(inner))
    if not for_kl and fuses(inner, *_METHODS) and not inner._own_constraints:
        family = inner._family
    elif family is None or not (
        for_kl or (family._draws_for_namesake and not isinstance(inner, family))
    ):
        return distribution
    tensors, forms = held_as(family, inner)
    dtype, place = tensors[0].dtype, tensors[0].is_cpu or tensors[0].device
    if dtype not in FLOATS or any(
        each.dtype != dtype or (each.is_cpu or each.device) != place for each in tensors
    ):
        return distribution
    return (family, dtype, place), tensors, forms, inner.batch_shape + inner.event_shape, inner


def naming(key: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function, and has any complaint say which member it is about."""
    try:
        return function(*arguments)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise type(error)(f"member {key!r}: {error}") from error
