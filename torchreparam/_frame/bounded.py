"""What the families with the parameters `loc`, `scale`, `low` and `high` share."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchreparam._frame.arguments import as_tensors, common_shape, floating, result_dtype
from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.holding import held_still
from torchreparam._frame.parameters import Forms
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.saving import gradients_are_off

_LARGEST = torch.finfo(torch.float32).max


class Bounded(Elementwise):
    """The bounds are numbers, tensors or NumPy arrays, and have no say in a result's dtype."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    has_rsample = True
    _has_finite_bounds: ClassVar[bool]

    def _build_bounded(
        self, given: Sequence[Any], validate_args: bool | None, forms: Forms = (None, None)
    ) -> None:
        loc, scale, low, high = given
        if not (isinstance(loc, Tensor) and isinstance(scale, Tensor)):
            (loc, scale), forms = self._as_tensors((loc, scale), forms)
        are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
        if are_numbers and not self._are_in_order(low, high):
            raise ValueError(f"{self._order()}, but got low={low} and high={high}")
        dtype = loc.dtype
        if are_numbers and dtype in (torch.float32, torch.float64) and dtype == scale.dtype:
            if dtype == torch.float32 and any(_LARGEST < abs(x) < math.inf for x in (low, high)):
                raise ValueError(f"low={low} and high={high} must be in the range of {dtype}")
            bounds = [loc.new_full((), low), loc.new_full((), high)]
        else:
            dtype = result_dtype((dtype, True), (scale.dtype, True))
            low, high = (
                torch.tensor(each.copy(), dtype=dtype, device=loc.device)
                if isinstance(each, np.ndarray)
                else each
                for each in (low, high)
            )
            _, *bounds = as_tensors(dtype, loc=loc, low=low, high=high)
            if gradients_are_off():
                bounds = [held_still(each, True, True) for each in bounds]
        self._build((loc, scale, *bounds), validate_args, (*forms, None, None))

    def _draw_dtype(
        self, tensors: Sequence[Tensor], shape: torch.Size, is_constant: bool
    ) -> torch.dtype:
        return result_dtype(*((each.dtype, True) for each in tensors[:2]))

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        tensors, _ = self._held()
        dtype = self._draw_dtype(tensors, self._batch_shape, False)
        low, high = (floating("low and high", each, dtype).detach() for each in tensors[2:])
        if not validate.holds(self._are_in_order(low, high), self._order()):
            raise ValueError(f"{self._order()} in {dtype}, but got low={low} and high={high}")

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError("The value argument to log_prob must be a Tensor")
        try:
            common_shape(value=value.shape, batch_shape=self._batch_shape)
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        message = "value must lie between low and high"
        if not validate.holds(self._contains(value), message):
            raise ValueError(f"Expected {message.replace(' must', ' to')} of {self!r}:\n{value}")

    def _contains(self, value: Tensor) -> Tensor:
        """By the bounds as `log_prob` has them."""
        (given, _, _, low, high), _, _, _ = self._with_value(value)
        return (given >= low) & (given <= high)

    @classmethod
    def _are_in_order(cls, low: Any, high: Any) -> Any:
        return (low < high) & (high - low < math.inf) if cls._has_finite_bounds else low < high

    @classmethod
    def _order(cls) -> str:
        kind = "finite" if cls._has_finite_bounds else "numbers or infinities"
        return f"low and high must be {kind}, with low < high"
