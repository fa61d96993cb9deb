"""A mixture of components of one family."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.overrides import is_tensor_like

from torchreparam._frame import pickling
from torchreparam._frame.arguments import (
    EMPTY,
    as_shape,
    broadcastable,
    check_same_device,
    common_shape,
    result_dtype,
)
from torchreparam._frame.elementwise import fuses
from torchreparam._frame.family import Family
from torchreparam._frame.lacking import Lacking, advising, attribute_of
from torchreparam._frame.protocol import blank, draw_then_score, overrides
from torchreparam._frame.sampling import DrawRequest
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import density_dtype, working_dtype
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.rows import mixture
from torchreparam.distributions._categorical import Categorical, filled_to, rows_of
from torchreparam.distributions._chosen_components import draw_chosen, draw_filling
from torchreparam.distributions._independent import without_independents
from torchreparam.distributions._normal import Normal
from torchreparam.distributions._truncated_normal import TruncatedNormal

_PARTS = ("mixture_distribution", "component_distribution")
_PICKLED = {name: f"_{name}" for name in (*_PARTS, "event_shape", "num_component", "event_ndims")}


class MixtureSameFamily(Family, td.MixtureSameFamily, Lacking, parameters=_PARTS):
    """A drop-in for `torch.distributions.MixtureSameFamily` that draws from one component.

    log p(value) = log Σ w(k) p(value | k)

    A weight of 0 counts as 0, whatever floor the Categorical's `logits` have. Normal components,
    alone or under `Independent`, are scored by the kernels.

    >>> components = Normal(torch.tensor([0.0, 14.0]), 1.0)
    >>> q = MixtureSameFamily(Categorical(torch.tensor([0.0, 1.0])), components)
    >>> q.log_prob(torch.tensor(0.0))
    tensor(-98.9189)
    """

    def __init__(
        self,
        mixture_distribution: td.Categorical,
        component_distribution: td.Distribution,
        validate_args: bool | None = None,
    ) -> None:
        batch_shape = _batch_shape_of(mixture_distribution, component_distribution)
        self._hold(mixture_distribution, component_distribution)
        self._start(batch_shape, component_distribution.event_shape, validate_args)

    @property
    def mean(self) -> Tensor:
        return self._averaged(attribute_of(self.component_distribution, "mean"))

    @property
    def variance(self) -> Tensor:
        """The mean of the components' variances, plus the variance of their means."""
        components = self.component_distribution
        means = self._counted(attribute_of(components, "mean"))[1]
        spreads = (means - self._pad(self._averaged(means))).square()
        return self._averaged(attribute_of(components, "variance") + spreads)

    def cdf(self, x: Tensor) -> Tensor:
        components = self.component_distribution
        return self._averaged(advising(components, "cdf", components.cdf, self._pad(x)))

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "MixtureSameFamily":
        new, shape = blank(self, MixtureSameFamily, _instance), torch.Size(batch_shape)
        components = self._component_distribution.expand(torch.Size((*shape, self._num_component)))
        new._hold(self._mixture_distribution.expand(shape), components)
        return self._expanded(new, shape, components.event_shape)

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """A draw that carries no gradient."""
        check_generator(generator)
        shape = as_shape("sample_shape", sample_shape) + self._batch_shape
        with torch.no_grad():  # which does not stop a forward-mode tangent
            index = draw_filling(self.mixture_distribution, shape, generator)
            return draw_chosen(self.component_distribution, index, generator).detach()

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """A constant draw, and its log-prob, which carries the score-function gradient."""
        return draw_then_score(self, DrawRequest("sample", True, sample_shape, generator))

    def log_prob(self, x: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(x)
        if not is_tensor_like(x):
            raise TypeError(f"x must be a Tensor, not {type(x).__name__}")
        log_probs, dtype = _scores(self.component_distribution, self._pad(x))
        weights = self.mixture_distribution
        rows = rows_of(weights)
        check_same_device(component_distribution=log_probs, mixture_distribution=rows.tensor)
        dtype = result_dtype((dtype, True), (rows.dtype or rows.tensor.dtype, True))
        shape = common_shape(x=log_probs.shape[:-1], batch=self._batch_shape)
        found = mixture.log_prob(log_probs.to(working_dtype(dtype, [rows.tensor])), rows)
        if isinstance(weights, Categorical):
            weights._unless_empty(found)
        return filled_to(shape, found.to(density_dtype(dtype, found)))

    def __getstate__(self) -> dict[str, Any]:
        return pickling.named_state(self, _PICKLED)

    def __setstate__(self, state: dict[str, Any]) -> None:
        pickling.restore_named(self, "MixtureSameFamily", state, _PICKLED)

    def _hold(self, weights: td.Categorical, components: td.Distribution) -> None:
        self._mixture_distribution, self._component_distribution = weights, components
        self._num_component = components.batch_shape[-1]
        self._event_ndims = len(components.event_shape)

    def _averaged(self, of_components: Tensor) -> Tensor:
        return torch.mul(*self._counted(of_components)).sum(-1 - self._event_ndims)

    def _counted(self, of_components: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and what they weigh. With no weight, an infinity or a NaN is 0."""
        probs = self.mixture_distribution.probs
        probs = probs.reshape(*probs.shape, *[1] * self._event_ndims)
        is_spared = (probs == 0) & ~of_components.isfinite()
        return probs, torch.where(is_spared, 0.0, of_components)

    def _validate_sample(self, value: Tensor) -> None:
        """torch asks that a value lie in the support of every component, and can't check none."""
        base, dims = without_independents(self.component_distribution, "log_prob")
        if isinstance(value, Tensor) and _is_truncated(base):
            inside = base._contains(self._pad(value))
            inside = inside.all(tuple(range(-dims, 0))) if dims else inside
            message = "value must lie between low and high of some component"
            if not validate.holds(inside.any(-1), message):
                raise ValueError(f"{message} of {self!r}:\n{value}")
        elif not (isinstance(value, Tensor) and value.numel() == 0):
            super()._validate_sample(value)

    def _shown(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _PARTS}

    def _validate_parameters(self) -> None:
        """Its parts have seen to their own."""


def _batch_shape_of(weights: Any, components: Any) -> torch.Size:
    """That of their mixture, if the two fit."""
    kinds = td.Categorical, td.Distribution
    for name, part, kind in zip(_PARTS, (weights, components), kinds, strict=True):
        if not isinstance(part, kind):
            raise ValueError(
                f"{name} must be an instance of torch.distributions.{kind.__name__}, not "
                f"{type(part).__name__}"
            )
    shape, count = components.batch_shape, weights._num_events
    if not shape or shape[-1] != count:
        raise ValueError(
            f"component_distribution's batch shape must end in the {count} classes of "
            f"mixture_distribution, but is {tuple(shape)}"
        )
    if not broadcastable(weights.batch_shape, shape[:-1]):
        raise ValueError(
            f"mixture_distribution's batch shape {tuple(weights.batch_shape)} does not broadcast "
            f"with {tuple(shape[:-1])}, which is component_distribution's but for its last size"
        )
    return common_shape(weights=weights.batch_shape, components=shape[:-1])


def _is_truncated(base: Any) -> bool:
    return isinstance(base, TruncatedNormal) and fuses(base, "log_prob")


def _scores(components: Any, value: Tensor) -> tuple[Tensor, torch.dtype]:
    """The components' log-probs, and their dtype. A Normal's have not yet been rounded to that."""
    base, dims = without_independents(components, "log_prob")
    if type(base) is td.Normal and not overrides(base, td.Normal, "log_prob"):
        validates = base._validate_args
        base = Normal._from_parts(*Normal._held_by_namesake(base), False)
        base._validate_args = validates
    if _is_truncated(base):  # Outside a component's bounds, its log-prob is -inf.
        arguments, forms, shape, dtype = base._with_value(value)
    elif isinstance(base, Normal) and fuses(base, "log_prob"):
        arguments, forms, shape, dtype = base._to_score(value)
    else:
        log_probs = components.log_prob(value)
        return log_probs, log_probs.dtype
    working = working_dtype(dtype, arguments)
    return base._ops.log_prob(arguments, forms, shape, working, dims)[0], dtype
