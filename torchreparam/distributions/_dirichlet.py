"""The Dirichlet distribution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame import own_draws
from torchreparam._frame.arguments import (
    EMPTY,
    after_sample,
    check_same_device,
    common_shape,
    floating,
    result_dtype,
)
from torchreparam._frame.forms import Formed, unformed
from torchreparam._frame.kl import register
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.noise import has_derivative
from torchreparam._frame.parameters import Forms, Parameters
from torchreparam._frame.protocol import draw_then_score
from torchreparam._frame.row_values import check_value
from torchreparam._frame.sampling import DrawRequest, Sampling
from torchreparam._ops.engine.devices import density_dtype, working_dtype
from torchreparam._ops.engine.distributed import in_whole_rows
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.engine.saving import savable
from torchreparam._ops.formulas import concrete, dirichlet
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._ops.rows import dirichlet as ops
from torchreparam._runtime._torch_private import has_saved_tensor_hooks

# How far from 1 torch's check lets the sum of a value be.
_SIMPLEX_ROUNDING = 1e-6


class Dirichlet(Sampling, Parameters, td.Dirichlet, Lacking, ops=dirichlet.OPS):
    """A drop-in for `torch.distributions.Dirichlet`, which draws in log space.

    A draw is at least `finfo.tiny`. The `*_and_log_prob` methods take the log-prob from its log, so
    it is right where the draw underflows. So is `log_prob` of a draw that this distribution
    returned.

    >>> q = Dirichlet(torch.full((3,), 1e-6))
    >>> value = q.rsample()
    >>> value.sort().values, q.log_prob(value) > 1000
    (tensor([1.1755e-38, 1.1755e-38, 1.0000e+00]), tensor(True))
    """

    def __init__(self, concentration: Tensor | Formed, validate_args: bool | None = None) -> None:
        raw = unformed(concentration)[0]
        if not isinstance(raw, Tensor):
            raise ValueError(f"concentration must be a Tensor, not {type(raw).__name__}")
        if raw.dim() < 1:
            raise ValueError("`concentration` parameter must be at least one-dimensional.")
        self._build((concentration,), validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Any:
        return super().expand(torch.Size(batch_shape) + self._event_shape, _instance)

    def log_rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """The log of a draw, which does not underflow. A seed gives that of `rsample`'s."""
        given, dtype = _concentration(self)
        randomness = self._randomness(given, sample_shape, generator)
        return dirichlet.logs_of_draw(given, randomness).to(dtype, copy=True)

    def log_prob(self, value: Tensor) -> Tensor:
        own = self._own_log_prob(value) if own_draws.may_be_draw(value) else None
        # A branch would wait for a GPU, and a checkpoint's rerun might take the other one.
        if own is not None and value.is_cpu and not has_saved_tensor_hooks() and own[1]:
            return own[0]
        if self._validate_args:
            self._validate_sample(value)
        check_value(value)
        given, dtype = _concentration(self, value)
        check_same_device(value=value, concentration=given.tensor)
        shape = common_shape(value=value.shape, concentration=self._shape())
        if shape[-1] != self._event_shape[0]:
            raise RuntimeError(f"value must have {self._event_shape[0]} classes, not {shape[-1]}")
        wide = savable(in_whole_rows(value)).to(given.tensor.dtype)
        if wide.shape != shape or torch.jit.is_tracing():  # A trace may run on other shapes.
            wide = wide.expand(shape)
        found = _as_density(ops.log_prob(given, wide, _rounding(value, dtype)), dtype)
        return found if own is None else torch.where(own[1], own[0], found)

    def entropy(self) -> Tensor:
        given, dtype = _concentration(self)
        return _as_density(ops.entropy(given), dtype, self._batch_shape)

    def _start(
        self, batch_shape: torch.Size, event_shape: torch.Size, validate_args: bool | None
    ) -> None:
        super()._start(batch_shape[:-1], batch_shape[-1:], validate_args)

    def _expanded(self, new: Any, batch_shape: torch.Size, event_shape: torch.Size = EMPTY) -> Any:
        return super()._expanded(new, batch_shape[:-1], batch_shape[-1:])

    def _hold(
        self, tensors: Sequence[Tensor], forms: Forms, shape: torch.Size, validate_args: bool | None
    ) -> None:
        super()._hold(tensors, forms, shape, validate_args)
        self._renew_maker()

    def _renew_maker(self) -> None:
        vars(self)["_maker"] = set()

    def _validate_sample(self, value: Tensor) -> None:
        """No value in half precision could pass torch's check of its sum."""
        if isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4:
            rounding, value = _rounding(value, value.dtype), value.detach().float()
            total = value.sum(-1, keepdim=True)
            value = value / torch.where((total - 1).abs() <= rounding, total, 1.0)
        super()._validate_sample(value)

    def _randomness(
        self, given: Positive, sample_shape: Sequence[int], generator: torch.Generator | None
    ) -> Tensor:
        check_generator(generator)
        shape = after_sample(sample_shape, self._shape())
        return dirichlet.randomness(given, shape, generator)

    def _drawn(self, asked: DrawRequest) -> tuple[Tensor, Any]:
        asked.refuse_noise(type(self))
        if asked.is_scored and self._overrides(asked.method, "log_prob"):
            return draw_then_score(self, asked)
        given, dtype = _concentration(self)
        randomness = self._randomness(given, asked.sample_shape, asked.generator)
        if asked.path_only:
            logs = dirichlet.logs_of_draw(given, randomness)
            value = dirichlet.draw(logs, dtype)
            scores = [dirichlet.log_prob_of_logs(given.detach(), concrete.behind(value, logs))]
        else:
            is_pathwise = asked.method == "rsample"
            value, *scores = ops.draw(given, randomness, dtype, is_pathwise, asked.is_scored)
        tensors, forms = self._held()
        if own_draws.can_remember(*tensors):
            own_draws.remember(value, self._maker, randomness, forms, tensors)
        return value, _as_density(scores[0], dtype) if scores else None

    def _own_log_prob(self, value: Tensor) -> tuple[Tensor, Tensor] | None:
        """If `value` may be a draw of this distribution: its log-prob from its logs, and whether it
        is one."""
        (tensors, forms), shape, (given, dtype) = self._held(), self._shape(), _concentration(self)
        fits = value.dtype == dtype and value.shape[max(value.dim() - len(shape), 0) :] == shape
        if not (fits and own_draws.can_remember(*tensors)):
            return None
        origin = own_draws.origin_of(value, self._maker, forms, tensors)
        if not has_saved_tensor_hooks():
            if origin is None:
                return None
            if dirichlet.needs_no_logs(given, value):
                again, exact = ops.draw(given.detach(), origin.randomness, dtype, False, True)
                by_value = ops.log_prob(given, savable(value), _rounding(value, dtype))
                found = exact + displacement(by_value)
                return found, own_draws.is_unchanged(origin, value, again, tensors)
        # A checkpoint's rerun must save what its first run did, whether or not it finds the record.
        blank = given.tensor.new_zeros(value.shape) if origin is None else origin.randomness
        is_live = has_derivative(value)
        logs = dirichlet.logs_of_draw(given if is_live else given.detach(), blank)
        is_led = is_live and value.itemsize > 2  # Half precision would lose the gradient.
        found = _as_density(
            dirichlet.log_prob_of_logs(given, logs, value if is_led else None), dtype
        )
        if origin is None:
            return found, value.new_zeros((), dtype=torch.bool)
        again = dirichlet.draw(logs.detach(), dtype)
        return found, own_draws.is_unchanged(origin, value, again, tensors)


