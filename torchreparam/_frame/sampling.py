"""The four sampling methods, for all that takes `noise=`."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from torchreparam._frame.arguments import EMPTY
from torchreparam._frame.noise import Noise

_Draw = TypeVar("_Draw", covariant=True)


class DrawRequest(NamedTuple):
    """A call of one of the four."""

    #: "sample" or "rsample", and whether the log-prob comes with the draw.
    method: str
    is_scored: bool
    sample_shape: Sequence[int]
    generator: torch.Generator | None
    noise: Noise = None
    path_only: bool = False

    @property
    def name(self) -> str:
        return f"{self.method}_and_log_prob" if self.is_scored else self.method

    def refuse_noise(self, family: type) -> None:
        if self.noise is not None:
            raise TypeError(
                f"{family.__name__} takes no noise=, as it does not draw from Normal noise"
            )


class _Draws(Protocol[_Draw]):
    def _drawn(self, asked: DrawRequest) -> tuple[_Draw, Any]:
        """The draw, and its log-prob or else None."""


class Sampling:
    """A mixin for a class that `_Draws`.

    It is no `Generic`: with that ahead of torch's classes, a subclass of both ours and Pyro's
    would have no order of bases.
    """

    def sample(
        self: _Draws[_Draw],
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        noise: Noise = None,
    ) -> _Draw:
        """A draw that carries no gradient."""
        return self._drawn(DrawRequest("sample", False, sample_shape, generator, noise))[0]

    def rsample(
        self: _Draws[_Draw],
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        noise: Noise = None,
    ) -> _Draw:
        """A draw through which the gradient reaches the parameters.

        Where the noise is Normal, `noise` may be its values, `"antithetic"` or `"sobol"`.
        """
        return self._drawn(DrawRequest("rsample", False, sample_shape, generator, noise))[0]

    def sample_and_log_prob(
        self: _Draws[_Draw],
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        noise: Noise = None,
    ) -> tuple[_Draw, Tensor]:
        """A constant draw, and its log-prob, which carries the score-function gradient."""
        return self._drawn(DrawRequest("sample", True, sample_shape, generator, noise))

    def rsample_and_log_prob(
        self: _Draws[_Draw],
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        path_only: bool = False,
        noise: Noise = None,
    ) -> tuple[_Draw, Tensor]:
        """`rsample` and its log-prob, which comes from the noise and not from the rounded draw.

        With `path_only`, the parameters inside the log-prob are constants, and the gradient reaches
        them through the draw alone (Roeder, Wu and Duvenaud 2017). The values are the same.
        """
        return self._drawn(DrawRequest("rsample", True, sample_shape, generator, noise, path_only))
