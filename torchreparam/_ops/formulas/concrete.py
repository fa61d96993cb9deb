"""The density of the Concrete distribution, from the logs of a value.

Maddison, Mnih and Teh, "The Concrete distribution" (2017), give it for K classes as
(K - 1)! τ^(K - 1) Π softmax(logits - τ log value) / value. With masked classes, it is that of the
others, on their face of the simplex.
"""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.portable import lgamma_of_count
from torchreparam._ops.formulas.elementary import displacement, passes_through_draw
from torchreparam._ops.rows.row import Rows


def log_density(
    logits: Tensor, temperature: Tensor, given: Tensor, is_log: bool, of_logs: bool
) -> Tensor:
    """`given` is the value, or with `is_log` its log. With `of_logs`, the density is the log's.

    They share a dtype, and the temperature's last size is 1.
    """

    def formula(rows: Rows, temperature: Tensor, given: Tensor) -> list[Tensor]:
        is_masked = rows.tensor == -math.inf
        is_off_face = (is_masked & (given > (-math.inf if is_log else 0))).any(-1, keepdim=True)
        logs = given.masked_fill(is_masked, 0) if is_log else given.masked_fill(is_masked, 1).log()
        scores = (rows.relative(given.dtype) - temperature * logs).log_softmax(-1)
        terms = scores.masked_fill(is_masked, 0) - (0 if of_logs else logs)
        count = (~is_masked).sum(-1, keepdim=True).to(given.dtype)
        constant = lgamma_of_count(count, logs.shape[-1]) + (count - 1) * temperature.log()
        total = terms.sum(-1, keepdim=True) + constant
        return [total.masked_fill(is_off_face, -math.inf)]

    return by_row(formula, [Rows(logits, True), temperature, given])[0].squeeze(-1)


def behind(value: Tensor, logs: Tensor) -> Tensor:
    """The logs of a draw, with their gradient led through the draw wherever that can carry it."""
    passes = passes_through_draw(value.detach(), value.dtype)
    by_value = displacement(value.masked_fill(~passes, 1).to(logs.dtype).log())
    return torch.where(passes, logs.detach() + by_value, logs)
