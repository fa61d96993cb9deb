"""The Bernoulli distribution."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import floating
from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.parameters import Forms, Held
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.chance import Chance
from torchreparam._ops.engine.forms import LOGIT
from torchreparam._ops.formulas.bernoulli import OPS


def _attribute(as_logits: bool) -> Any:
    """The one that was not given is made when it is read, with its gradient in any mode."""

    def get(self: "Bernoulli") -> Tensor:
        raw, (form,) = self._probs, self._forms
        if as_logits == (form is not None):
            return self._broadcast(raw)
        with torch.enable_grad():
            if not as_logits:
                return self._broadcast(raw.sigmoid())
            chance, dtype = _chance(raw, form)
            is_one_common, _, gap = chance.outcomes(dtype)
            return self._broadcast(torch.where(is_one_common, gap, -gap).to(dtype))

    def assign(self: "Bernoulli", given: Any) -> None:
        self._assign(0, given, LOGIT if as_logits else None)

    return property(get, assign, lambda self: delattr(self, "_probs"))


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

    def _held(self) -> Held:
        if type(self).logits is not Bernoulli.logits:
            return [self.logits], (LOGIT,)
        return super()._held()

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
