"""`Exp` and `Softplus`: say once how a positive parameter is made."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from torchreparam._frame.arguments import floating, result_dtype
from torchreparam._frame.pickling import check_format
from torchreparam._ops.engine.forms import EXP, LOG, LOGIT, SOFTPLUS, Form, Positive

_FORMAT = 1


class Formed:
    """A raw parameter and its form."""

    _raw: Any
    _form: Form

    @property
    def raw(self) -> Any:
        return self._raw

    def __repr__(self) -> str:
        return describe(
            self._raw
            if not isinstance(self._raw, Tensor) or self._raw.numel() == 1
            else self._raw.shape,
            self._form,
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, "raw": self._raw, **_options(self._form)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format(type(self).__name__, state, _FORMAT)
        kind: Any = Exp if isinstance(self, Exp) else Softplus
        kind.__init__(self, **{name: each for name, each in state.items() if name != "format"})

    def _hold(self, raw: Any, form: Form) -> None:
        if isinstance(raw, Formed):
            raise TypeError(f"raw must be a tensor, not another form: {raw!r}")
        self._raw, self._form = raw, form


class Exp(Formed):
    """`exp(factor * raw.clamp(*clamp))`, applied inside the kernels. Either bound may be None.

    >>> log_var = torch.tensor([0.0, 50.0])
    >>> Normal(0.0, Exp(log_var, factor=0.5, clamp=(-30, 2))).scale
    tensor([1.0000, 2.7183])
    """

    def __init__(
        self,
        raw: Any,
        *,
        factor: float = 1.0,
        clamp: tuple[float | None, float | None] | None = None,
    ) -> None:
        factor = _number("factor", factor)
        if factor == 0 or not -math.inf < factor < math.inf:
            raise ValueError(f"factor must be finite and not 0, but got {factor}")
        if clamp is None:
            clamp = None, None
        if not isinstance(clamp, tuple | list) or len(clamp) != 2:
            raise TypeError(f"clamp must be a pair (low, high), but got {clamp!r}")
        low = -math.inf if clamp[0] is None else _number("each bound of clamp", clamp[0])
        high = math.inf if clamp[1] is None else _number("each bound of clamp", clamp[1])
        if not (low <= high and low < math.inf and high > -math.inf):
            raise ValueError(
                f"clamp must have low <= high, with room for a number, but got {clamp}"
            )
        is_bare = factor == 1 and low == -math.inf and high == math.inf
        self._hold(raw, LOG if is_bare else (EXP, factor, low, high))


class Softplus(Formed):
    """`floor + log(1 + exp(raw))`, applied inside the kernels.

    >>> rho = torch.tensor(-120.0)  # whose softplus underflows
    >>> Normal(0.0, Softplus(rho)).entropy()
    tensor(-118.5811)
    """

    def __init__(self, raw: Any, *, floor: float = 0.0) -> None:
        floor = _number("floor", floor)
        if not 0 <= floor < math.inf:
            raise ValueError(f"floor must be finite and at least 0, but got {floor}")
        if 0 < floor < 2.0**-126:  # its reciprocal, which is in the gradient, would overflow
            raise ValueError(f"floor must be 0 or a normal number in float32, but got {floor}")
        self._hold(raw, (SOFTPLUS, 1.0, floor, math.inf))


def formed(raw: Any, form: Form | None) -> Any:
    """What a caller would pass for a parameter of this form."""
    if form is None:
        return raw
    made = object.__new__(_class_of(form))
    made._hold(raw, form)
    return made


def unformed(given: Any) -> tuple[Any, Form | None]:
    return (given.raw, given._form) if isinstance(given, Formed) else (given, None)


def applied(raw: Any, form: Form | None) -> Any:
    """The parameter itself. As in the kernels, it is made in float32 or wider, and rounded once."""
    if form is None:
        return raw
    raw = raw if is_tensor_like(raw) else torch.as_tensor(raw)
    if form == LOGIT:
        return raw.sigmoid()
    if raw.dtype in (torch.float32, torch.float64):
        return Positive(raw, form).value()
    dtype = result_dtype((raw.dtype, True))
    wide = floating("raw", raw, dtype).to(torch.promote_types(dtype, torch.float32))
    return Positive(wide, form).value().to(dtype)


def describe(raw: object, form: Form) -> str:
    options = "".join(f", {name}={each}" for name, each in _options(form).items())
    return f"{_class_of(form).__name__}({raw}{options})"


def _class_of(form: Form) -> type[Formed]:
    return Softplus if form[0] == SOFTPLUS else Exp


def _options(form: Form) -> dict[str, Any]:
    """The keywords that make this form, but for those at their defaults."""
    kind, factor, low, high = form
    if kind == SOFTPLUS:
        return {"floor": low} if low else {}
    clamp = tuple(None if math.isinf(each) else each for each in (low, high))
    return ({"factor": factor} if factor != 1 else {}) | (
        {"clamp": clamp} if clamp != (None, None) else {}
    )


def _number(name: str, given: Any) -> float:
    if not isinstance(given, float | int | numbers.Real):
        raise TypeError(
            f"{name} must be a number, not {type(given).__name__}: to use a tensor there, "
            "make the parameter by hand"
        )
    return float(given)
