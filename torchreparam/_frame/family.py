"""The base of every family of ours: what it does for subclasses, validation and `repr`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchreparam._frame.arguments import EMPTY, broadcastable
from torchreparam._frame.protocol import overrides
from torchreparam._ops.engine.distributed import is_distributed
from torchreparam._ops.engine.validate import holds, is_abstract


class Family(Distribution):
    """A family names its `parameters` in its class statement. Its bases are this, then torch's
    namesake, then `Lacking`."""

    #: The class whose methods the kernels stand for, and the names of its parameters.
    _family: ClassVar[Any] = None
    _names: ClassVar[tuple[str, ...]]
    #: Those of the parameters that a subclass has made its own attributes.
    _own_parameters: ClassVar[tuple[str, ...]] = ()
    _own_constraints: ClassVar[bool] = False
    #: Attributes that a subclass which is a module leaves out of its `state_dict`.
    _unregistered: ClassVar[tuple[str, ...]] = ()
    #: Each family's own methods: one raises ValueError, and one gives the entries of its repr.
    _validate_parameters: Callable[[], None]
    _shown: Callable[[], Mapping[str, object]]

    def __init_subclass__(cls, parameters: tuple[str, ...] = (), **options: Any) -> None:
        super().__init_subclass__(**options)
        if parameters:
            cls._family, cls._names = cls, parameters
        if cls._family in (None, cls):
            return

        def own(*names: str) -> tuple[str, ...]:
            return tuple(
                each for each in names if getattr(cls, each) is not getattr(cls._family, each)
            )

        cls._own_parameters = own(*cls._names)
        cls._own_constraints = bool(own("arg_constraints", "support", "_validate_sample"))
        if issubclass(cls, torch.nn.Module):
            _yield_to_module(cls)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}: {each}" for name, each in self._shown().items())
        return f"{type(self).__name__}({shown})"

    def _start(
        self, batch_shape: torch.Size, event_shape: torch.Size, validate_args: bool | None
    ) -> None:
        """The end of a constructor, once the parameters are held."""
        if self._own_constraints:
            Distribution.__init__(self, batch_shape, event_shape, validate_args)
            return
        self._batch_shape, self._event_shape = batch_shape, event_shape
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            self._validate_parameters()
        super(Distribution, self).__init__()

    def _expanded(self, new: Any, batch_shape: torch.Size, event_shape: torch.Size = EMPTY) -> Any:
        """The end of `expand`, once the new one's parameters are held."""
        Distribution.__init__(new, batch_shape, event_shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    def _overrides(self, *methods: str) -> bool:
        """Whether a subclass or the instance has its own, which a fused method must then call."""
        return overrides(self, self._family, *methods)

    def _validate_sample(self, value: Tensor) -> None:
        """torch's check branches on the values, so where there are none the program gets an
        assertion in its place. Nor can it read a DTensor."""
        if not isinstance(value, Tensor) or not (is_abstract(value) or is_distributed(value)):
            return super()._validate_sample(value)
        batch, event = self.batch_shape, self.event_shape
        has_event = value.shape[value.dim() - len(event) :] == event
        if not (has_event and broadcastable(value.shape, batch + event)):
            raise ValueError(
                f"value of shape {value.shape} does not fit batch_shape {batch} and "
                f"event_shape {event}"
            )
        support: Any = self.support
        message = "value must lie within the distribution's support"
        if not holds(support.check(value), message):
            raise ValueError(f"{message}, {support}, but is:\n{value}")


def _yield_to_module(cls: Any) -> None:
    """Lets a subclass that is an `nn.Module` assign a Parameter or a Buffer to a parameter's name.

    A module registers those itself, past any setter, and refuses a name that is in use.
    """
    inherited = cls.__setattr__

    def __setattr__(self: torch.nn.Module, name: str, value: Any) -> None:
        if name in cls._names and isinstance(value, torch.nn.Parameter | torch.nn.Buffer):
            with contextlib.suppress(AttributeError):
                object.__delattr__(self, name)
        (object.__setattr__ if name in cls._unregistered else inherited)(self, name, value)

    cls.__setattr__ = __setattr__
