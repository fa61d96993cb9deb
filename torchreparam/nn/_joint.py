"""Independent members of any shapes, as one distribution."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.lacking import attribute_of
from torchreparam._frame.own_draws import is_remembered
from torchreparam._frame.pickling import check_format
from torchreparam._frame.protocol import distribution_of
from torchreparam._frame.sampling import DrawRequest, Sampling
from torchreparam._ops.engine.saving import gradients_are_off
from torchreparam.nn import _joint_methods
from torchreparam.nn._distribution import Distribution
from torchreparam.nn._members import current, naming
from torchreparam.nn._snapshot import snapshot

Values = list[Tensor] | dict[Any, Tensor]

_FORMAT = 1


def _of_members(name: str) -> Any:
    def get(joint: "Joint") -> Values:
        members = joint._distributions().items()
        found = {key: naming(key, attribute_of, each, name) for key, each in members}
        return joint._contained(found)

    return property(get)


class Joint(Sampling, torch.nn.Module):
    """A list or a dict of independent modules and distributions, as one distribution.

    Values come and go in the same kind of container, each of shape `sample_shape` plus its
    member's batch and event shape. `log_prob` is the total over members, of shape `sample_shape`.
    The members of one elementwise family, dtype and device share one native call and one autograd
    node.

    >>> q = tr.nn.Joint({"w": tr.nn.Normal(torch.zeros(4, 3), 1.0), "b": tr.nn.Normal(0.0, 1.0)})
    >>> values, log_prob = q.rsample_and_log_prob((5,))
    >>> values["w"].shape, values["b"].shape, log_prob.shape
    (torch.Size([5, 4, 3]), torch.Size([5]), torch.Size([5]))
    """

    _version = _FORMAT  # recorded in a state_dict's metadata
    mean, mode, stddev, variance = map(_of_members, ("mean", "mode", "stddev", "variance"))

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
        if isinstance(key, slice) or key not in self._entries:
            return self._contained(self._by_key())[key]  # a negative index, a slice, or an error
        entry = self._entries[key]
        return self.members._modules[entry] if type(entry) is str else entry

    @property
    def has_rsample(self) -> bool:
        return all(each.has_rsample for each in self._distributions().values())

    def log_prob(self, value: Values) -> Tensor:
        """The total over the members, of shape `sample_shape`."""
        values = self._keyed("value", value)
        return _joint_methods.log_prob(current(self._by_key()), values)

    def entropy(self) -> Tensor:
        """The total over the members."""
        return _joint_methods.entropy(current(self._by_key()))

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

    def _total_kl(self, q: Any) -> Tensor:
        if isinstance(q, Joint):
            priors = self._keyed("q", q._contained(current(q._by_key(), for_kl=True)))
        else:
            priors = dict.fromkeys(self._entries, current({"q": q}, for_kl=True)["q"])
        return _joint_methods.kl(current(self._by_key(), for_kl=True), priors)

    def _distributions(self) -> dict[Any, Any]:
        return {key: distribution_of(key, each) for key, each in self._by_key().items()}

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

    def _drawn(self, asked: DrawRequest) -> tuple[Values, Any]:
        if asked.name != "sample":
            values, log_prob = _joint_methods.drawn(current(self._by_key()), asked)
            return self._contained(values), log_prob
        with torch.no_grad():
            values, _ = _joint_methods.drawn(current(self._by_key()), asked)
        # no_grad does not stop a forward-mode tangent. A draw that is remembered has been detached.
        values = {key: x if is_remembered(x) else x.detach() for key, x in values.items()}
        return self._contained(values), None


def _refuse_module(p: Any, q: Any) -> Tensor:
    raise NotImplementedError(
        f"torch's kl_divergence takes no module, but got {type(p).__name__} and "
        f"{type(q).__name__}: use torchreparam.kl_divergence"
    )


for _ours, _other in product((Distribution, Joint), (td.Distribution, torch.nn.Module)):
    td.register_kl(_ours, _other)(_refuse_module)
    td.register_kl(_other, _ours)(_refuse_module)
