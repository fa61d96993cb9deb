"""A Normal squashed between two bounds."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    FLOATS,
    as_shape,
    as_tensors,
    check_same_device,
    common_shape,
    floating,
    gradients_are_off,
    result_dtype,
)
from torchreparam._frame.fused import EMPTY, Draw, Fused
from torchreparam._frame.holding import broadcast, held_still, yield_to_module
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.protocol import blank
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import together
from torchreparam._ops.engine.elementwise import Op, working_dtype
from torchreparam._ops.engine.left_out import by_element
from torchreparam._ops.formulas import tanh_normal as ops
from torchreparam._ops.formulas.normal import displacement
from torchreparam._runtime._torch_private import has_saved_tensor_hooks
from torchreparam.distributions._normal import Normal


def _parameter(name: str, doc: str) -> Any:
    """Once it is deleted, a subclass that is an `nn.Module` may register its own."""
    is_bound = name in ("low", "high")

    def get(self: "TanhNormal") -> Tensor:
        if name in self._given_up:
            raise AttributeError(f"{name} was deleted")
        held = getattr(self, f"_{name}") if is_bound else getattr(self._normal, name)
        return broadcast(held, self._batch_shape)

    def assign(self: "TanhNormal", parameter: Tensor) -> None:
        self._normal = self._maker = copy.copy(self._normal)  # `expand` shares it
        setattr(self._normal, name, parameter)
        if name in self._given_up:
            self._given_up -= {name}
        self._fit_batch_shape()

    def delete(self: "TanhNormal") -> None:
        self._given_up |= {name}

    return property(get, None if is_bound else assign, delete, doc)


class TanhNormal(Fused, Lacking):
    """`low + (high - low) * (tanh(u) + 1) / 2` with `u` Normal, elementwise: a SAC policy.

    The `*_and_log_prob` methods take the log-prob from `u`, so it is finite, with the right
    gradient, however saturated the draw is. So does `log_prob` of a draw that this distribution
    returned. Any other value on a bound scores as the nearest one inside. `low` and `high` are
    numbers, tensors or NumPy arrays.

    >>> action, log_prob = TanhNormal(30.0, 1.0, low=0.0, high=2.0).rsample_and_log_prob()
    >>> action, log_prob.isfinite()
    (tensor(2.), tensor(True))
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    has_rsample = True
    _ops = ops
    _given_up: frozenset[str] = frozenset()
    _instead = {
        "mean": "estimate it from draws, or use `median` for a deterministic action",
        "mode": "use `median` for a deterministic action",
        "entropy": "estimate it as minus the mean log-prob of `rsample_and_log_prob`",
    }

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
        self._normal = self._maker = normal = Normal(loc, scale, validate_args, log_scale=log_scale)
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
            low, high = (
                torch.tensor(each.copy(), dtype=dtype, device=loc.device)
                if isinstance(each, np.ndarray)
                else each
                for each in (low, high)
            )
            _, self._low, self._high = as_tensors(dtype, loc=loc, low=low, high=high)
        self._batch_shape, self._event_shape = normal._batch_shape, EMPTY
        if validate_args is not None:
            self._validate_args = validate_args
        if not are_numbers:
            check_same_device(loc=loc, low=self._low, high=self._high)
            self._fit_batch_shape()
            if gradients_are_off():
                self._low, self._high = (held_still(x, True, True) for x in (self._low, self._high))
        if self._validate_args:
            width = floating("low and high", self._high - self._low, dtype)
            if not validate.holds((width > 0) & (width < math.inf), message):
                raise ValueError(f"{message} in {dtype}, but got low={low} and high={high}")
        super(Distribution, self).__init__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        yield_to_module(cls, "loc", "scale", "low", "high")

    loc = _parameter("loc", "The mean of `u`.")
    scale = _parameter("scale", "The standard deviation of `u`.")
    low = _parameter("low", "The lower bound.")
    high = _parameter("high", "The upper bound.")

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.interval(*self._held()[2:4])

    @property
    def median(self) -> Tensor:
        """The squashed `loc`: a policy's deterministic action."""
        (loc, _, low, high), _, dtype = self._arguments()
        working = working_dtype(dtype, (loc, low, high))
        loc, low, high = (
            each.to(working) for each in together((broadcast(loc, self._batch_shape), low, high))
        )
        return by_element(lambda *each: [ops.squash(*each)], [loc, low, high])[0].to(dtype)

    @property
    def deterministic_sample(self) -> Tensor:
        """The `median`, under the name that TorchRL looks for."""
        return self.median

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "TanhNormal":
        new = blank(self, TanhNormal, _instance)
        new._normal, new._maker = self._unsquashed(), self._maker
        new._low, new._high = self._held()[2:4]
        if gradients_are_off():
            new._normal = new._maker = new._normal.expand(new._normal.batch_shape)
            new._low, new._high = (held_still(x, True, True) for x in (new._low, new._high))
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
        own = ("_normal", "_maker", "_low", "_high", "_event_shape")
        return pickling.state_of(self, {**normal, "low": self._low, "high": self._high}, own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore(self, "TanhNormal", state)
        with torch.enable_grad():  # it was built long before it is loaded
            self._normal = self._maker = Normal(
                state["loc"], state.get("scale"), False, log_scale=state.get("log_scale")
            )
        self._low, self._high, self._event_shape = state["low"], state["high"], EMPTY

    def _held(self) -> tuple[Tensor, Tensor, Tensor, Tensor, bool]:
        """`loc`, `scale` or `log_scale`, the bounds, and whether the second is a log."""
        loc, spread, is_log = self._normal._held()
        if not self._given_up:
            return loc, spread, self._low, self._high, is_log
        held = {"loc": loc, "scale": spread, "low": self._low, "high": self._high}
        loc, spread, low, high = (
            getattr(self, name) if name in self._given_up else each for name, each in held.items()
        )
        return loc, spread, low, high, is_log and "scale" not in self._given_up

    def _unsquashed(self) -> Normal:
        """The distribution of `u`, whose batch shape broadcasts to this one's."""
        if not self._given_up:
            return self._normal
        loc, spread, _, _, is_log = self._held()
        return Normal(loc, None if is_log else spread, False, log_scale=spread if is_log else None)

    def _fit_batch_shape(self) -> None:
        shapes = {"loc and scale": self._normal._batch_shape, "the batch": self._batch_shape}
        self._batch_shape = common_shape(**shapes, low=self._low.shape, high=self._high.shape)

    def _arguments(self, *value: Tensor) -> tuple[Sequence[Tensor], bool, torch.dtype]:
        """The ops' arguments, whether the spread is a log, and the dtype of their results."""
        loc, spread, low, high, is_log = self._held()
        dtype = loc.dtype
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

    def _to_draw(self, sample_shape: Sequence[int], is_constant: bool) -> Draw:
        if is_constant:
            self._unsquashed()._check_scale_for_sample()
        arguments, is_log, dtype = self._arguments()
        shape = as_shape("sample_shape", sample_shape) + self._batch_shape
        return arguments, is_log << 1, shape, dtype

    def _rescoring(self, draw: Tensor, arguments: Sequence[Tensor]) -> tuple[Op, Sequence[Tensor]]:
        # The draw gets its own gradient too, as any value does. That would cost the parameters
        # their digits in half precision, and a bound that is learned its own near that bound.
        _, _, low, high = arguments
        if (
            draw.requires_grad
            and draw.itemsize >= 4
            and not (low.requires_grad or high.requires_grad)
        ):
            return ops.own_log_prob, (*arguments, draw)
        return super()._rescoring(draw, arguments)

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
        own = self._own_log_prob(value, event_dims)
        if own is None:
            return self._log_prob_of_value(value, event_dims)
        log_prob, is_right = own
        # A branch would wait for a GPU, and a checkpoint's rerun might take the other one.
        if value.is_cpu and not has_saved_tensor_hooks() and is_right:
            return log_prob
        return torch.where(is_right, log_prob, self._log_prob_of_value(value, event_dims))

    def _log_prob_of_value(self, value: Tensor, event_dims: int) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        loc, _, bound, _, _ = self._held()
        _, value = as_tensors(loc=bound, value=value)
        check_same_device(value=value, loc=loc)
        (value, *parameters), is_log, dtype = self._arguments(value)
        inside = _inside(*together([each.detach() for each in (value, *parameters[2:])]))
        # In the working dtype, so that a gradient that is summed over the bounds is rounded once.
        arguments = (inside + displacement(value.to(working_dtype(dtype, (value,)))), *parameters)
        return ops.log_prob(arguments, is_log << 2, self._batch_shape, dtype, event_dims)[0]


TanhNormal._family = TanhNormal


def _inside(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A value on a bound becomes the nearest one inside, and so does one that a rescaling from
    [-1, 1] has left a few roundings outside."""
    limits = torch.finfo(value.dtype)
    roundings = 4 * max(limits.eps, torch.finfo(low.dtype).eps)
    slack = torch.maximum(low.abs(), high.abs()) * roundings
    low, high = low.to(value.dtype), high.to(value.dtype)
    # ONNX has no `nextafter`. A step of just over half an ulp rounds to the same neighbour.
    step, least = limits.eps / 2 * (1 + limits.eps), limits.tiny * limits.eps
    first, last = low + (low.abs() * step + least), high - (high.abs() * step + least)
    nearest = torch.minimum(torch.maximum(value, first), last)
    return torch.where((nearest - value).abs() <= slack, nearest, value)
