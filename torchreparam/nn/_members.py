"""A Joint's members at their current values, and the calls that serve many Normals at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import FLOATS, common_shape
from torchreparam._frame.fused import fuses
from torchreparam._frame.lacking import advising
from torchreparam._frame.protocol import overrides
from torchreparam._ops.engine.devices import together
from torchreparam._ops.engine.elementwise import Member, Op
from torchreparam.distributions import _normal
from torchreparam.distributions._independent import Independent, unwrapped
from torchreparam.distributions._kl import PLAIN_NORMALS
from torchreparam.nn import _families
from torchreparam.nn._distribution import Distribution, live

_METHODS = (
    "sample",
    "rsample",
    "log_prob",
    "entropy",
    "sample_and_log_prob",
    "rsample_and_log_prob",
)


class NormalParts(NamedTuple):
    """A Normal member whose tensors share a floating-point dtype and a device."""

    loc: Tensor
    spread: Tensor
    is_log: bool
    shape: torch.Size
    validates: bool

    def distribution(self) -> _normal.Normal:
        spread: dict[str, Any] = {"log_scale" if self.is_log else "scale": self.spread}
        return _normal.Normal(self.loc, validate_args=False, **spread).expand(self.shape)


def current(name: Any, member: Any, for_kl: bool = False) -> Any:
    """`NormalParts` where the kernels can take the member among others, else its distribution."""
    if type(member) is _families.Normal and not (
        member._forward_hooks or member._forward_pre_hooks
    ):
        loc, spread, is_log = member._held()
        shape = loc.shape
        if spread.shape != shape and spread.dim() > 0:
            shape = common_shape(loc=shape, scale=spread.shape)
        if _alike(loc, spread):
            return NormalParts(loc, spread, is_log, shape, False)
    if (
        isinstance(member, Distribution)
        and not for_kl
        and overrides(member, Distribution, *_METHODS)
    ):
        return member
    distribution = distribution_of(name, member)
    normal = distribution
    if type(distribution) in (Independent, td.Independent):  # a Joint sums every dimension anyway
        normal, _ = unwrapped(distribution, *_METHODS)
    if for_kl and type(normal) not in PLAIN_NORMALS:
        return distribution
    if type(normal) is td.Normal:
        held = normal.loc, normal.scale, False
    elif (
        isinstance(normal, _normal.Normal)
        and fuses(normal, *_METHODS)
        and not normal._own_constraints
    ):
        held = normal._held()
    else:
        return distribution
    if not _alike(*held[:2]):
        return distribution
    return NormalParts(*held, normal.batch_shape + normal.event_shape, normal._validate_args)


def distribution_of(name: Any, given: Any) -> td.Distribution:
    is_module = isinstance(given, torch.nn.Module) and not isinstance(given, td.Distribution)
    distribution = live(given) if is_module else given
    if not isinstance(distribution, td.Distribution):
        raise TypeError(
            f"{name!r} must be a distribution, or a module that returns one, "
            f"but gave {type(distribution).__name__}"
        )
    return distribution


def _alike(loc: Tensor, spread: Tensor) -> bool:
    dtype = loc.dtype
    same_device = (loc.is_cpu and spread.is_cpu) or loc.device == spread.device
    return dtype == spread.dtype and dtype in FLOATS and same_device


def shape_of(member: Any) -> torch.Size:
    return member.shape if type(member) is NormalParts else member.batch_shape + member.event_shape


class Calls:
    """Gathers members' calls, and runs those of one op, dtype and device together."""

    def __init__(self) -> None:
        self._groups: dict[tuple[Op, torch.dtype, Any], tuple[list[Any], list[Member]]] = {}

    def add(self, key: Any, op: Op, dtype: torch.dtype, like: Tensor, member: Member) -> None:
        group = op, dtype, like.is_cpu or like.device
        if group not in self._groups:
            self._groups[group] = [], []
        keys, members = self._groups[group]
        keys.append(key)
        members.append(member)

    def run(
        self, generator: torch.Generator | None = None
    ) -> tuple[dict[Any, Tensor], list[Tensor]]:
        """The draws by their keys, and each group's total."""
        values: dict[Any, Tensor] = {}
        totals = []
        for (op, dtype, _), (keys, members) in self._groups.items():
            outputs = op.over(members, dtype, generator)
            if op.draws:
                values.update(zip(keys, outputs, strict=False))
            if op.summed is not None:
                totals.append(outputs[-1])
        return values, totals


def add_up(terms: Sequence[Tensor]) -> Tensor:
    """In the widest of their dtypes, which torch would not take from a 0-dim term."""
    if len(terms) == 1:
        return terms[0]
    dtype = terms[0].dtype
    for term in terms:
        dtype = torch.promote_types(dtype, term.dtype)
    working = torch.promote_types(dtype, torch.float32)
    return torch.stack([term.to(working) for term in together(terms)]).sum(0).to(dtype)


def using(key: Any, member: Any, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """As `naming`, for a function that uses the member's attribute of that name."""
    return naming(key, advising, member, name, function, *arguments)


def naming(key: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function, and has any complaint say which member it is about."""
    try:
        return function(*arguments)
    except (ValueError, NotImplementedError) as error:
        raise type(error)(f"member {key!r}: {error}") from error
