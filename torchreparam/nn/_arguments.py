"""Checks of what a distribution module is built from, and what each argument is to become."""

import contextlib
import inspect
import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from torchreparam._frame.forms import Formed
from torchreparam.nn._domains import DEPENDENT, SIMPLEX, Domain, domain_of, reach, unconstrain


def check_family(family: Any, names: Collection[str]) -> None:
    if not (isinstance(family, type) and issubclass(family, td.Distribution)):
        raise TypeError(f"family must be a subclass of torch's Distribution, not {family!r}")
    if family in (td.Distribution, td.ExponentialFamily):
        raise TypeError(f"{family.__name__} is abstract: it has no parameters to train")
    signature = inspect.signature(family)
    try:
        signature.bind_partial(**dict.fromkeys(names))
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        takes = ", ".join(signature.parameters)
        raise TypeError(f"{family.__name__} takes {takes}, but: {error}") from None


def fixed_names(fixed: Iterable[str], names: Collection[str]) -> set[str]:
    chosen = {fixed} if isinstance(fixed, str) else set(fixed)
    for name in chosen - set(names):
        raise ValueError(
            f"fixed names {name!r}, which is not among the arguments: {', '.join(names)}"
        )
    return chosen


def is_called(argument: Any) -> bool:
    """A Transform is callable, but is an argument in its own right."""
    return callable(argument) and not isinstance(argument, td.Transform | td.Distribution | type)


def check_not_computed(name: str, argument: Any) -> None:
    if getattr(argument, "grad_fn", None) is not None or holds_computed(argument):
        raise ValueError(
            f"{name} was computed from other tensors, so it would go stale after one step. Pass a "
            f"callable that computes it, as in `{name}=lambda: mu.square()`, or `.detach()` it to "
            "use it as an initial value. The tensors that a callable reads are not among this "
            "module's parameters, so give them to the optimizer yourself. A lambda can't be "
            "pickled, but a bound method can."
        )


def holds_computed(argument: Any) -> bool:
    """Whether a distribution holds a tensor that backward can go through only once."""
    if isinstance(argument, Tensor):
        return (argument if argument._base is None else argument._base).grad_fn is not None
    held = vars(argument).values() if isinstance(argument, td.Distribution) else ()
    return any(map(holds_computed, held))


def constraints_of(family: type, arguments: Mapping[str, Any]) -> dict[str, constraints.Constraint]:
    """The constraint of each argument that can be learned."""
    found = family.arg_constraints  # type: ignore[attr-defined]
    if not isinstance(found, Mapping):  # a property: it depends on the instance
        found = _constraints_of_instance(family, arguments)
    found = (
        {**found, "log_scale": constraints.real}
        if getattr(family, "_takes_log_scale", False)
        else found
    )
    if issubclass(family, td.LKJCholesky):
        # torch adds dim / 2 to the concentration and takes it off again, which must not leave 0.
        found = {**found, "concentration": constraints.greater_than(arguments["dim"] * 2.0**-22)}
    return {
        name: constraint
        for name, constraint in found.items()
        if name in arguments
        and name != "total_count"
        and (constraints.is_dependent(constraint) or not constraint.is_discrete)
    }


def _constraints_of_instance(family: type, arguments: Mapping[str, Any]) -> Any:
    if is_on_meta(arguments):
        with torch.device("cpu"), _without_validation():
            instance = build(family, {name: _stand_in(each) for name, each in arguments.items()})
    else:
        instance = build(family, arguments)
    try:
        return instance.arg_constraints
    except NotImplementedError:
        raise NotImplementedError(
            f"{family.__name__} has no arg_constraints, which say what can be learned: define "
            "them, as in `arg_constraints = {'rate': constraints.positive}`"
        ) from None


def _stand_in(argument: Any) -> Any:
    """Large, and positive definite if square: Wishart looks at its values whatever it is told."""
    if not isinstance(argument, Tensor):
        return argument
    shape = argument.shape
    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    return (2.0**14 * (1 + torch.eye(shape[-1]) if is_square else torch.ones(()))).expand(shape)


