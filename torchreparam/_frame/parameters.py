"""How an elementwise family holds its parameters, by the table of its ops.

Each is kept as it was given, not broadcast, beside its form. Nothing is made from them in advance,
so a distribution that is built outside a training loop sees every optimizer step.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    EMPTY,
    as_tensors,
    check_same_device,
    common_shape,
    floating,
)
from torchreparam._frame.family import Family
from torchreparam._frame.forms import Formed, applied, describe, formed, unformed
from torchreparam._frame.holding import held_still
from torchreparam._frame.protocol import blank
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.distributed import is_distributed
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import LOG, LOGIT, SOFTPLUS, Form
from torchreparam._ops.engine.saving import gradients_are_off

Forms = tuple[Form | None, ...]
Held = tuple[Sequence[Tensor], Forms]
_DEMANDS = {
    validate.REAL: "not be NaN",
    validate.POSITIVE: "be positive",
    validate.PROBABILITY: "be from 0 to 1, as its logits must not be NaN",
}


class Parameters(Family):
    """A family gives its `ops` in its class statement, and calls `_build` from its constructor."""

    _ops: ClassVar[FamilyOps]
    #: Its constructor also takes `log_scale`, which is then the name of a scale of that form.
    _takes_log_scale: ClassVar[bool] = False
    #: The attribute that holds each parameter. A subclass that is a module has these in its keys.
    _slots: ClassVar[tuple[str, ...]]
    #: What validation says where it can't show the values.
    _demands: ClassVar[str]
    _forms: Forms
    #: Where draws can saturate, an object that stands for these parameters in the draws' records.
    _maker: object = None

    def __init_subclass__(cls, ops: FamilyOps | None = None, **options: Any) -> None:
        if ops is not None:
            cls._ops, cls._forms = ops, (None,) * len(ops.parameters)
            cls._slots = tuple(
                "_spread" if name == "scale" else f"_{name}" for name in ops.parameters
            )
            cls._demands = f"a {cls.__name__}'s " + ", and its ".join(
                f"{name} must {_DEMANDS[domain.check]}"
                for name, domain in ops.parameters.items()
                if not domain.is_bound
            )
            options["parameters"] = tuple(ops.parameters)
            for index, name in enumerate(ops.parameters):
                if not hasattr(cls, name):
                    setattr(cls, name, attribute(index))
        super().__init_subclass__(**options)
        if cls._family is not None and cls.__setstate__ is not Parameters.__setstate__:
            pickling.upgrade_after_loading(cls)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        new = blank(self, self._family, _instance)
        tensors, forms = self._held()
        # torch's own `expand` says whether the shape fits, and what a size of -1 stands for.
        shape = self._broadcast(tensors[0]).expand(torch.Size(batch_shape)).shape
        is_copy = gradients_are_off()
        if is_copy:
            domains = self._ops.parameters.values()
            tensors = [
                held_still(tensor, _is_raw(form) or domain.is_bound, True)
                for tensor, form, domain in zip(tensors, forms, domains, strict=True)
            ]
        new._hold(tensors, forms, shape, self._validate_args)
        if self._maker is not None and not is_copy:
            vars(new)["_maker"] = self._maker  # past nn.Module's hook, for it may be a module
        return self._expanded(new, shape)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self)  # a subclass may keep its parameters elsewhere, or have an event shape
        labels = self._labels(self._forms)
        arguments = {
            label: formed(state[slot], form) if label in self._names else state[slot]
            for label, slot, form in zip(labels, self._slots, self._forms, strict=True)
            if slot in state
        }
        own = [*self._slots, "_maker", *([] if state.get("_event_shape") else ["_event_shape"])]
        if len(arguments) == len(self._slots) or not any(self._forms):
            own.append("_forms")
        return pickling.state_of(self, arguments, own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state and "format" not in state:  # a subclass's `__getstate__`
            vars(self).update(state)
        else:
            forms = []
            for name, slot in zip(self._names, self._slots, strict=True):
                alias, own = self._alias(name)
                raw, form = (state[alias], own) if alias in state else unformed(state.get(name))
                forms.append(form)
                if raw is not None:
                    vars(self)[slot] = raw
            vars(self).update(_forms=tuple(forms), _event_shape=EMPTY)
            pickling.restore(self, self._family.__name__, state)
        self._upgrade()

    def _upgrade(self) -> None:
        """After loading. A subclass's own `__getstate__` may have stored an earlier version's
        attributes as they were."""
        if vars(self).pop("_is_log", False):
            vars(self)["_forms"] = tuple(LOG if name == "scale" else None for name in self._names)
        self._renew_maker()

    def _build(
        self,
        given: Sequence[Any],
        validate_args: bool | None,
        forms: Forms | None = None,
        may_copy: bool = True,
    ) -> None:
        """Each parameter is a tensor, a number or a form. `forms` are for those that came raw."""
        forms = forms or self._family._forms
        for each in given:
            if not isinstance(each, Tensor):
                given, forms = self._as_tensors(given, forms)
                break
        shape, is_tracing = given[0].shape, torch.jit.is_tracing()
        for each in given:
            own = each.shape
            if (
                is_tracing
                or not each.is_cpu
                or (own != shape and own and own != shape[-len(own) :])
            ):
                named = dict(zip(self._labels(forms), given, strict=True))
                check_same_device(**named)
                shape = common_shape(**{name: tensor.shape for name, tensor in named.items()})
                break
        if may_copy and not (torch.is_grad_enabled() or is_tracing):
            given = [*given]
            for at, each in enumerate(given):
                if forms[at] is not None or each.requires_grad:
                    given[at] = held_still(each, _is_raw(forms[at]), each.shape != shape)
        self._hold(given, forms, shape, validate_args)
        self._start(shape, EMPTY, validate_args)

    @classmethod
    def _from_parts(
        cls, tensors: Sequence[Tensor], forms: Forms, validate_args: bool | None
    ) -> Any:
        """One that is used at once, or else copied by its caller."""
        distribution = object.__new__(cls)
        distribution._build(tensors, validate_args, forms, False)
        return distribution

    @classmethod
    def _as_tensors(cls, given: Sequence[Any], forms: Forms) -> Held:
        raws, found = {}, []
        for label, each, form, domain in zip(
            cls._labels(forms), given, forms, cls._ops.parameters.values(), strict=False
        ):
            if isinstance(each, Formed):
                if form is not None or not domain.is_positive:
                    raise TypeError(
                        f"{label} need not be positive, so it takes no form, but got {each!r}"
                    )
                each, form = each.raw, each._form
            raws[label] = each
            found.append(form)
        return as_tensors(**raws), tuple(found)

    @classmethod
    def _labels(cls, forms: Forms) -> Sequence[str]:
        """What each parameter is called in an error, a repr and a pickle."""
        return [
            "logits"
            if form == LOGIT
            else "log_scale"
            if cls._takes_log_scale and form == LOG
            else name
            for name, form in zip(cls._names, forms, strict=False)
        ]

    @classmethod
    def _alias(cls, name: str) -> tuple[str, Form]:
        """The other keyword that a parameter may be given by, and the form that it then has."""
        return ("logits", LOGIT) if cls._ops.parameters[name].is_chance else (f"log_{name}", LOG)

    def _hold(
        self, tensors: Sequence[Tensor], forms: Forms, shape: torch.Size, validate_args: bool | None
    ) -> None:
        self._forms = forms
        if self._ops.own_log_prob is not None:
            self._renew_maker()
        if not self._own_parameters:
            for at, slot in enumerate(self._slots):
                setattr(self, slot, tensors[at])
            return
        for name, slot, tensor, form in zip(self._names, self._slots, tensors, forms, strict=True):
            try:
                setattr(self, name, applied(tensor, form).expand(shape))
            except AttributeError:  # the subclass's property has no setter
                setattr(self, slot, tensor)

    def _held(self) -> Held:
        """What the methods compute from."""
        if not self._own_parameters:
            try:
                tensors = []
                for slot in self._slots:  # in half the time of a comprehension
                    tensors.append(getattr(self, slot))
                return tensors, self._forms
            except AttributeError:
                pass  # a subclass that is an nn.Module takes its Parameters past our setters
        pairs = [
            (getattr(self, name), None)
            if self._own_parameters or not hasattr(self, slot)
            else (getattr(self, slot), form)
            for name, slot, form in zip(self._names, self._slots, self._forms, strict=True)
        ]
        return [tensor for tensor, _ in pairs], tuple(form for _, form in pairs)

    def _renew_maker(self) -> None:
        if self._ops.own_log_prob is not None:
            vars(self)["_maker"] = set()  # which can be referred to weakly, and pickled

    def _shape(self) -> torch.Size:
        """Of one draw. Only a subclass can have an event shape."""
        return self._batch_shape + self._event_shape if self._event_shape else self._batch_shape

    def _broadcast(self, parameter: Tensor) -> Tensor:
        """An attribute, which has its gradient in whatever mode it is read, as torch's has."""
        shape = self._shape() if hasattr(self, "_batch_shape") else parameter.shape
        if parameter.shape == shape:
            return parameter
        if parameter.requires_grad and gradients_are_off() and not torch.compiler.is_compiling():
            with torch.inference_mode(False), torch.enable_grad():
                return parameter.expand(shape)
        return parameter.expand(shape)

    def _assign(self, index: int, given: Any, form: Form | None = None) -> None:
        name = self._names[index]
        if isinstance(given, Formed) and self._ops.parameters[name].is_positive:
            given, form = given.raw, given._form
        (tensor,) = as_tensors(**{name: given})
        if gradients_are_off():
            tensor = held_still(tensor, _is_raw(form), False)
        setattr(self, self._slots[index], tensor)
        self._forms = (*self._forms[:index], form, *self._forms[index + 1 :])
        self._renew_maker()
        if not hasattr(self, "_batch_shape") or self._event_shape:
            return  # it is a subclass's to set
        try:
            self._batch_shape = common_shape(assigned=tensor.shape, batch=self._batch_shape)
        except RuntimeError:
            self._batch_shape = tensor.shape

    def _shown(self) -> dict[str, object]:
        shown: dict[str, object] = {}
        shape, (tensors, forms) = self._shape(), self._held()
        for label, tensor, form in zip(self._labels(forms), tensors, forms, strict=True):
            raw = self._broadcast(tensor) if shape.numel() == 1 else shape
            shown[label] = describe(raw, form) if form is not None and label in self._names else raw
        return shown

    def _validate_parameters(self) -> None:
        tensors, forms = self._held()
        checked, checks = [], []
        for at, (name, domain) in enumerate(self._ops.parameters.items()):
            if not domain.is_bound:
                tensor, form = floating(name, tensors[at], torch.float32), forms[at]
                checked.append(tensor if form is None or form[1] > 0 else -tensor.detach())
                checks.append(domain.check if form is None else _check_of_raw(form))
        if validate.all_inside(checked, checks, self._demands) or 0 in self._batch_shape:
            return
        if any(map(is_distributed, tensors)):  # torch's check can't read those
            raise ValueError(self._demands)
        for label, tensor, form, each, check in zip(
            self._labels(forms), tensors, forms, checked, checks, strict=False
        ):
            if validate.inside(each, check).all():
                continue
            if form is not None:
                must = (
                    "a number" if form == LOGIT else "neither NaN nor an infinity that makes it 0"
                )
                raise ValueError(
                    f"Expected parameter {label} (Tensor of shape {tuple(tensor.shape)}) of "
                    f"distribution {self!r} to be {must}, but found invalid values:\n{tensor}"
                )
            # It raises, in torch's words.
            Distribution.__init__(self, self._batch_shape, self._event_shape, validate_args=True)


