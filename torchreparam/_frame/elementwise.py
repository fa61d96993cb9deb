"""The methods of every elementwise family, on its ops."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchreparam._frame import own_draws
from torchreparam._frame.arguments import (
    EMPTY,
    FLOATS,
    after_sample,
    as_tensors,
    broadcastable,
    check_same_device,
    floating,
    result_dtype,
)
from torchreparam._frame.lacking import lacks
from torchreparam._frame.noise import chosen_noise, has_derivative
from torchreparam._frame.parameters import Forms, Held, Parameters
from torchreparam._frame.protocol import draw_then_score
from torchreparam._frame.sampling import DrawRequest, Sampling
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import widest_dtype, working_dtype
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.elementwise import Op, as_inputs
from torchreparam._ops.engine.left_out import by_element
from torchreparam._ops.engine.saving import copy_of
from torchreparam._ops.engine.shards import shard_by_shard
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._ops.formulas.normal import OPS as NORMAL_OPS
from torchreparam._runtime._torch_private import has_saved_tensor_hooks

#: What an op takes: its arguments, their forms, and the results' shape and dtype.
Arguments = tuple[Sequence[Tensor], Forms, torch.Size, torch.dtype]


class Elementwise(Sampling, Parameters):
    """The private methods take the number of event dimensions to sum inside the kernel."""

    #: torch's `sample` has the dtype of the first parameter, whatever the others have.
    _samples_as_first: ClassVar[bool] = False
    #: A Joint gives the kernels a member of torch's own class too, so it has their stream.
    _draws_for_namesake: ClassVar[bool] = False

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob(value, 0)

    def entropy(self) -> Tensor:
        return super().entropy() if self._ops.entropy is None else self._entropy(0)

    def _drawn(self, asked: DrawRequest) -> tuple[Tensor, Any]:
        if asked.method == "rsample" and self._ops.rsample is None:
            raise NotImplementedError(lacks(type(self), asked.name))
        if asked.is_scored:
            op = self._op_for(asked)
            return draw_then_score(self, asked) if op is None else self._draw(op, asked, 0)
        if asked.method == "rsample":
            return self._draw(self._ops.rsample, asked, 0)
        with torch.no_grad():
            return self._draw(self._ops.sample, asked, 0)

    def _op_for(self, asked: DrawRequest) -> Op | None:
        """The op that draws and scores at once, if one may stand for the two calls."""
        if self._overrides(asked.method, "log_prob"):
            return None
        return self._ops.drawing(asked.method, asked.is_scored, asked.path_only)

    def _draw(self, op: Op, asked: DrawRequest, event_dims: int) -> tuple[Tensor, Any]:
        method, is_scored, sample_shape, generator, noise, _ = asked
        is_constant = method == "sample"
        arguments, forms, shape, dtype = self._to_draw(sample_shape, is_constant)
        remembers = self._maker is not None and own_draws.can_remember(*arguments)
        randomness = None
        if noise is not None:
            if not self._ops.takes_noise:
                asked.refuse_noise(type(self))
            working = working_dtype(dtype, arguments)
            (randomness,) = chosen_noise(
                noise, torch.Size(sample_shape), [self._shape()], working, arguments, generator
            )
            randomness = randomness.detach() if is_constant else randomness
            if has_derivative(randomness):
                remembers = False  # a record would lead the log-prob's gradient past the noise
                if op is self._ops.path_only:  # It holds the noise still, so `loc` moves instead.
                    change, randomness = displacement(randomness), randomness.detach()
                    (loc,) = NORMAL_OPS.rsample(
                        arguments[:2], forms[:2], shape, working, 0, None, change
                    )
                    arguments = loc, *arguments[1:]
            remembers = remembers and own_draws.can_remember(randomness)
            if remembers and isinstance(noise, Tensor):
                randomness = copy_of(randomness)
        elif remembers:
            randomness = op.randomness(arguments, forms, shape, dtype, generator)
        outputs = op(arguments, forms, shape, dtype, event_dims, generator, randomness)
        # no_grad does not stop a forward-mode tangent.
        value = outputs[0].detach() if is_constant and not is_scored else outputs[0]
        if remembers and randomness is not None:
            own_draws.remember(value, self._maker, randomness, forms, arguments)
        return value, outputs[1] if is_scored else None

    def _to_draw(self, sample_shape: Sequence[int], is_constant: bool) -> Arguments:
        tensors, forms = self._held()
        if is_constant:
            self._check_for_sample(tensors, forms)
        shape = after_sample(sample_shape, self._shape())
        dtype = tensors[0].dtype
        for each in tensors:
            if each.dtype != dtype or dtype not in FLOATS:
                dtype = self._draw_dtype(tensors, shape, is_constant)
                return self._floating(tensors, dtype), forms, shape, dtype
        return tensors, forms, shape, dtype

    @classmethod
    def _check_for_sample(cls, tensors: Sequence[Tensor], forms: Forms, member: Any = None) -> None:
        """As torch's `sample` does, with validation off too."""
        for at, name in cls._ops.positives:
            if forms[at] is None:
                message = f"sample expects all of {name} to be >= 0.0"
                if member is not None:
                    message = f"member {member!r} has a negative {name}"
                tensor = floating(name, tensors[at], torch.float32)
                validate.require_inside(tensor, validate.NON_NEGATIVE, message)

    def _draw_dtype(
        self, tensors: Sequence[Tensor], shape: torch.Size, is_constant: bool
    ) -> torch.dtype:
        """As in torch, noise of the draw's shape in the first parameter's dtype is promoted."""
        promotes = bool(self._batch_shape or not shape) and not (
            is_constant and self._samples_as_first
        )
        first, *others = self._unbounded(tensors)
        return result_dtype((first.dtype, True), *((each.dtype, promotes) for each in others))

    def _unbounded(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(tensors, self._ops.parameters.values(), strict=True)
        return [tensor for tensor, domain in pairs if not domain.is_bound]

    def _floating(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The parameters, fit for an op whose results are in `dtype`."""
        fit = []
        for (name, domain), each in zip(self._ops.parameters.items(), tensors, strict=True):
            each = floating(name, each, dtype)
            fit.append(each.to(dtype) if domain.is_bound else each)
        return fit

    def _with_value(self, value: Tensor | float) -> Arguments:
        """What an op on `value` takes."""
        tensors, forms = self._held()
        if isinstance(value, Tensor):
            dtype = value.dtype
            for each in tensors:
                if each.dtype != dtype or not each.is_cpu:
                    break
            else:
                if value.is_cpu and dtype in FLOATS:
                    return (value, *tensors), (None, *forms), self._shape(), dtype
            batched, has_dims = len(self._batch_shape) > 0, value.dim() > 0
            for each in self._unbounded(tensors):  # as torch promotes, one step at a time
                if dtype in FLOATS or each.dtype in FLOATS:
                    dtype = result_dtype((dtype, has_dims), (each.dtype, batched))
                has_dims = has_dims or batched
            dtype = result_dtype((dtype, True))
        else:
            dtype = result_dtype(*((each.dtype, True) for each in self._unbounded(tensors)))
            _, value = as_tensors(working_dtype(dtype, ()), like=tensors[0], value=value)
        check_same_device(value=value, **dict(zip(self._names, tensors, strict=True)))
        arguments = floating("value", value, dtype), *self._floating(tensors, dtype)
        return arguments, (None, *forms), self._shape(), dtype

    def _validate_sample(self, value: Tensor) -> None:
        """One native pass where all is well. Otherwise torch's own check, for its messages."""
        if (
            self._own_constraints
            or self._event_shape
            or not (isinstance(value, Tensor) and value.dtype in FLOATS)
            or (self._batch_shape and not broadcastable(value.shape, self._batch_shape))
            or not validate.all_inside(
                (value,), (self._ops.value.check,), "value must lie in the support, and not be NaN"
            )
        ):
            super()._validate_sample(value)

    def _log_prob(self, value: Tensor, event_dims: int) -> Tensor:
        is_unknown = self._maker is None or not own_draws.may_be_draw(value)
        own = None if is_unknown else self._own_log_prob(value, event_dims)
        # A branch would wait for a GPU, and a checkpoint's rerun might take the other one.
        if own is not None and value.is_cpu and not has_saved_tensor_hooks() and own[1]:
            return own[0]
        (by_value,) = self._ops.log_prob(*self._to_score(value), event_dims)
        return by_value if own is None else torch.where(own[1], own[0], by_value)

    def _to_score(self, value: Tensor) -> Arguments:
        if self._validate_args:
            self._validate_sample(value)
        return self._with_value(value)

    def _own_log_prob(self, value: Tensor, event_dims: int) -> tuple[Tensor, Tensor] | None:
        """If `value` may be a draw of this distribution: its log-prob from its noise, and whether
        it is one."""
        arguments, forms, shape, dtype = self._to_draw(EMPTY, False)
        fits = value.dtype == dtype and value.shape[max(value.dim() - len(shape), 0) :] == shape
        if not (fits and own_draws.can_remember(*arguments)):
            return None
        op, given = self._rescoring(value, arguments)
        origin = own_draws.origin_of(value, self._maker, forms, arguments)
        randomness = None if origin is None else origin.randomness
        if randomness is not None and not randomness.is_floating_point():
            if kernels_for(*given, dims=value.dim()) is None:
                randomness = None  # a key is of no use to plain torch
            elif has_saved_tensor_hooks():  # what is saved must not depend on what was found
                randomness = op.noise_of(randomness, given, value.shape, dtype)
        if origin is not None and randomness is not None:
            again, log_prob = op(given, forms, value.shape, dtype, event_dims, None, randomness)
            return log_prob, own_draws.is_unchanged(origin, value, again, arguments)
        if not has_saved_tensor_hooks():
            return None
        blank = value.new_zeros(value.shape, dtype=working_dtype(dtype, given))
        _, log_prob = op(given, forms, value.shape, dtype, event_dims, None, blank)
        return log_prob, value.new_zeros((), dtype=torch.bool)

    def _rescoring(self, draw: Tensor, arguments: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
        """The op that gives a draw and its log-prob again, and that op's arguments."""
        if not has_derivative(draw):
            return self._ops.sample_and_log_prob, arguments
        # A gradient of the draw's own would cost a coarse parameter its digits.
        if any(
            each.itemsize < max(draw.itemsize, 4)
            for each in (draw, *arguments)
            if each.requires_grad
        ):
            return self._ops.rsample_and_log_prob, arguments
        return self._ops.own_log_prob, (*arguments, draw)

    def _entropy(self, event_dims: int) -> Tensor:
        op: Any = self._ops.entropy
        names, tensors, forms = self._ops.for_entropy(self._names, *self._held())
        dtype = result_dtype(*[(each.dtype, True) for each in tensors])
        arguments = [floating(*named, dtype) for named in zip(names, tensors, strict=True)]
        return op(arguments, forms, self._shape(), dtype, event_dims)[0]

    @classmethod
    def _held_by_namesake(cls, distribution: Any) -> Held:
        """The parameters of an instance of torch's class."""
        return [getattr(distribution, name) for name in cls._names], cls._forms

    @classmethod
    def _check_kl(cls, p: Sequence[Tensor], q: Sequence[Tensor]) -> None:
        """Raises if the parameters that the KL's op leaves out keep it from being the KL."""

    @classmethod
    def _as_kind_of(cls, own: Any, other: Any, shape: torch.Size) -> Any:
        """`own`, which is of this family, recast so that a KL rule takes it beside `other`. The KL
        will be summed over all of `shape`, which is that of a draw."""
        return own

    def _tail(
        self, formula: Op | Callable[..., Tensor], value: Tensor, validates: bool = True
    ) -> Tensor:
        """A cdf or the like, from an op or else a plain formula. It takes `value` and the
        parameters, in float64 wherever that exists, since a tail magnifies its argument's error."""
        if validates and self._validate_args:
            self._validate_sample(value)
        arguments, forms, shape, dtype = self._with_value(value)
        wide = widest_dtype(*arguments)
        if isinstance(formula, Op):
            return formula(arguments, forms, shape, wide)[0].to(dtype)
        domains = self._ops.log_prob.domains.values()
        value, first, *others = as_inputs(arguments, forms, domains, wide)
        return _gated(formula, value, self._broadcast(first), *others).to(dtype)

    def _statistic(self, formula: Callable[..., Tensor]) -> Tensor:
        """A mean or the like, from a plain formula of the parameters, as `_tail` runs one."""
        arguments, forms, _, dtype = self._to_draw(EMPTY, False)
        domains = self._ops.parameters.values()
        first, *others = as_inputs(arguments, forms, domains, widest_dtype(*arguments))
        return _gated(formula, self._broadcast(first), *others).to(dtype)


def _gated(formula: Callable[..., Tensor], *inputs: Any) -> Tensor:
    def gated(*given: Any) -> Tensor:
        return by_element(lambda *each: (formula(*each),), given)[0]

    return shard_by_shard(gated, *inputs)


def fuses(distribution: object, *methods: str) -> bool:
    """Whether these methods of the distribution are its kernels, with no override in between."""
    return isinstance(distribution, Elementwise) and not distribution._overrides(*methods)
