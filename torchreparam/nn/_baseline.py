"""A baseline with a memory."""

import numbers
from collections.abc import Callable

import torch
from torch import Tensor

from torchreparam.nn._rerun import read_once, refuse_rerun


class MovingAverage(torch.nn.Module):
    """A baseline for `reinforce`: the exponential moving average of earlier calls' mean costs.

    It never includes the cost that it is called with, and so is 0 at the first call. It stands
    still in `eval()`, and passes over a cost whose mean is not finite. Call it outside any
    checkpoint: a rerun would find another average, so it raises.

    >>> baseline = tr.nn.MovingAverage(decay=0.5)
    >>> [baseline(torch.tensor(cost)).item() for cost in (6.0, 3.0, 0.0)]
    [0.0, 6.0, 4.0]
    """

    decay: float
    average: Tensor
    #: The sum of the weights so far. Dividing by it keeps the first averages from leaning to 0.
    weight: Tensor
    #: Whether the last call moved the average. If so, a switch to `eval()` makes no rerun right.
    _has_moved = False

    def __init__(self, decay: float = 0.9) -> None:
        super().__init__()
        if not isinstance(decay, numbers.Real) or not 0 <= decay < 1:
            raise ValueError(f"decay must be a number in [0, 1), not {decay!r}")
        self.decay = float(decay)
        self.register_buffer("average", torch.zeros((), dtype=torch.float32))
        self.register_buffer("weight", torch.zeros((), dtype=torch.float32))

    def forward(self, cost: Tensor) -> Tensor:
        if not isinstance(cost, Tensor):
            raise TypeError(f"cost must be a Tensor, not {type(cost).__name__}")
        if self.training or self._has_moved:
            refuse_rerun()
        before = read_once(self.average) if self.training else self.average.clone()
        if self._has_moved != self.training and not torch.compiler.is_compiling():
            self._has_moved = self.training
        if self.training:
            mean = cost.detach().to(before.dtype).mean().to(before.device)
            weight = self.weight * self.decay + (1 - self.decay)
            average = torch.lerp(before, mean, (1 - self.decay) / weight)
            self.average.copy_(torch.where(mean.isfinite(), average, before))
            self.weight.copy_(torch.where(mean.isfinite(), weight, self.weight))
        return before

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "MovingAverage":
        """A model's cast to half precision passes it by: there, a step would round to nothing."""

        def at_least_float32(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.element_size() >= 4 else tensor.to(moved.device, torch.float32)

        return super()._apply(at_least_float32, recurse)

    def extra_repr(self) -> str:
        return f"decay={self.decay}"