def _is_raw(form: Form | None) -> bool:
    """Whether the caller of torch's class would have put the tensor through a function first."""
    return form is not None and form != LOGIT


def _check_of_raw(form: Form) -> int:
    """An infinity is refused if it makes a positive parameter 0."""
    kind, factor, low, high = form
    has_floor = low > 0 if kind == SOFTPLUS else low > -math.inf if factor > 0 else high < math.inf
    return validate.REAL if has_floor or form == LOGIT else validate.LOG_OF_POSITIVE


def attribute(index: int) -> property:
    """An ordinary tensor of the batch's shape, made when it is read."""

    def get(self: Parameters) -> Tensor:
        return self._broadcast(applied(getattr(self, self._slots[index]), self._forms[index]))

    def assign(self: Parameters, given: Any) -> None:
        self._assign(index, given)

    def delete(self: Parameters) -> None:
        delattr(self, self._slots[index])

    return property(get, assign, delete)


def scale_or_log(scale: Any, log_scale: Any) -> tuple[Any, Forms]:
    """The one that was given, and the forms of `loc` and of that."""
    if (scale is None) == (log_scale is None):
        raise ValueError("Either `scale` or `log_scale` must be specified, but not both.")
    return (scale, (None, None)) if log_scale is None else (log_scale, (None, LOG))
