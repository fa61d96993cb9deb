"""A Normal cut off at two bounds."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from torchreparam._frame.bounded import Bounded
from torchreparam._frame.forms import Formed
from torchreparam._frame.intervals import between
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._ops.formulas import truncated_normal as formulas


class TruncatedNormal(Bounded, Lacking, ops=formulas.OPS):
    """A Normal, given that it lies between `low` and `high`. Either may be infinite.

    It is right however far the interval is from `loc`, and however narrow it is. A draw is the
    quantile of a uniform one, so it has a gradient to all four parameters.

    >>> q = TruncatedNormal(0.0, 1.0, low=20.0, high=25.0)
    >>> q.mean, q.stddev
    (tensor(20.0498), tensor(0.0496))
    """

    _has_finite_bounds = False

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float | Formed,
        validate_args: bool | None = None,
        *,
        low: Tensor | float = -math.inf,
        high: Tensor | float = math.inf,
    ) -> None:
        if not (validate_args is None or isinstance(validate_args, bool)):
            raise TypeError(
                f"validate_args must be a bool or None, not {type(validate_args).__name__}: give "
                "the bounds by name, as low= and high="
            )
        self._build_bounded((loc, scale, low, high), validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return between(*self._to_draw((), False)[0][2:])

    @property
    def mean(self) -> Tensor:
        return self._statistic(formulas.mean)

    @property
    def variance(self) -> Tensor:
        return self._statistic(formulas.variance)

    @property
    def stddev(self) -> Tensor:
        return self._statistic(formulas.stddev)

    @property
    def mode(self) -> Tensor:
        """`loc`, or else the bound that is nearest to it."""
        return self._statistic(formulas.mode)

    @property
    def deterministic_sample(self) -> Tensor:
        """The `mode`, under the name that TorchRL looks for."""
        return self.mode

    def cdf(self, value: Tensor) -> Tensor:
        """P(X ≤ value), with all its digits close to `low`."""
        return self._tail(formulas.share_below, value)

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile. Those of 0 and 1 are the bounds."""
        return self._tail(formulas.quantile, value, validates=False)

    def _floating(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The bounds are those of the draws, whatever dtype a value has."""
        own = self._draw_dtype(tensors, self._batch_shape, False)
        return super()._floating(super()._floating(tensors, own), dtype)


register_family(TruncatedNormal)
