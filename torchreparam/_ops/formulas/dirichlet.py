"""The Dirichlet, from the Gamma's ops.

Let A be the sum of the concentrations. Gamma draws of rate A have a sum that is independent of
their shares, and is a Gamma of concentration A and rate A. So each of the Dirichlet's results is a
sum of the Gammas', less that of their sum. With that rate, no large terms cancel.

The tensors are in the working dtype, and so are the results.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.domains import CONCENTRATION
from torchreparam._ops.engine.family_ops import FamilyOps
from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.engine.left_out import by_row
from torchreparam._ops.engine.validate import has_values, lies_within
from torchreparam._ops.formulas import concrete, gamma
from torchreparam._ops.formulas.elementary import (
    cancels_well,
    displacement,
    narrowest_scale,
    widest_stretch,
)
from torchreparam._ops.formulas.gamma_core import FOLLOW, relative_logs
from torchreparam._ops.formulas.stirling import Stirling

#: It has no elementwise ops of its own.
OPS = FamilyOps("dirichlet", None, {"concentration": CONCENTRATION}, gamma.LATENTS)
_GAMMA: Any = gamma.OPS


def randomness(given: Positive, shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    return relative_logs([given.detach()], shape, generator)


def logs_of_draw(given: Positive, randomness: Tensor) -> Tensor:
    def formula(given: Positive, t: Tensor) -> list[Tensor]:
        return [(log_mean(given, total_of(given.detach())) + t).log_softmax(-1)]

    (t,) = FOLLOW((given.tensor, randomness), (given.form,), randomness.shape, randomness.dtype)
    return by_row(formula, [given, t])[0]


def draw(logs: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`. Dividing by the sum takes off the rounding that all the logs of a row share."""
    total = logs.detach().exp().sum(-1, keepdim=True)
    return _GAMMA.rsample.op((logs.new_ones(()), total, logs), (), logs.shape, dtype)[0]


def log_prob_of_logs(given: Positive, logs: Tensor, value: Tensor | None = None) -> Tensor:
    """With `value`, the gradient goes through that, as torch's does, in the rows that lose no
    digits by it."""

    def formula(given: Positive, logs: Tensor, *value: Tensor) -> Tensor:
        total = total_of(given)
        off_simplex: Tensor | float = 0.0
        if value:
            is_led = cancels_well(1 / total.detach(), logs.dtype)
            logs = torch.where(is_led, concrete.behind(value[0], logs), logs)
            off_simplex = total * displacement(logs.exp().sum(-1, keepdim=True)) * is_led
        arguments = given.tensor, total, logs - log_mean(given, total)
        _, terms = _GAMMA.rsample_and_log_prob.op(arguments, (given.form,), (), logs.dtype, 1)
        return terms.unsqueeze(-1) - _log_prob_of_sum(total) + off_simplex

    return _by_row(formula, given, logs, *(() if value is None else (value,)))


def log_prob(given: Positive, value: Tensor, rounding: float) -> Tensor:
    """A value whose sum is within `rounding` of 1 is on the simplex."""

    def formula(given: Positive, value: Tensor) -> Tensor:
        total, excess = total_of(given), value.sum(-1, keepdim=True) - 1
        excess = torch.where(excess.abs() <= rounding, displacement(excess), excess)
        (terms,) = _GAMMA.log_prob(
            (value, given.tensor, total), (None, given.form), (), value.dtype, 1
        )
        return terms.unsqueeze(-1) - _log_prob_of_sum(total) + total * excess

    return _by_row(formula, given, value)


def needs_no_logs(given: Positive, value: Tensor) -> bool:
    """Whether a look shows that `log_prob` of this draw has the gradients of `log_prob_of_logs`."""
    if value.itemsize < given.tensor.itemsize or not has_values(value, given.tensor):
        return False
    dtype, total = given.tensor.dtype, total_of(given.detach())
    return lies_within(value, 1 / widest_stretch(dtype), 1) and lies_within(
        total, 0, 1 / narrowest_scale(dtype)
    )


def entropy(given: Positive) -> Tensor:
    def formula(given: Positive) -> Tensor:
        total, (raw, form) = total_of(given), given
        (terms,) = _GAMMA.entropy((raw, total), (form,), (), raw.dtype, 1)
        (of_sum,) = _GAMMA.entropy((total, total), (), (), raw.dtype)
        mean_log = (Stirling(total, total.log()).slope() - 0.5) / total  # of the sum
        return terms.unsqueeze(-1) - of_sum - mean_log * (raw.shape[-1] - 1)

    return _by_row(formula, given)


def kl(p: Positive, q: Positive) -> Tensor:
    def formula(p: Positive, q: Positive) -> Tensor:
        totals, dtype = (total_of(p), total_of(q)), p.tensor.dtype
        arguments = p.tensor, totals[0], q.tensor, totals[1]
        (terms,) = _GAMMA.kl(arguments, (p.form, None, q.form), (), dtype, 1)
        (of_sums,) = _GAMMA.kl((totals[0], totals[0], totals[1], totals[1]), (), (), dtype)
        return terms.unsqueeze(-1) - of_sums

    return _by_row(formula, p, q)


def _by_row(formula: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Not a view, so that it can be edited in place."""
    return by_row(lambda *gated: [formula(*gated)], inputs)[0].squeeze(-1).clone()


def total_of(given: Positive) -> Tensor:
    return given.value().sum(-1, keepdim=True)


def log_mean(given: Positive, total: Tensor) -> Tensor:
    """A quotient has more digits than a difference of logs, but a form's value may underflow."""
    return (given.tensor / total).log() if given.form is None else given.log() - total.log()


def _log_prob_of_sum(total: Tensor) -> Tensor:
    return _GAMMA.log_prob((total.new_ones(()), total, total), (), (), total.dtype)[0]
