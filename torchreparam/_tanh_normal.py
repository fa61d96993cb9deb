"""A Normal squashed between two bounds."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchreparam import _pickling
from torchreparam._arguments import (
    FLOATS,
    as_shape,
    as_tensors,
    check_same_device,
    common_shape,
    floating,
    result_dtype,
)
from torchreparam._fused import EMPTY, Fused
from torchreparam._normal import Normal
from torchreparam._ops import tanh_normal as ops
from torchreparam._ops import validate
from torchreparam._ops.devices import together
from torchreparam._ops.elementwise import Op, working_dtype
from torchreparam._protocol import blank


class TanhNormal(Fused, Distribution):
    """`low + (high - low) * (tanh(u) + 1) / 2` with `u` Normal, elementwise: a SAC policy.

    The `*_and_log_prob` methods take the log-prob from `u`, so it is finite, with the right
    gradient, however saturated the draw is. `log_prob` of a value exactly on a bound is that of the
    nearest value inside. `low` and `high` are numbers or tensors.

    >>> action, log_prob = TanhNormal(30.0, 1.0, low=0.0, high=2.0).rsample_and_log_prob()
    >>> action, log_prob.isfinite()
    (tensor(2.), tensor(True))
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    has_rsample = True
    _ops = ops

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float | None = None,
        validate_args: bool | None = None,
        *,
        log_scale: Tensor | float | None = None,
        low: Tensor | float = -1.0,
        high: Tensor | float = 1.0,
    ) -> None:
        self._normal = normal = Normal(loc, scale, validate_args, log_scale=log_scale)
        loc = normal._loc
        are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
        message = "low and high must be finite, with low < high"
        if are_numbers and not -math.inf < low < high < math.inf:
            raise ValueError(f"{message}, but got low={low} and high={high}")
        dtype = loc.dtype
        if (
            are_numbers
            and dtype in (torch.float32, torch.float64)
            and dtype == normal._spread.dtype
        ):
            self._low, self._high = loc.new_full((), low), loc.new_full((), high)  # type: ignore[arg-type]
        else:
            dtype = result_dtype((dtype, True), (normal._spread.dtype, True))
            _, self._low, self._high = as_tensors(dtype, loc=loc, low=low, high=high)
        self._batch_shape, self._event_shape = normal._batch_shape, EMPTY
        if validate_args is not None:
            self._validate_args = validate_args
        if not are_numbers:
            check_same_device(loc=loc, low=self._low, high=self._high)
            self._fit_batch_shape()
        if self._validate_args:
            width = floating("low and high", self._high - self._low, dtype)
            if not validate.holds((width > 0) & (width < math.inf), message):
                raise ValueError(f"{message} in {dtype}, but got low={low} and high={high}")
        super(Distribution, self).__init__()

    @property
    def loc(self) -> Tensor:
        """The mean of `u`."""
        return self._broadcast(self._normal.loc)

    @loc.setter
    def loc(self, loc: Tensor) -> None:
        self._assign("loc", loc)

    @property
    def scale(self) -> Tensor:
        """The standard deviation of `u`."""
        return self._broadcast(self._normal.scale)

    @scale.setter
    def scale(self, scale: Tensor) -> None:
        self._assign("scale", scale)

    @property
    def low(self) -> Tensor:
        return self._broadcast(self._low)

    @property
    def high(self) -> Tensor:
        return self._broadcast(self._high)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.interval(self._low, self._high)

    @property
    def median(self) -> Tensor:
        """The squashed `loc`: a policy's deterministic action."""
        (loc, _, low, high), _, dtype = self._arguments()
        working = working_dtype(dtype, (loc, low, high))
        loc, low, high = (each.to(working) for each in together((self._broadcast(loc), low, high)))
        return ops.squash(loc, low, high).to(dtype)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "TanhNormal":
        new = blank(self, TanhNormal, _instance)
        new._normal, new._low, new._high = self._normal, self._low, self._high
        Distribution.__init__(new, self.low.expand(batch_shape).shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    def __repr__(self) -> str:
        names = ("loc", "scale", "low", "high")
        single = self._batch_shape.numel() == 1
        shown = [
            f"{name}: {getattr(self, name) if single else self._batch_shape}" for name in names
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        loc, spread, is_log = self._normal._held()
        normal = {"loc": loc, "log_scale" if is_log else "scale": spread}
        own = ("_normal", "_low", "_high", "_event_shape")
        return _pickling.state_of(self, {**normal, "low": self._low, "high": self._high}, own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _pickling.restore(self, "TanhNormal", state)
        self._normal = Normal(
            state["loc"], state.get("scale"), False, log_scale=state.get("log_scale")
        )
        self._low, self._high, self._event_shape = state["low"], state["high"], EMPTY

    def _assign(self, name: str, parameter: Tensor) -> None:
        self._normal = copy.copy(self._normal)  # `expand` shares it
        setattr(self._normal, name, parameter)
        self._fit_batch_shape()

    def _fit_batch_shape(self) -> None:
        shapes = {"loc and scale": self._normal._batch_shape, "the batch": self._batch_shape}
        self._batch_shape = common_shape(**shapes, low=self._low.shape, high=self._high.shape)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.shape == self._batch_shape else tensor.expand(self._batch_shape)

    def _arguments(self, *value: Tensor) -> tuple[Sequence[Tensor], bool, torch.dtype]:
        """The ops' arguments, whether the spread is a log, and the dtype of their results."""
        loc, spread, is_log = self._normal._held()
        low, high, dtype = self._low, self._high, loc.dtype
        arguments = (*value, loc, spread, low, high)
        if dtype in FLOATS and {each.dtype for each in arguments} == {dtype}:
            return arguments, is_log, dtype
        batched = len(self._batch_shape) > 0
        dtype = result_dtype(
            *((each.dtype, each.dim() > 0) for each in value),
            *((each.dtype, batched) for each in (loc, spread)),
        )
        # Bounds in the result's dtype, so that rounding never takes a draw outside them.
        low, high = (floating("low and high", each, dtype).to(dtype) for each in (low, high))
        named = zip(("scale", "loc", "value"), (spread, loc, *value), strict=False)
        return (*reversed([floating(*each, dtype) for each in named]), low, high), is_log, dtype

    def _draw(
        self,
        op: Op,
        sample_shape: Sequence[int],
        generator: torch.Generator | None,
        event_dims: int,
        is_constant: bool,
    ) -> Sequence[Tensor]:
        if is_constant:
            self._normal._check_scale_for_sample()
        arguments, is_log, dtype = self._arguments()
        shape = as_shape("sample_shape", sample_shape) + self._batch_shape
        return op(arguments, is_log << 1, shape, dtype, event_dims, generator)

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError("The value argument to log_prob must be a Tensor")
        (given, _, _, low, high), _, _ = self._arguments(value)
        try:
            common_shape(value=value.shape, batch_shape=self._batch_shape)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        message = "value must lie between low and high"
        if not validate.holds((given >= low) & (given <= high), message):
            raise ValueError(f"Expected {message.replace(' must', ' to')} of {self!r}:\n{value}")

    def _log_prob(self, value: Tensor, event_dims: int) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        _, value = as_tensors(loc=self._low, value=value)
        check_same_device(value=value, loc=self._normal._loc)
        (value, *parameters), is_log, dtype = self._arguments(value)
        still, low, high = together(
            [each.detach().to(value.dtype) for each in (value, *parameters[2:])]
        )
        inward = torch.nextafter(still, torch.where(still == low, high, low)) - still
        # In the working dtype, so that a gradient that is summed over the bounds is rounded once.
        value = value.to(working_dtype(dtype, (value,)))
        value = value + torch.where((still == low) | (still == high), inward, 0)
        arguments = (value, *parameters)
        return ops.log_prob(arguments, is_log << 2, self._batch_shape, dtype, event_dims)[0]


TanhNormal._family = TanhNormal