def is_on_meta(arguments: Mapping[str, Any]) -> bool:
    """Whether a distribution built from these would have no values to check."""
    return _defaults_to_meta() or any(
        isinstance(each, Tensor) and each.is_meta for each in arguments.values()
    )


def _defaults_to_meta() -> bool:
    return torch.get_default_device().type == "meta"


@contextlib.contextmanager
def _without_validation() -> Iterator[None]:
    before = td.Distribution._validate_args
    td.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        td.Distribution.set_default_validate_args(before)


def first_value(argument: Any) -> Any:
    """A callable may build one of torch's distributions, which can't validate a meta tensor."""
    if not is_called(argument):
        return argument
    with _without_validation() if _defaults_to_meta() else contextlib.nullcontext():
        return argument()


def build(family: type, arguments: Mapping[str, Any]) -> td.Distribution:
    """The distribution, or an error that names the arguments."""
    try:
        return family(**arguments)
    except (ValueError, RuntimeError) as error:
        names = ", ".join(arguments)
        raise ValueError(f"{family.__name__} can't be built from this {names}: {error}") from error


def as_initial_value(name: str, argument: Any, like: Tensor | None) -> Tensor:
    """A floating-point tensor. What has no such dtype of its own takes that of `like`."""
    if not isinstance(argument, Tensor | numbers.Real | list | tuple | np.ndarray):
        advice = ": put the form around the callable" if isinstance(argument, Formed) else ""
        raise TypeError(
            f"{name} must be a number, a tensor or a callable, "
            f"not {type(argument).__name__}{advice}"
        )
    if isinstance(argument, Tensor | np.ndarray):
        argument = torch.as_tensor(argument)
        if argument.is_complex():
            raise TypeError(f"{name} must be real, not {argument.dtype}")
        if argument.is_floating_point():
            return argument
    dtype = torch.get_default_dtype() if like is None else like.dtype
    device = None if like is None or _defaults_to_meta() else like.device
    return torch.as_tensor(argument, dtype=dtype, device=device)


def check_inside(name: str, value: Tensor, constraint: constraints.Constraint) -> None:
    if constraints.is_dependent(constraint) or value.is_meta:
        return
    if value.dim() < constraint.event_dim:
        raise ValueError(
            f"{name} must have at least {constraint.event_dim} dimensions, "
            f"but has shape {tuple(value.shape)}"
        )
    value = value.detach()
    if domain_of(constraint) == SIMPLEX:
        # The families normalise their weights.
        inside = (value >= 0).all() and value.isfinite().all() and (value > 0).any(-1).all()
    elif constraint is constraints.positive_definite and value.dtype.itemsize < 4:
        inside = constraint.check(value.float()).all()  # LAPACK takes no half precision
    else:
        inside = constraint.check(value).all()
    if not inside:
        raise ValueError(f"{name} must satisfy the constraint {constraint!r}, but is {value}")


def raw_value(name: str, value: Tensor, domain: Domain) -> Tensor:
    advice = "name it in `fixed`, or pass a callable that keeps it valid"
    if domain == DEPENDENT:
        raise ValueError(
            f"{name} can't be learned, as its domain depends on other arguments: {advice}"
        )
    try:
        raw = torch.empty_like(value) if value.is_meta else unconstrain(domain, value.detach())
    except NotImplementedError:
        raise ValueError(
            f"{name} can't be stored unconstrained, as torch has no transform to {domain[1]!r}: "
            "pass a callable that keeps it valid"
        ) from None
    if raw.is_meta:
        return raw
    stuck = raw.isposinf() if name == "logits" else raw.isinf()
    if domain[0] == "beyond":
        least, most = reach(domain[1], raw.dtype)
        stuck = (raw < math.log(least)) | (raw > math.log(most))
    if stuck.any():
        raise ValueError(
            f"{name} starts on the edge of its domain, from where no gradient can move it: "
            f"start it further inside, {advice}"
        )
    return raw
