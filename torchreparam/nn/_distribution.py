"""A module that makes a distribution of any family from its current parameters."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._fused import EMPTY
from torchreparam._pickling import check_format
from torchreparam._protocol import draw, draw_and_score, draw_then_score, overrides
from torchreparam.nn import _arguments
from torchreparam.nn._domains import Domain, constrain, domain_of

_FORMAT = 1

# Where an argument comes from at each use.
LEARNED, FIXED, GIVEN, CALLED, PASSED = "learned", "fixed", "given", "called", "passed"


class Distribution(torch.nn.Module):
    """Owns the parameters of a `torch.distributions` family, or one of ours.

    `module()` is the distribution at the current parameter values, and its methods and properties
    are on the module too. Nothing is cached, so it is built once, outside the training loop.

    | an argument given as | becomes |
    |---|---|
    | a number, or a tensor that needs no gradient | a learnable parameter, stored unconstrained |
    | the same, named in `fixed` | a buffer |
    | a leaf tensor that requires grad | that tensor itself |
    | a callable with no arguments | called at every use |

    Arguments that the family does not constrain, and `total_count`, pass through.

    >>> from torch.distributions import Gamma
    >>> q = tr.nn.Distribution(Gamma, concentration=2.0, rate=1.0, fixed=["rate"])
    >>> [name for name, _ in q.named_parameters()], q.mean.item()
    (['raw.concentration'], 2.0)
    """

    _version = _FORMAT  # recorded in a state_dict's metadata

    def __init__(self, family: type, *, fixed: Iterable[str] = (), **params: Any) -> None:
        super().__init__()
        _arguments.check_family(family, params)
        params = {name: argument for name, argument in params.items() if argument is not None}
        held_still = _arguments.fixed_names(fixed, params)
        self.raw, self.given = torch.nn.Module(), torch.nn.Module()
        self._sources: dict[str, str] = {}
        self._domains: dict[str, Domain] = {}
        self._others: dict[str, Any] = {}  # what is neither a tensor nor a module

        values = {}
        for name, argument in params.items():
            _arguments.check_not_computed(name, argument)
            values[name] = argument() if _arguments.is_called(argument) else argument
        tensors = (each for each in values.values() if isinstance(each, Tensor))
        like = next((each for each in tensors if each.is_floating_point()), None)
        learnable = _arguments.constraints_of(family, values)
        for name, argument in params.items():
            if name in learnable:
                values[name] = _arguments.as_initial_value(name, values[name], like)
                _arguments.check_inside(name, values[name], learnable[name])
            # A frozen Parameter is still someone's parameter, and must not start to train here.
            is_shared = isinstance(argument, torch.nn.Parameter) and name not in held_still
            if (
                is_shared
                or _arguments.is_called(argument)
                or getattr(argument, "requires_grad", False)
            ):
                if name in held_still:
                    raise ValueError(
                        f"{name} is in `fixed`, so give a value that needs no gradient"
                    )
                self._refer_to(name, argument)
            elif name in learnable:
                self._store(name, values[name], domain_of(learnable[name]), name in held_still)
            elif isinstance(argument, Tensor):
                self._sources[name] = GIVEN
                self.given.register_buffer(name, argument.detach().clone())
            else:
                self._sources[name], self._others[name] = PASSED, argument
        if like is None or not like.is_meta:
            _arguments.build(family, values)
        self._shapes = {
            name: tuple(value.shape) for name, value in values.items() if isinstance(value, Tensor)
        }
        self._family = family  # last: from here on, unknown attributes are the distribution's

    def forward(self) -> td.Distribution:
        return self._family(**{name: self._value(name) for name in self._sources})

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        return draw(self(), "sample", sample_shape, generator)

    def rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        return draw(self(), "rsample", sample_shape, generator)

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._draw_and_score("sample", sample_shape, generator, False)

    def rsample_and_log_prob(
        self,
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        path_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return self._draw_and_score("rsample", sample_shape, generator, path_only)

    def log_prob(self, value: Tensor) -> Tensor:
        return self().log_prob(value)

    def entropy(self) -> Tensor:
        return self().entropy()

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """As any module's. Its metadata says which values are fixed, and so not unconstrained."""
        state = super().state_dict(*arguments, **options)
        metadata = getattr(state, "_metadata", {}).get(options.get("prefix", "")[:-1])
        if metadata is not None and not arguments:
            metadata["fixed"] = [name for name, source in self._sources.items() if source == FIXED]
        return state

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, *rest: Any
    ) -> None:
        """Converts a value that was saved as learned and is fixed here, or the other way round."""
        for name, domain in self._domains.items() if "fixed" in local_metadata else ():
            key, is_fixed = f"{prefix}raw.{name}", self._sources[name] == FIXED
            if key in state_dict and is_fixed != (name in local_metadata["fixed"]):
                saved = state_dict[key]
                state_dict[key] = (
                    constrain(domain, saved)
                    if is_fixed
                    else _arguments.raw_value(name, saved, domain)
                )
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_family" not in self.__dict__:
                raise
            if hasattr(type(self), name):  # a subclass's property raised: let it say why
                return object.__getattribute__(self, name)
        # A method is looked up when it is called, so that a reference to it never goes stale.
        if inspect.isfunction(getattr(self._family, name, None)):
            return functools.partial(self._call, name)
        distribution = self()
        if name in self._sources and not hasattr(distribution, name):
            return self._value(name)
        return getattr(distribution, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_sources", ()):
            raise AttributeError(
                f"{name} can't be assigned, as it is made afresh at every use: edit the tensors "
                "in `parameters()`, or build a new module"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = [] if type(self).__init__ is not Distribution.__init__ else [self._family.__name__]
        for name, source in self._sources.items():
            if source == PASSED:
                shown.append(f"{name}={self._others[name]!r}")
            else:
                shape = f"{self._shapes[name]} " if name in self._shapes else ""
                shown.append(f"{name}: {shape}{source}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Distribution":
        for name, function in self._others.items():
            owner = getattr(function, "__self__", None)  # a module's method is copied with it
            if self._sources[name] == CALLED and not isinstance(owner, torch.nn.Module):
                raise TypeError(
                    f"can't deep-copy a module whose {name} is a plain function, since the copy "
                    "would train the original's parameters: pass an nn.Module instead"
                )
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "format": _FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("module", state, _FORMAT)
        super().__setstate__({name: each for name, each in state.items() if name != "format"})

    def _store(self, name: str, value: Tensor, domain: Domain, is_fixed: bool) -> None:
        self._sources[name], self._domains[name] = FIXED if is_fixed else LEARNED, domain
        if is_fixed:  # as it is: a round trip through exp would move a bound such as Pareto's
            self.raw.register_buffer(
                name, value.detach().clone(memory_format=torch.contiguous_format)
            )
        else:
            raw = _arguments.raw_value(name, value, domain)
            self.raw.register_parameter(name, torch.nn.Parameter(raw))

    def _refer_to(self, name: str, argument: Tensor | Callable[[], Any]) -> None:
        self._sources[name] = GIVEN if isinstance(argument, Tensor) else CALLED
        if isinstance(argument, Tensor | torch.nn.Module):
            setattr(self.given, name, argument)
        else:
            self._others[name] = argument

    def _raw(self, name: str) -> Tensor:
        # Past nn.Module's __getattr__, which a Joint would pay for hundreds of times a step.
        raw: Any = self._modules["raw"]
        parameter = raw._parameters.get(name)
        return getattr(raw, name) if parameter is None else parameter

    def _value(self, name: str) -> Any:
        source = self._sources[name]
        if source == LEARNED:
            return constrain(self._domains[name], self._raw(name))
        if source == FIXED:
            return self._raw(name)
        held = self._others[name] if name in self._others else getattr(self.given, name)
        return held() if source == CALLED else held

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return getattr(self(), method)(*arguments, **options)

    def _draw_and_score(
        self, method: str, shape: Sequence[int], generator: torch.Generator | None, path_only: bool
    ) -> tuple[Tensor, Tensor]:
        if overrides(self, Distribution, method, "log_prob"):
            return draw_then_score(self, method, shape, generator, path_only)
        return draw_and_score(self(), method, shape, generator, path_only)
