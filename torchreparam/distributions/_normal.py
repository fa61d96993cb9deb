"""The Normal distribution, and `torch.normal` with gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    FLOATS,
    as_shape,
    as_tensors,
    broadcastable,
    check_same_device,
    common_shape,
    floating,
    gradients_are_off,
    result_dtype,
)
from torchreparam._frame.fused import EMPTY, Draw, Fused
from torchreparam._frame.holding import broadcast, held_still, yield_to_module
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.protocol import blank, validate_value
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import together
from torchreparam._ops.engine.distributed import gathered, is_distributed
from torchreparam._ops.engine.elementwise import Spread, working_dtype
from torchreparam._ops.engine.saving import savable
from torchreparam._ops.formulas import normal as ops
from torchreparam._ops.formulas import normal_tails

_TorchNormal = torch.distributions.Normal


class Normal(Fused, _TorchNormal, Lacking):
    """A drop-in for `torch.distributions.Normal`, on fused kernels.

    log p(value) = -((value - loc) / scale)² / 2 - log(scale) - log(2π) / 2

    Give exactly one of `scale` and `log_scale`. A Normal holds the tensors that it was given and
    caches nothing made from them, so one that is built outside a training loop sees every
    optimizer step. Built with gradients off, it copies its `log_scale`.

    >>> log_std = torch.zeros(3, requires_grad=True)
    >>> q = Normal(torch.zeros(3), log_scale=log_std)
    >>> value, log_prob = q.rsample_and_log_prob((5,))
    >>> log_prob.sum().backward()
    >>> log_std.grad
    tensor([-5., -5., -5.])
    """

    _ops = ops
    # As they were given: not broadcast.
    _loc: Tensor
    _spread: Tensor
    _is_log = False
    # A subclass has its own `loc` or `scale`, or its own constraints.
    _own_parameters = False
    _own_constraints = False

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float | None = None,
        validate_args: bool | None = None,
        *,
        log_scale: Tensor | float | None = None,
    ) -> None:
        spread = scale if log_scale is None else log_scale
        if spread is None or (scale is not None and log_scale is not None):
            raise ValueError("Either `scale` or `log_scale` must be specified, but not both.")
        name = "scale" if log_scale is None else "log_scale"
        if not (isinstance(loc, Tensor) and isinstance(spread, Tensor)):
            loc, spread = as_tensors(**{"loc": loc, name: spread})
        if not (loc.is_cpu and spread.is_cpu):
            check_same_device(**{"loc": loc, name: spread})
        shape = loc.shape
        if shape != spread.shape or torch.jit.is_tracing():
            shape = common_shape(**{"loc": shape, name: spread.shape})
        is_log = log_scale is not None
        if gradients_are_off():
            loc = held_still(loc, False, loc.shape != shape)
            spread = held_still(spread, is_log, spread.shape != shape)
        self._hold(loc, spread, is_log, shape)
        self._batch_shape, self._event_shape = shape, EMPTY
        if validate_args is not None:
            self._validate_args = validate_args
        if self._own_constraints:
            Distribution.__init__(self, shape, validate_args=validate_args)
            return
        if self._validate_args:
            self._validate_parameters()
        super(Distribution, self).__init__()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._own_parameters = cls.loc is not Normal.loc or cls.scale is not Normal.scale
        cls._own_constraints = any(
            getattr(cls, name) is not getattr(Normal, name)
            for name in ("arg_constraints", "support", "_validate_sample")
        )
        yield_to_module(cls, "loc", "scale")

    @property
    def loc(self) -> Tensor:
        return self._broadcast(self._loc)

    @loc.setter
    def loc(self, loc: Tensor) -> None:
        (self._loc,) = as_tensors(loc=loc)
        self._fit_batch_shape(self._loc)

    @loc.deleter
    def loc(self) -> None:
        del self._loc

    @property
    def scale(self) -> Tensor:
        return self._broadcast(self._spread.exp() if self._is_log else self._spread)

    @scale.setter
    def scale(self, scale: Tensor) -> None:
        (self._spread,), self._is_log = as_tensors(scale=scale), False
        self._fit_batch_shape(self._spread)

    @scale.deleter
    def scale(self) -> None:
        del self._spread

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Normal":
        new = blank(self, Normal, _instance)
        shape = torch.Size(batch_shape)
        # torch's own `expand` says whether the shape fits, and what a size of -1 stands for.
        shape = self.loc.expand(shape).shape
        loc, spread, is_log = self._held()
        if gradients_are_off():
            loc, spread = held_still(loc, False, True), held_still(spread, is_log, True)
        new._hold(loc, spread, is_log, shape)
        Distribution.__init__(new, shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    def entropy(self) -> Tensor:
        return self._entropy(0)

    def cdf(self, value: Tensor) -> Tensor:
        """P(X ≤ value), with all its digits far into the lower tail."""
        if self._validate_args:
            self._validate_sample(value)
        return self._tail(normal_tails.cdf, value)

    def log_cdf(self, value: Tensor) -> Tensor:
        """log P(X ≤ value), which is finite long after `cdf` has underflowed."""
        if self._validate_args:
            self._validate_sample(value)
        return self._tail(normal_tails.log_cdf, value)

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile, for probabilities down to the smallest that the dtype holds."""
        return self._tail(normal_tails.icdf, value)

    def __repr__(self) -> str:
        loc, spread, is_log = self._held()
        shape = self._batch_shape
        shown = [
            f"{name}: {self._broadcast(each) if shape.numel() == 1 else shape}"
            for name, each in (("loc", loc), ("log_scale" if is_log else "scale", spread))
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self)  # a subclass may keep its parameters elsewhere, or have an event shape
        names = _state_names(self._is_log).items()
        arguments = {name: state[kept] for name, kept in names if kept in state}
        own = (
            "_loc",
            "_spread",
            "_is_log",
            *([] if state.get("_event_shape") else ["_event_shape"]),
        )
        return pickling.state_of(self, arguments, own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state and "format" not in state:  # a subclass's `__getstate__`
            vars(self).update(state)
            return
        is_log = "log_scale" in state
        own = {kept: state[name] for name, kept in _state_names(is_log).items() if name in state}
        vars(self).update(own, _is_log=is_log, _event_shape=EMPTY)
        pickling.restore(self, "Normal", state)

    def _held(self) -> tuple[Tensor, Tensor, bool]:
        """`loc`, then `scale` or `log_scale`, then whether it is the latter."""
        if not self._own_parameters:
            try:
                return self._loc, self._spread, self._is_log
            except AttributeError:
                pass  # a subclass that is an nn.Module takes its Parameters past our setters
        return self.loc, self.scale, False

    def _hold(self, loc: Tensor, spread: Tensor, is_log: bool, shape: torch.Size) -> None:
        if self._own_parameters:
            self.loc = loc.expand(shape)
            self.scale = (spread.exp() if is_log else spread).expand(shape)
        else:
            self._loc, self._spread, self._is_log = loc, spread, is_log

    def _shape(self) -> torch.Size:
        """Of one draw. Only a subclass can have an event shape."""
        return self._batch_shape + self._event_shape if self._event_shape else self._batch_shape

    def _broadcast(self, parameter: Tensor) -> Tensor:
        shape = self._shape() if hasattr(self, "_batch_shape") else parameter.shape
        return broadcast(parameter, shape)

    def _fit_batch_shape(self, assigned: Tensor) -> None:
        if not hasattr(self, "_batch_shape") or self._event_shape:
            return  # it is a subclass's to set
        try:
            self._batch_shape = common_shape(assigned=assigned.shape, batch=self._batch_shape)
        except RuntimeError:
            self._batch_shape = assigned.shape

    def _validate_parameters(self) -> None:
        loc, spread, is_log = self._held()
        name = "log_scale" if is_log else "scale"
        tensors = (floating("loc", loc, torch.float32), floating(name, spread, torch.float32))
        domain = validate.LOG_OF_POSITIVE if is_log else validate.POSITIVE
        message = "a Normal's loc must not be NaN, and its scale must be positive"
        if validate.all_inside(tensors, (validate.REAL, domain), message) or 0 in self._batch_shape:
            return
        if is_distributed(loc) or is_distributed(spread):  # torch's check can't read those
            raise ValueError(message)
        if is_log and not loc.isnan().any():
            raise ValueError(
                f"Expected parameter log_scale (Tensor of shape {tuple(spread.shape)}) of "
                f"distribution {self!r} to be neither NaN nor -inf, but found invalid values:\n"
                f"{spread}"
            )
        Distribution.__init__(
            self, self._batch_shape, validate_args=True
        )  # raises, in torch's words

    def _validate_sample(self, value: Tensor) -> None:
        """One native pass where all is well. Otherwise torch's own check, for its messages."""
        if (
            self._own_constraints
            or self._event_shape
            or not (isinstance(value, Tensor) and value.dtype in FLOATS)
            or (self._batch_shape and not broadcastable(value.shape, self._batch_shape))
            or not validate.all_inside((value,), (validate.REAL,), "value must not be NaN")
        ):
            validate_value(self, value, super()._validate_sample)

    def _check_scale_for_sample(self) -> None:
        _, spread, is_log = self._held()
        if not is_log:
            validate.require_non_negative(
                floating("scale", spread, torch.float32), "sample expects all of scale to be >= 0.0"
            )

    def _to_draw(self, sample_shape: Sequence[int], is_constant: bool) -> Draw:
        if is_constant:
            self._check_scale_for_sample()
        loc, spread, is_log = self._held()
        shape, own = as_shape("sample_shape", sample_shape), self._shape()
        if own:
            shape += own
        dtype = loc.dtype
        if dtype != spread.dtype or dtype not in FLOATS:
            # torch's `sample` has the dtype of `loc`.
            counts = bool(self._batch_shape or not shape) and not is_constant
            dtype = result_dtype((dtype, True), (spread.dtype, counts))
            loc, spread = floating("loc", loc, dtype), floating("scale", spread, dtype)
        return (loc, spread), is_log << 1, shape, dtype

    def _log_prob(self, value: Tensor, event_dims: int) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        arguments, is_log, dtype = self._with_value(value)
        return ops.log_prob(arguments, is_log << 2, self._shape(), dtype, event_dims)[0]

    def _entropy(self, event_dims: int) -> Tensor:
        _, spread, is_log = self._held()
        dtype = result_dtype((spread.dtype, True))
        spread = floating("scale", spread, dtype)
        return ops.entropy((spread,), int(is_log), self._shape(), dtype, event_dims)[0]

    def _with_value(self, value: Tensor | float) -> tuple[tuple[Tensor, ...], bool, torch.dtype]:
        """The arguments of an op on `value`, whether the last is a log, and the result's dtype."""
        loc, spread, is_log = self._held()
        dtype = loc.dtype
        if not isinstance(value, Tensor):
            dtype = result_dtype((dtype, True), (spread.dtype, True))
            _, value = as_tensors(working_dtype(dtype, ()), loc=loc, value=value)
        elif dtype != value.dtype or dtype != spread.dtype or dtype not in FLOATS:
            batched, has_dims = len(self._batch_shape) > 0, value.dim() > 0
            dtype = result_dtype((value.dtype, has_dims), (dtype, batched))
            if value.dtype not in FLOATS and loc.dtype not in FLOATS:
                dtype = result_dtype((spread.dtype, True))
            dtype = result_dtype((dtype, batched or has_dims), (spread.dtype, batched))
        elif value.is_cpu and loc.is_cpu and spread.is_cpu:
            return (value, loc, spread), is_log, dtype
        check_same_device(value=value, loc=loc, scale=spread)
        named = (("value", value), ("loc", loc), ("scale", spread))
        return tuple(floating(name, each, dtype) for name, each in named), is_log, dtype

    def _tail(self, formula: normal_tails.Formula, value: Tensor) -> Tensor:
        arguments, is_log, dtype = self._with_value(value)
        working = normal_tails.precision(arguments)
        value, loc, spread = (each.to(working) for each in together(arguments))
        spread = savable(spread)
        return gathered(formula, value, self._broadcast(loc), Spread(spread, is_log)).to(dtype)


Normal._family = Normal


def _state_names(is_log: bool) -> dict[str, str]:
    return {"loc": "_loc", "log_scale" if is_log else "scale": "_spread"}


def normal(
    mean: Tensor | float,
    std: Tensor | float,
    size: Sequence[int] | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`torch.normal`, with gradients: `mean + std * noise`. `std` may be 0.

    The result has shape `size`, to which both must broadcast, or else their common shape.

    >>> mean = torch.tensor(12.0, requires_grad=True)
    >>> normal(mean, 42.0, (1000,)).sum().backward()
    >>> mean.grad
    tensor(1000.)
    """
    given = [each.dtype for each in (mean, std) if isinstance(each, Tensor)]
    dtype = result_dtype(*((each, position == 0) for position, each in enumerate(given)))
    mean, std = as_tensors(working_dtype(dtype, ()), mean=mean, std=std)
    check_same_device(mean=mean, std=std)
    shape = common_shape(mean=mean.shape, std=std.shape)
    if size is not None:
        own, shape = shape, as_shape("size", size)
        if common_shape(size=shape, **{"mean and std": own}) != shape:
            raise RuntimeError(f"mean and std {tuple(own)} don't broadcast to size {tuple(shape)}")
    mean, std = floating("mean", mean, dtype), floating("std", std, dtype)
    validate.require_non_negative(std, "normal expects all elements of std >= 0.0")
    return ops.rsample((mean, std), 0, shape, dtype, 0, generator)[0]