def _concentration(own: td.Dirichlet, *others: Tensor) -> tuple[Positive, torch.dtype]:
    """Of ours or of torch's, in the working dtype beside these tensors; and the results' dtype."""
    (raw,), (form,) = own._held() if isinstance(own, Dirichlet) else ([own.concentration], [None])
    dtype = result_dtype(*((each.dtype, True) for each in (raw, *others)))
    if raw.shape[-1:] != own.event_shape:  # It was assigned, and broadcasts over the classes.
        raw = raw.expand(*raw.shape[:-1], *own.event_shape)
    raw = in_whole_rows(floating("concentration", raw, dtype))
    working = working_dtype(dtype, ())
    return Positive(savable(raw) if raw.dtype == working else raw.to(working), form), dtype


def _rounding(value: Tensor, dtype: torch.dtype) -> float:
    """How far a draw's sum may be from 1. In float16, the floor of each class counts."""
    own = torch.finfo(value.dtype if value.is_floating_point() else dtype)
    floors = own.tiny * value.shape[-1] if own.dtype == "float16" and value.dim() else 0
    return min(8 * own.eps, max(own.eps, _SIMPLEX_ROUNDING)) + floors


def _as_density(found: Tensor, dtype: torch.dtype, shape: Sequence[int] = ()) -> Tensor:
    """An op's result is no view, and nor is this, so that it can be edited in place."""
    if shape and found.shape != shape:
        found = found.expand(shape).clone()
    return found.to(density_dtype(dtype, found)).contiguous()


def _kl(p: td.Dirichlet, q: td.Dirichlet) -> Tensor:
    if p.event_shape != q.event_shape:
        raise RuntimeError(
            f"p and q must have as many classes, but they have {p.event_shape[0]} and "
            f"{q.event_shape[0]}"
        )
    shape = common_shape(p=p.batch_shape, q=q.batch_shape)
    (first, p_dtype), (second, q_dtype) = _concentration(p), _concentration(q)
    check_same_device(p=first.tensor, q=second.tensor)
    dtype = torch.promote_types(p_dtype, q_dtype)
    working = working_dtype(dtype, ())
    pair = (Positive(each.tensor.to(working), each.form) for each in (first, second))
    return _as_density(ops.kl(*pair), dtype, shape)


register(Dirichlet, td.Dirichlet, _kl)
