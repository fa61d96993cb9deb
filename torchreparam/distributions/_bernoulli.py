"""The Bernoulli distribution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import floating
from torchreparam._frame.attribute_gradients import guard, refuse_watchers
from torchreparam._frame.elementwise import Arguments, Elementwise
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.parameters import Forms, Held
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.chance import Chance
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.engine.forms import LOGIT
from torchreparam._ops.formulas.bernoulli import OPS
from torchreparam._runtime._torch_private import is_plain_eager, version_of

# How many of the attributes that were made and handed out are watched for an edit.
_WATCHED = 4


def _attribute(as_logits: bool) -> Any:
    def assign(self: "Bernoulli", given: Any) -> None:
        self._readings = ()
        self._assign(0, given, LOGIT if as_logits else None)

    return property(
        lambda self: self._read(as_logits), assign, lambda self: delattr(self, "_probs")
    )


def _other_form(raw: Tensor, form: Any) -> Tensor:
    """The probability of a logit, or the logit of a probability."""
    if form is not None:
        return raw.sigmoid()
    chance, dtype = _chance(raw, form)
    is_one_common, _, gap = chance.outcomes(dtype)
    return torch.where(is_one_common, gap, -gap).to(dtype)


def _is_widened(raw: Tensor) -> bool:
    """A CPU's autocast takes torch's cross-entropy in float32, unlike the other families' logs."""
    return raw.itemsize == 2 and raw.is_cpu and torch.is_autocast_enabled("cpu")


def _chance(raw: Tensor, form: Any) -> tuple[Chance, torch.dtype]:
    """In the working dtype, and then the dtype of what is made from it."""
    raw = floating("probs" if form is None else "logits", raw, torch.get_default_dtype())
    return Chance(raw.to(torch.promote_types(raw.dtype, torch.float32)), form), raw.dtype


class Bernoulli(Elementwise, td.Bernoulli, Lacking, ops=OPS):
    """A drop-in for `torch.distributions.Bernoulli`, on fused kernels.

    log p(value) = value log(probs) + (1 - value) log(1 - probs)

    With validation off, `value` may lie between 0 and 1. A logit may be infinite. The log of a
    given probability stops at the floor that `Categorical(probs=)` has.

    >>> Bernoulli(torch.tensor(1e-10)).log_prob(torch.tensor(1.0))
    tensor(-23.0259)
    """

    probs, logits = _attribute(False), _attribute(True)
    _probs: Tensor
    #: Each has an attribute that was made, its version, and the attributes that torch's methods
    #: would have computed from since.
    _readings: tuple[tuple[Tensor, int | None, set[str]], ...] = ()

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if (probs is None) == (logits is None):
            raise ValueError("Either `probs` or `logits` must be specified, but not both.")
        given, form = (probs, None) if logits is None else (logits, LOGIT)
        self._build((given,), validate_args, (form,))

    @property
    def _param(self) -> Tensor:
        self._take_up_edits()
        return self.probs if self._forms[0] is None else self.logits

    @_param.setter
    def _param(self, _: Tensor) -> None:
        """Code written for torch's class sets this to what it has just assigned."""

    @property
    def mode(self) -> Tensor:
        (raw,), (form,) = self._held()
        chance, dtype = _chance(raw.detach(), form)
        is_tied = raw == (0.5 if form is None else 0)
        return self._broadcast(chance.is_one_common().to(dtype).masked_fill(is_tied, math.nan))

    @property
    def variance(self) -> Tensor:
        (raw,), (form,) = self._held()
        chance, dtype = _chance(raw, form)
        rare = chance.rare()
        return self._broadcast((rare * (1 - rare)).to(dtype))

    def __getstate__(self) -> dict[str, Any]:
        self._take_up_edits()
        state = super().__getstate__()
        state["attributes"].pop("_readings", None)
        return state

    def _read(self, as_logits: bool) -> Tensor:
        """The one that was not given is made each time, with its gradient in any mode."""
        self._take_up_edits()
        raw, (form,) = self._probs, self._forms
        if as_logits == (form is not None):
            return self._broadcast(raw)
        if not is_plain_eager():
            with torch.enable_grad():
                return self._broadcast(_other_form(raw, form))
        with torch.inference_mode(False), torch.enable_grad():
            made = self._broadcast(_other_form(raw, form))
        bypassed: set[str] = set()
        guard(made, "logits" if as_logits else "probs", bypassed)
        self._readings = (*self._readings[1 - _WATCHED :], (made, version_of(made), bypassed))
        return made

    def _take_up_edits(self) -> None:
        """An attribute that was made, and has been edited since, becomes the parameter."""
        for made, version, _ in () if torch.compiler.is_compiling() else self._readings:
            if version_of(made) != version:
                self._readings = ()
                return self._assign(0, made, LOGIT if self._forms[0] is None else None)

    def _held(self) -> Held:
        if type(self).logits is not Bernoulli.logits:
            return [self.logits], (LOGIT,)
        if self._own_parameters:
            return super()._held()
        self._take_up_edits()
        if self._readings and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            name = "logits" if self._forms[0] is None else "probs"
            for made, _, bypassed in self._readings:
                refuse_watchers(made, name, made.grad_fn is not None)
                bypassed.add(name)
        return super()._held()

    def _op_for(self, asked: DrawRequest) -> Op | None:
        return None if _is_widened(self._held()[0][0]) else super()._op_for(asked)

    def _with_value(self, value: Tensor | float) -> Arguments:
        arguments, forms, shape, dtype = super()._with_value(value)
        is_widened = dtype.itemsize == 2 and _is_widened(arguments[1])
        return arguments, forms, shape, torch.float32 if is_widened else dtype

    def _entropy(self, event_dims: int) -> Tensor:
        (raw,), forms = self._held()
        if not _is_widened(raw):
            return super()._entropy(event_dims)
        return (
            self._from_parts([raw.float()], forms, False).expand(self._shape())._entropy(event_dims)
        )

    @classmethod
    def _held_by_namesake(cls, distribution: Any) -> Held:
        if vars(distribution).get("probs") is distribution._param:
            return [distribution.probs], (None,)
        return [distribution.logits], (LOGIT,)

    @classmethod
    def _check_for_sample(cls, tensors: Sequence[Tensor], forms: Forms, member: Any = None) -> None:
        """A draw has no NaN by which to show a bad parameter."""
        (name,), is_logit = cls._labels(forms), forms[0] is not None
        message = f"sample expects all of {name} to be {'numbers' if is_logit else 'from 0 to 1'}"
        validate.require_inside(
            floating(name, tensors[0], torch.float32),
            validate.REAL if is_logit else validate.PROBABILITY,
            message if member is None else f"member {member!r}: {message}",
        )


register_family(Bernoulli, td.Bernoulli)
