"""How a positive argument is made from a raw tensor, in plain torch. As csrc/math/form.h."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from torchreparam._ops.engine.clamping import clamped
from torchreparam._ops.engine.inputs import tensor_of, with_tensor
from torchreparam._ops.engine.left_out import MODERATE, Watched

#: A kind, then a factor and the two bounds of a clamp. A softplus's floor is its lower bound. It is
#: plain data, for it is pickled and handed to the kernels.
Form = tuple[int, float, float, float]
#: For each argument, its form or None. Those at the end that have none may be left out.
Forms = Sequence[Form | None]

EXP, SOFTPLUS = 2, 3
#: The raw tensor is the value's log.
LOG: Form = (1, 1.0, -math.inf, math.inf)
#: The raw tensor is a probability's logit. No other argument has this form: see `chance.py`.
LOGIT: Form = (4, 1.0, -math.inf, math.inf)
# Past this, softplus is the identity even in float64. Below minus this it is exp, and in
# float32 from half as far.
_SOFTPLUS_ENDS = 40


class Positive(NamedTuple):
    """A positive argument, as a formula takes it."""

    tensor: Tensor
    form: Form | None = None

    def detach(self) -> "Positive":
        return Positive(self.tensor.detach(), self.form)

    def value(self) -> Tensor:
        if self.form is None:
            return self.tensor
        kind, _, floor, _ = self.form
        if kind != SOFTPLUS:
            return self.log().exp()
        value = softplus(self.tensor, threshold=_SOFTPLUS_ENDS)
        return value + floor if floor else value

    def log(self) -> Tensor:
        """It is right where the value underflows."""
        raw = self.tensor
        if self.form is None:
            return raw.log()
        kind, factor, low, high = self.form
        if kind != SOFTPLUS:
            if low > -math.inf or high < math.inf:
                raw = clamped(raw, low, high)
            return raw if factor == 1 else raw * factor
        if low > 0:
            return self.value().log()
        is_exp = raw < -_SOFTPLUS_ENDS * raw.itemsize / 8
        return torch.where(
            is_exp, raw, Positive(raw.masked_fill(is_exp, 0), self.form).value().log()
        )

    def from_log(self, gradient: Tensor) -> Tensor:
        """The raw tensor's gradient, from that of the log. It is by hand, as is the next."""
        raw = self.tensor
        if self.form is None:
            return gradient / raw
        kind, factor, low, high = self.form
        if kind == SOFTPLUS:
            raw = raw if low > 0 else raw.clamp(min=-_SOFTPLUS_ENDS)  # from there down it is 1
            return gradient * (raw.sigmoid() / Positive(raw, self.form).value())
        if low > -math.inf or high < math.inf:
            gradient = gradient.masked_fill((raw < low) | (raw > high), 0)
        return gradient if factor == 1 else gradient * factor

    def from_value(self, gradient: Tensor) -> Tensor:
        if self.form is None:
            return gradient
        if self.form[0] == SOFTPLUS:
            return gradient * self.tensor.sigmoid()
        return self.from_log(gradient * self.value())

    def watched(self) -> list[Watched]:
        if self.form is None:
            return [(self.tensor, 1 / MODERATE, MODERATE)]
        return [(self.detach().log(), -math.log(MODERATE), math.log(MODERATE))]

    def divide(self, x: Tensor) -> Tensor:
        """`x / value`, also for a value that is out of the dtype's range."""
        if self.form is None:
            return x / self.tensor
        # Kept finite, so that 0 / value is 0. Past the cap, any other quotient's square overflows.
        cap = 709 if self.tensor.dtype == torch.float64 else 88
        inverse_root = (self.log() * -0.5).clamp(max=cap).exp()
        return x * inverse_root * inverse_root

    def standardize(self, value: Tensor, loc: Tensor) -> Tensor:
        """`(value - loc) / scale`, also where the difference alone overflows."""
        # Halving loses a subnormal's last bit, which can't matter beside a scale above 1.
        large = self.tensor.detach() > 1 if self.form is None else self.detach().log() > 0
        half = torch.add(self.tensor.new_ones(()), large, alpha=-0.5)
        return self.divide(value * half - loc * half) / half


def stopped(where: Tensor, *inputs: Any) -> list[Any]:
    """A formula's inputs, with no gradient from these elements."""
    pairs = [(each, tensor_of(each)) for each in inputs]
    return [with_tensor(each, torch.where(where, own.detach(), own)) for each, own in pairs]
