"""The methods that distributions on elementwise kernels have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchreparam._frame import own_draws
from torchreparam._frame.protocol import draw_then_score, overrides
from torchreparam._ops.engine.elementwise import Op
from torchreparam._runtime._torch_private import has_saved_tensor_hooks

EMPTY = torch.Size()

#: What a drawing op takes: its arguments, their `logs`, and the draw's shape and dtype.
Draw = tuple[Sequence[Tensor], int, torch.Size, torch.dtype]


class Fused:
    """A mixin. The private methods take the number of event dimensions to sum inside the kernel."""

    #: The class whose methods the kernels stand for, and the module that holds its ops.
    _family: ClassVar[type]
    _ops: Any
    #: Set by a family whose draws can saturate: what stands for its parameters in their records.
    _maker: object = None

    def sample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """A draw that carries no gradient."""
        with torch.no_grad():
            return self._draw(self._ops.rsample, sample_shape, generator, 0, True)[0]

    def rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """A draw through which the gradient reaches the parameters."""
        return self._draw(self._ops.rsample, sample_shape, generator, 0, False)[0]

    def sample_and_log_prob(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """A constant draw, and its log-prob, which carries the score-function gradient."""
        if overrides(self, self._family, "sample", "log_prob"):
            return draw_then_score(self, "sample", sample_shape, generator)
        return self._draw_and_score("sample", sample_shape, generator, False, 0)

    def rsample_and_log_prob(
        self,
        sample_shape: Sequence[int] = EMPTY,
        *,
        generator: torch.Generator | None = None,
        path_only: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """`rsample` and its log-prob, which comes from the noise and not from the rounded draw.

        With `path_only`, the parameters inside the log-prob are constants, and the gradient reaches
        them through the draw alone (Roeder, Wu and Duvenaud 2017). The values are the same.
        """
        if overrides(self, self._family, "rsample", "log_prob"):
            return draw_then_score(self, "rsample", sample_shape, generator, path_only)
        return self._draw_and_score("rsample", sample_shape, generator, path_only, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob(value, 0)

    def _draw_and_score(
        self,
        method: str,
        sample_shape: Sequence[int],
        generator: torch.Generator | None,
        path_only: bool,
        event_dims: int,
    ) -> tuple[Tensor, Tensor]:
        op = drawing_op(self._ops, method, path_only)
        value, log_prob = self._draw(op, sample_shape, generator, event_dims, method == "sample")
        return value, log_prob

    def _draw(
        self,
        op: Op,
        sample_shape: Sequence[int],
        generator: torch.Generator | None,
        event_dims: int,
        is_constant: bool,
    ) -> Sequence[Tensor]:
        arguments, logs, shape, dtype = self._to_draw(sample_shape, is_constant)
        randomness = None
        if self._maker is not None and own_draws.can_remember(*arguments):
            randomness = op.randomness(arguments, shape, dtype, generator)
        outputs = op(arguments, logs, shape, dtype, event_dims, generator, randomness)
        if is_constant and len(outputs) == 1:
            outputs = [outputs[0].detach()]  # no_grad does not stop a forward-mode tangent
        if randomness is not None and outputs[0].numel() > 0:
            own_draws.remember(outputs[0], self._maker, randomness, logs, arguments)
        return outputs

    def _own_log_prob(self, value: Tensor, event_dims: int) -> tuple[Tensor, Tensor] | None:
        """If `value` may be a draw of this distribution: its log-prob from its noise, and whether
        it is one."""
        if not own_draws.can_remember(value):
            return None
        # A checkpoint's rerun may get a copy of the draw, and must save what its first run did.
        must_run = has_saved_tensor_hooks()
        if not (must_run or own_draws.is_remembered(value)):
            return None
        arguments, logs, shape, dtype = self._to_draw(EMPTY, False)
        fits = value.dtype == dtype and value.shape[max(value.dim() - len(shape), 0) :] == shape
        if not (fits and own_draws.can_remember(*arguments)):
            return None
        op, given = self._rescoring(value, arguments)
        blank = op.blank_randomness(given, value.shape, dtype)
        origin = own_draws.origin_of(value, self._maker, logs, arguments)
        if origin is None or origin.randomness.dtype != blank.dtype:  # of another back end
            if not must_run:
                return None
            _, log_prob = op(given, logs, value.shape, dtype, event_dims, None, blank)
            return log_prob, value.new_zeros((), dtype=torch.bool)
        again, log_prob = op(given, logs, value.shape, dtype, event_dims, None, origin.randomness)
        return log_prob, own_draws.is_unchanged(origin, value, again, arguments)

    def _to_draw(self, sample_shape: Sequence[int], is_constant: bool) -> Draw:
        raise NotImplementedError("a family says what it draws from")

    def _log_prob(self, value: Tensor, event_dims: int) -> Tensor:
        raise NotImplementedError("a family says how it scores a value")

    def _rescoring(self, draw: Tensor, arguments: Sequence[Tensor]) -> tuple[Op, Sequence[Tensor]]:
        """The op that gives a draw and its log-prob again, and that op's arguments."""
        method = "rsample" if draw.requires_grad else "sample"
        return drawing_op(self._ops, method, False), arguments


def drawing_op(ops: Any, method: str, path_only: bool) -> Op:
    """The op of `sample_and_log_prob` or `rsample_and_log_prob`."""
    if method == "sample":
        return ops.sample_and_log_prob
    return ops.path_only if path_only else ops.rsample_and_log_prob


def fuses(distribution: object, *methods: str) -> bool:
    """Whether these methods of the distribution are its kernels, with no override in between."""
    return isinstance(distribution, Fused) and not overrides(
        distribution, distribution._family, *methods
    )
