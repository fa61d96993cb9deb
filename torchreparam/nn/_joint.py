"""Independent members of any shapes, as one distribution."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import as_shape, gradients_are_off
from torchreparam._frame.fused import EMPTY, drawing_op
from torchreparam._frame.lacking import lacks
from torchreparam._frame.own_draws import is_remembered
from torchreparam._frame.pickling import check_format
from torchreparam._frame.protocol import draw, draw_and_score, sum_events
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.elementwise import Member
from torchreparam._ops.formulas import normal as ops
from torchreparam.nn import _learned
from torchreparam.nn._distribution import Distribution
from torchreparam.nn._members import (
    Calls,
    NormalParts,
    add_up,
    current,
    distribution_of,
    shape_of,
    using,
)
from torchreparam.nn._snapshot import snapshot

Values = list[Tensor] | dict[Any, Tensor]

_FORMAT = 1


class Joint(torch.nn.Module):
    """A list or a dict of independent modules and distributions, as one distribution.

    Values come and go in the same kind of container, each of shape `sample_shape` plus its
    member's batch and event shape. `log_prob` is the total over members, of shape `sample_shape`.
    All Normal members of one dtype and device share one native call and one autograd node.

    >>> q = tr.nn.Joint({"w": tr.nn.Normal(torch.zeros(4, 3), 1.0), "b": tr.nn.Normal(0.0, 1.0)})
    >>> values, log_prob = q.rsample_and_log_prob((5,))
    >>> values["w"].shape, values["b"].shape, log_prob.shape
    (torch.Size([5, 4, 3]), torch.Size([5]), torch.Size([5]))
    """

    _version = _FORMAT  # recorded in a state_dict's metadata

    def __init__(self, members: Sequence[Any] | Mapping[Any, Any]) -> None:
        super().__init__()
        self._is_dict = isinstance(members, Mapping | torch.nn.ModuleDict)
        if not self._is_dict and not isinstance(members, list | tuple | torch.nn.ModuleList):
            raise TypeError(f"members must be a list or a dict, not {type(members).__name__}")
        if len(members) == 0:
            raise ValueError("members must not be empty")
        self.members = torch.nn.Module()
        # By key: a distribution, or the name under which a module is registered.
        self._entries: dict[Any, Any] = {}
        for key, member in members.items() if self._is_dict else enumerate(members):  # type: ignore[union-attr]
            if isinstance(member, Joint) or not isinstance(
                member, torch.nn.Module | td.Distribution
            ):
                raise TypeError(
                    f"member {key!r} must be one distribution, or a module that returns one, "
                    f"not {type(member).__name__}"
                )
            self._entries[key] = self._register(key, member)

    def forward(self) -> "Joint":
        """The Joint of the members' distributions at their current parameter values.

        With gradients off it is a snapshot, of plain distributions too.
        """
        if not gradients_are_off():
            return Joint(self._contained(self._distributions()))
        members = {
            key: each() if isinstance(each, Distribution) else snapshot(distribution_of(key, each))
            for key, each in self._by_key().items()
        }
        return Joint(self._contained(members))

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Any]:
        """As the container that it was built from: over a list's members, or a dict's keys."""
        return iter(self._contained(self._by_key()))

    def __getitem__(self, key: Any) -> Any:
        if (
            isinstance(key, slice) or key not in self._entries
        ):  # a list's negative index or slice, or an error
            return self._contained(self._by_key())[key]
        entry = self._entries[key]
        return self.members._modules[entry] if type(entry) is str else entry

    @property
    def mean(self) -> Values:
        return self._property("mean")

    @property
    def mode(self) -> Values:
        return self._property("mode")

    @property
    def stddev(self) -> Values:
        return self._property("stddev")

    @property
    def variance(self) -> Values:
        return self._property("variance")

    @property
    def has_rsample(self) -> bool:
        return all(each.has_rsample for each in self._distributions().values())

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Values:
        with torch.no_grad():
            values, _ = self._draw("sample", False, sample_shape, generator, False)
        # no_grad does not stop a forward-mode tangent. A draw that is remembered has been detached.
        return self._contained(
            {key: each if is_remembered(each) else each.detach() for key, each in values.items()}
        )

    def rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Values:
        return self._contained(self._draw("rsample", False, sample_shape, generator, False)[0])

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Values, Tensor]:
        values, terms = self._draw("sample", True, sample_shape, generator, False)
        return self._contained(values), add_up(terms)

    def rsample_and_log_prob(
        self,
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        path_only: bool = False,
    ) -> tuple[Values, Tensor]:
        values, terms = self._draw("rsample", True, sample_shape, generator, path_only)
        return self._contained(values), add_up(terms)

    def log_prob(self, value: Values) -> Tensor:
        """The total over the members, of shape `sample_shape`."""
        values = self._keyed("value", value)
        total = _learned.log_prob(self._by_key().values(), [values[key] for key in self._entries])
        if total is not None:
            return total
        calls, terms, to_validate, sample_shape = Calls(), [], {}, None
        for key, member in self._current().items():
            own, shape = values[key], shape_of(member)
            if not isinstance(own, Tensor):
                raise TypeError(
                    f"value of member {key!r} must be a Tensor, not {type(own).__name__}"
                )
            if sample_shape is None:
                sample_shape = own.shape[: max(own.dim() - len(shape), 0)]
            if own.shape != sample_shape + shape:
                raise ValueError(
                    f"value of member {key!r} must have shape {tuple(sample_shape + shape)}, the "
                    f"sample shape then the member's own, but has {tuple(own.shape)}"
                )
            if type(member) is NormalParts:
                loc, spread, is_log, _, validates = member
                if validates:
                    to_validate[key] = own
                if own.dtype == loc.dtype:
                    call = Member((own, loc, spread), is_log << 2, own.shape, len(shape))
                    calls.add(key, ops.log_prob, loc.dtype, loc, call)
                    continue
                member = member.distribution()
            log_prob = using(key, member, "log_prob", member.log_prob, own)
            terms.append(sum_events(log_prob, len(member.batch_shape)))
        _check_no_nan(to_validate)
        return add_up(calls.run()[1] + terms)

    def entropy(self) -> Tensor:
        """The total over the members."""
        calls, terms = Calls(), []
        for key, member in self._current().items():
            if type(member) is NormalParts:
                _, spread, is_log, shape, _ = member
                call = Member((spread,), int(is_log), shape, len(shape))
                calls.add(key, ops.entropy, spread.dtype, spread, call)
            else:
                terms.append(using(key, member, "entropy", member.entropy).sum())
        return add_up(calls.run()[1] + terms)

    def __repr__(self) -> str:
        lines = [f"  {key!r}: {member!r}\n" for key, member in self._by_key().items()]
        return f"{type(self).__name__}(\n{''.join(lines)})"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("Joint", state, _FORMAT)
        super().__setstate__({name: each for name, each in state.items() if name != "format"})

    def _register(self, key: Any, member: Any) -> Any:
        if not isinstance(member, torch.nn.Module):
            return member
        # Keys are often parameter names, but a module's name can't hold a dot or hide a method.
        name = str(key).replace(".", "/")
        if name not in self.members._modules and (not name or hasattr(self.members, name)):
            name += "/"
        if name in self.members._modules:
            raise ValueError(f"member {key!r} and another would both be stored as {name!r}")
        self.members.add_module(name, member)
        return name

    def _by_key(self) -> dict[Any, Any]:
        modules = self.members._modules
        return {
            key: modules[each] if type(each) is str else each for key, each in self._entries.items()
        }

    def _current(self, for_kl: bool = False) -> dict[Any, Any]:
        return {key: current(key, member, for_kl) for key, member in self._by_key().items()}

    def _distributions(self) -> dict[Any, Any]:
        return {key: distribution_of(key, each) for key, each in self._by_key().items()}

    def _property(self, name: str) -> Values:
        members = self._distributions().items()
        return self._contained(
            {key: using(key, each, name, getattr, each, name) for key, each in members}
        )

    def _contained(self, by_key: Mapping[Any, Any]) -> Any:
        if self._is_dict:
            return {key: by_key[key] for key in self._entries}
        return [by_key[key] for key in self._entries]

    def _keyed(self, name: str, given: Any) -> Any:
        """`given` itself, once it is known to have one entry for each member."""
        kinds, kind = (Mapping, "dict") if self._is_dict else ((list, tuple), "list")
        if not isinstance(given, kinds):
            raise TypeError(
                f"{name} must be a {kind}, as the members are, not {type(given).__name__}"
            )
        keys = given.keys() if self._is_dict else range(len(given))  # type: ignore[union-attr]
        if len(given) != len(self._entries) or (self._is_dict and keys != self._entries.keys()):
            missing = [key for key in self._entries if key not in keys]
            extra = [key for key in keys if key not in self._entries]
            raise ValueError(
                f"{name} must have one entry for each of the {len(self)} members, but has "
                f"{len(given)}: missing {missing}, unexpected {extra}"
            )
        return given

    def _draw(
        self,
        method: str,
        scored: bool,
        sample_shape: Sequence[int],
        generator: torch.Generator | None,
        path_only: bool,
    ) -> tuple[dict[Any, Tensor], list[Tensor]]:
        """The values by key, and the terms of their log-prob if they are `scored`."""
        sample_shape = as_shape("sample_shape", sample_shape)
        op = drawing_op(ops, method, path_only) if scored else ops.rsample
        outputs = _learned.draw(self._by_key().values(), op, sample_shape, generator)
        if outputs is not None:
            return dict(zip(self._entries, outputs, strict=False)), list(outputs[len(self) :])
        calls, values, terms = Calls(), {}, []
        for key, member in self._current().items():
            if type(member) is NormalParts:
                loc, spread, is_log, shape, _ = member
                if method == "sample" and not is_log:
                    validate.require_non_negative(spread, f"member {key!r} has a negative scale")
                call = Member((loc, spread), is_log << 1, sample_shape + shape, len(shape))
                calls.add(key, op, loc.dtype, loc, call)
            elif method == "rsample" and not member.has_rsample:
                raise NotImplementedError(f"member {key!r}: {lacks(type(member), method)}")
            elif scored:
                arguments = member, method, sample_shape, generator, path_only
                values[key], log_prob = using(
                    key, member, f"{method}_and_log_prob", draw_and_score, *arguments
                )
                terms.append(sum_events(log_prob, len(member.batch_shape)))
            else:
                values[key] = using(
                    key, member, method, draw, member, method, sample_shape, generator
                )
        drawn, totals = calls.run(generator)
        return {**values, **drawn}, totals + terms


def _check_no_nan(values: Mapping[Any, Tensor]) -> None:
    floats = [value for value in values.values() if value.is_floating_point()]
    if floats and not validate.all_inside(floats, [validate.REAL] * len(floats), "value is NaN"):
        key = next(key for key, value in values.items() if value.isnan().any())
        raise ValueError(f"value of member {key!r} must not be NaN")
