"""The four sampling methods, for all that takes `noise=`."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from torchreparam._frame.family import EMPTY
from torchreparam._frame.noise import Noise

_Draw = TypeVar("_Draw", covariant=True)


class _Draws(Protocol[_Draw]):
    """Both take the name of a method, `"sample"` or `"rsample"`, and then its arguments."""

    @property
    def _drawn(self) -> Callable[..., _Draw]: ...

    @property
    def _drawn_and_scored(self) -> Callable[..., tuple[_Draw, Tensor]]: ...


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
        return self._drawn("sample", sample_shape, generator, noise)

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
        return self._drawn("rsample", sample_shape, generator, noise)

    def sample_and_log_prob(
        self: _Draws[_Draw],
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        noise: Noise = None,
    ) -> tuple[_Draw, Tensor]:
        """A constant draw, and its log-prob, which carries the score-function gradient."""
        return self._drawn_and_scored("sample", sample_shape, generator, noise, False)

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
        return self._drawn_and_scored("rsample", sample_shape, generator, noise, path_only)
