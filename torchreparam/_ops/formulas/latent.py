"""The formulas that draw and score, for a family with latents. As csrc/math/families/latent.h."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.forms import stopped
from torchreparam._ops.formulas.elementary import displacement

Pair = tuple[Tensor, Tensor]


class FromLatents(ABC):
    """A family gives its law by a draw's *place*: one number, made from the latents, that says
    where the draw lies beside the parameters. `given` are the parameters and then the latents."""

    #: How many parameters there are.
    count: int

    @abstractmethod
    def place(self, *latents: Tensor) -> Tensor: ...

    @abstractmethod
    def value(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def density(self, place: Tensor, parameters: Sequence[Any]) -> Tensor:
        """The log-prob of the value at this place."""

    @abstractmethod
    def moved(self, place: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
        """The place of the same value beside parameters that differ in their derivatives alone."""

    @abstractmethod
    def nudged(self, place: Tensor, parameters: Sequence[Any], change: Tensor) -> Tensor:
        """The place of the value plus `change`, which is 0. The first two are constants."""

    @abstractmethod
    def passes(self, place: Tensor, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """Whether the value can carry the log-prob's gradient. The first two are constants."""

    def rsample(self, *given: Any, dtype: torch.dtype) -> tuple[Tensor]:
        return (self.value(*self._split(given), dtype),)

    def rsample_and_log_prob(self, *given: Any, dtype: torch.dtype) -> Pair:
        place, parameters = self._split(given)
        return self.value(place, parameters, dtype), self.density(place, parameters)

    def sample_and_log_prob(self, *given: Any, dtype: torch.dtype) -> Pair:
        (place, still), parameters = self._constants(given), given[: self.count]
        log_prob = self.density(self.moved(place, still, parameters), parameters)
        return self.value(place, still, dtype), log_prob

    def path_only(self, *given: Any, dtype: torch.dtype) -> Pair:
        constant, still = self._constants(given)
        place, parameters = self._split(stopped(self.passes(constant, still, dtype), *given))
        log_prob = self.density(self.moved(place, parameters, still), still)
        return self.value(*self._split(given), dtype), log_prob

    def through_draw(self, *given: Any, dtype: torch.dtype) -> tuple[Tensor]:
        place, still = self._constants(given[:-1])
        passes = self.passes(place, still, dtype)
        log_prob = self.density(self._through(passes, place, still, given[-1]), still)
        return (torch.where(passes, displacement(log_prob), 0.0),)

    def _through(self, passes: Tensor, place: Tensor, still: Any, value: Tensor) -> Tensor:
        """Where it does not pass, `nudged` may give NaN."""
        nudged = self.nudged(place, still, torch.where(passes, displacement(value), 0.0))
        return torch.where(passes, nudged, place)

    def _split(self, given: Sequence[Any]) -> tuple[Tensor, Sequence[Any]]:
        return self.place(*given[self.count :]), given[: self.count]

    def _constants(self, given: Sequence[Any]) -> tuple[Tensor, Sequence[Any]]:
        return self._split([each.detach() for each in given])


class Saturating(FromLatents):
    """One whose draws can underflow, and which therefore knows its own."""

    @abstractmethod
    def cancels(self, parameters: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """Whether the gradients through the value and past it keep the digits of their sum."""

    def own_log_prob(self, *given: Any, dtype: torch.dtype) -> Pair:
        (constant, still), (place, parameters) = (
            self._constants(given[:-1]),
            self._split(given[:-1]),
        )
        passes = self.passes(constant, still, dtype) & self.cancels(still, dtype)
        through = self.moved(self._through(passes, constant, still, given[-1]), still, parameters)
        log_prob = self.density(torch.where(passes, through, place), parameters)
        return self.value(constant, still, dtype), log_prob
