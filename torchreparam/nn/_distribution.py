"""A module that makes a distribution of any family from its current parameters."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from torchreparam._frame.arguments import FLOATS
from torchreparam._frame.forms import applied, describe, formed, unformed
from torchreparam._frame.lacking import advising, attribute_of
from torchreparam._frame.own_draws import made_for
from torchreparam._frame.protocol import draw, draw_then_score, overrides
from torchreparam._frame.sampling import DrawRequest, Sampling
from torchreparam._ops.engine.forms import Form
from torchreparam._ops.engine.saving import gradients_are_off
from torchreparam.nn import _arguments, _forms
from torchreparam.nn._domains import LOGITS, POSITIVE, REAL, are_class_logits, constrain, domain_of
from torchreparam.nn._snapshot import can_look_inside, snapshot, would_copy
from torchreparam.nn._stored import CALLED, FIXED, GIVEN, LEARNED, PASSED, Stored


class Distribution(Sampling, Stored):
    """Owns the parameters of a `torch.distributions` family, or one of ours.

    `module()` is the distribution at the current parameter values, and its methods and properties
    are on the module too. Nothing is cached, so it is built once, outside the training loop. With
    gradients off, `module()` is a snapshot, which later steps don't move.

    | an argument given as | becomes |
    |---|---|
    | a number, or a tensor that needs no gradient | a learnable parameter, stored unconstrained |
    | the same, named in `fixed` | a buffer |
    | a leaf tensor that requires grad | that tensor itself |
    | a callable with no arguments | called at every use |
    | `Exp` or `Softplus` of any of these | the same, with the form applied at every use |

    Arguments that the family does not constrain, and `total_count`, pass through.

    >>> from torch.distributions import Gamma
    >>> q = tr.nn.Distribution(Gamma, concentration=2.0, rate=1.0, fixed=["rate"])
    >>> [name for name, _ in q.named_parameters()], q.mean.item()
    (['raw.concentration'], 2.0)
    """

    #: Whether each use validates, and keeps a learned positive value far from 0 and from infinity.
    _is_guarded = True

    def __init__(self, family: type, *, fixed: Iterable[str] = (), **params: Any) -> None:
        super().__init__()
        _arguments.check_family(family, params)
        params = {name: argument for name, argument in params.items() if argument is not None}
        held_still = _arguments.fixed_names(fixed, params)
        self.given = torch.nn.Module()
        self._others: dict[str, Any] = {}  # what is neither a tensor nor a module

        self._forms, values = {}, {}
        for name, given in params.items():
            params[name], form = unformed(given)
            if form is not None:
                self._forms[name] = form
            _arguments.check_not_computed(name, params[name])
            values[name] = _arguments.first_value(params[name])
        tensors = (each for each in values.values() if isinstance(each, Tensor))
        like = next((each for each in tensors if each.is_floating_point()), None)
        for name in self._forms:
            values[name] = _arguments.as_initial_value(name, values[name], like)
        learnable = _arguments.constraints_of(family, self._with_forms(family, values))
        for name in self._forms:
            _forms.check_is_positive(name, learnable.get(name))
            learnable[name] = constraints.real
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
                domain = LOGITS if are_class_logits(family, name) else domain_of(learnable[name])
                self._store(name, values[name], domain, name in held_still)
            elif isinstance(argument, Tensor):
                self._sources[name] = GIVEN
                self.given.register_buffer(name, argument.detach().clone())
            else:
                self._sources[name], self._others[name] = PASSED, argument
        if not _arguments.is_on_meta(values):
            _arguments.build(family, self._with_forms(family, values))
        self._shapes = {
            name: tuple(value.shape) for name, value in values.items() if isinstance(value, Tensor)
        }
        self._direct = self._find_direct(family)
        self._family = family  # last: from here on, unknown attributes are the distribution's

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not gradients_are_off():
            return super().__call__(*arguments, **options)
        if not can_look_inside() and self._has_plain_forward():
            return self._family(**{name: snapshot(self._value(name)) for name in self._sources})
        # The result is copied, not the arguments, to cover a subclass's `forward` and any hook.
        return snapshot(super().__call__(*arguments, **options))

    def forward(self) -> td.Distribution:
        family: Any = self._family
        if self._direct is not None:
            names, by_dtype, validate_args = self._direct
            raws = [self._raw(name) for name in names]
            return made_for(self, family._from_parts(raws, by_dtype[raws[-1].dtype], validate_args))
        arguments = {name: self._argument(name) for name in self._sources}
        options = {} if self._is_guarded else {"validate_args": False}
        if not (would_copy() and _forms.takes_forms(family)):
            return made_for(self, family(**arguments, **options))
        with torch.enable_grad():
            return made_for(self, family(**arguments, **options))

    def log_prob(self, value: Tensor, **options: Any) -> Tensor:
        if options:
            return self._call("log_prob", value, **options)
        distribution = live(self)
        return advising(distribution, "log_prob", distribution.log_prob, value)

    def entropy(self) -> Tensor:
        distribution = live(self)
        return advising(distribution, "entropy", distribution.entropy)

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
        try:
            distribution = live(self)
        except (RuntimeError, ValueError) as error:
            # Code that fills a model from the meta device probes it with `hasattr` first.
            if name in self._sources or hasattr(self._family, name):
                raise
            raise AttributeError(
                f"the module has no {name}, and its distribution can't be built: {error}"
            ) from error
        if name in self._sources and not hasattr(distribution, name):
            return self._value(name)
        return attribute_of(distribution, name)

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
                form, held = self._forms.get(name), f"{shape}{source}"
                shown.append(f"{name}: {held if form is None else describe(held, form)}")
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
        return {name: each for name, each in super().__getstate__().items() if name != "_direct"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._direct = self._find_direct(self._family)

    def _live(self) -> td.Distribution:
        return live(self)

    def _find_direct(self, family: Any) -> tuple[list[str], dict[torch.dtype, Any], Any] | None:
        """If it stores all the parameters of one of our elementwise families, each as the kernels
        take it: their names, their forms by dtype, and `validate_args`."""
        if not (_forms.takes_forms(family) and family is family._family):
            return None
        sources = {**self._sources}
        validate_args = self._others.get("validate_args") if self._is_guarded else False
        is_validation_known = sources.pop("validate_args", PASSED) == PASSED
        aliases = dict(map(family._alias, family._names))
        names = [
            name if name in sources else alias
            for name, alias in zip(family._names, aliases, strict=True)
        ]
        if (
            {*names} != {*sources}
            or not {*sources.values()} <= {LEARNED, FIXED}
            or not is_validation_known
            or any(
                sources[name] == LEARNED and self._domains[name] not in (REAL, POSITIVE)
                for name in names
            )
        ):
            return None
        by_dtype = {
            dtype: tuple(
                self._form(family, name, dtype) if name in family._names else aliases[name]
                for name in names
            )
            for dtype in FLOATS
        }
        return names, by_dtype, validate_args

    def _form(self, family: Any, name: str, dtype: torch.dtype) -> Form | None:
        """That of a stored value, for a family that takes forms."""
        if self._sources[name] == LEARNED and self._domains[name] == POSITIVE:
            return (_forms.GUARDED if self._is_guarded else _forms.UNGUARDED)[dtype]
        return self._forms.get(name)

    def _with_forms(self, family: type, raws: dict[str, Any]) -> dict[str, Any]:
        return {name: self._in_form(family, name, raw) for name, raw in raws.items()}

    def _in_form(self, family: type, name: str, raw: Any) -> Any:
        form = self._forms.get(name)
        if form is None or _forms.takes_form(family, name):
            return formed(raw, form)
        return applied(raw, form)

    def _argument(self, name: str) -> Any:
        """What the family is given."""
        if self._sources[name] == LEARNED and _forms.takes_form(self._family, name):
            raw = self._raw(name)
            return formed(raw, self._form(self._family, name, raw.dtype))
        return self._in_form(self._family, name, self._unformed(name))

    def _has_plain_forward(self) -> bool:
        is_ours = type(self).forward.__module__.startswith("torchreparam.")
        return is_ours and not (self._forward_hooks or self._forward_pre_hooks)

    def _refer_to(self, name: str, argument: Tensor | Callable[[], Any]) -> None:
        self._sources[name] = GIVEN if isinstance(argument, Tensor) else CALLED
        if isinstance(argument, Tensor | torch.nn.Module):
            setattr(self.given, name, argument)
        else:
            self._others[name] = argument

    def _value(self, name: str) -> Any:
        return applied(self._unformed(name), self._forms.get(name))

    def _unformed(self, name: str) -> Any:
        source = self._sources[name]
        if source in (LEARNED, FIXED):
            domain, raw = self._domains[name], self._raw(name)
            is_itself = source == FIXED or (domain == LOGITS and name not in self._masked)
            return raw if is_itself else constrain(domain, raw)
        held = self._others[name] if name in self._others else getattr(self.given, name)
        return live(held) if source == CALLED else held

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        distribution = live(self)
        function = functools.partial(getattr(distribution, method), *arguments, **options)
        result = advising(distribution, method, function)
        is_kept = isinstance(result, td.Distribution) and gradients_are_off()  # as from `expand`
        return snapshot(result) if is_kept else result

    def _drawn(self, asked: DrawRequest) -> tuple[Tensor, Any]:
        if asked.is_scored and overrides(self, Distribution, asked.method, "log_prob"):
            return draw_then_score(self, asked)
        return draw(live(self), asked)


def live(source: Callable[[], Any]) -> Any:
    """`source()`, but no snapshot: for a distribution that is used at once, or is to be edited."""
    if type(source).__call__ is Distribution.__call__:
        return super(Distribution, source).__call__()  # type: ignore[misc]
    return source()
