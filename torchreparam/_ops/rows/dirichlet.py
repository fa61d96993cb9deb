"""The Dirichlet's ops: a node of csrc/ops/rows/dirichlet.h where that serves, or else the formula.

The tensors are in the working dtype. A density is in that too, and is a tensor of its own.
"""

import math

import torch
from torch import Tensor

from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.fallback import FORMULAS
from torchreparam._ops.engine.forms import Form, Forms, Positive
from torchreparam._ops.formulas import dirichlet


def draw(
    given: Positive, randomness: Tensor, dtype: torch.dtype, is_pathwise: bool, is_scored: bool
) -> list[Tensor]:
    """The draw in `dtype`, and then its log-prob if it `is_scored`."""
    kernels = kernels_for(given.tensor, randomness, part="gamma")
    if kernels is None:
        return _draw_by_formula(given, randomness, dtype, is_pathwise, is_scored)
    still = given.detach()
    total = dirichlet.total_of(still)
    log_mean = dirichlet.log_mean(still, total)
    return kernels.dirichlet_draw(
        (*given, total), log_mean, randomness, dtype, is_pathwise, is_scored
    )


def log_prob(given: Positive, value: Tensor, rounding: float) -> Tensor:
    """`value` has the whole shape."""
    kernels = kernels_for(given.tensor, value, part="gamma")
    if kernels is None:
        return dirichlet.log_prob(given, value, rounding)
    return kernels.dirichlet_log_prob(_with_total(given), value, rounding)


def entropy(given: Positive) -> Tensor:
    """On the kernels it is by the KL to the flat density. The two terms have one sign."""
    raw = given.tensor
    if kernels_for(raw, part="gamma") is None or raw.shape[-1] == 0:
        return dirichlet.entropy(given)
    return 0 - math.lgamma(raw.shape[-1]) - kl(given, Positive(raw.new_ones(raw.shape[-1])))


def kl(p: Positive, q: Positive) -> Tensor:
    kernels = kernels_for(p.tensor, q.tensor, part="gamma")
    if kernels is None:
        return dirichlet.kl(p, q)
    return kernels.dirichlet_kl(_with_total(p), _with_total(q))


def _with_total(given: Positive) -> tuple[Tensor, Form | None, Tensor]:
    return *given, dirichlet.total_of(given.detach())


def _draw_by_formula(
    given: Positive, randomness: Tensor, dtype: torch.dtype, is_pathwise: bool, is_scored: bool
) -> list[Tensor]:
    logs = dirichlet.logs_of_draw(given if is_pathwise else given.detach(), randomness)
    value = dirichlet.draw(logs, dtype)
    return [value, dirichlet.log_prob_of_logs(given, logs)] if is_scored else [value]


def _outputs_of_node(
    forms: Forms,
    randomness: Tensor,
    dtype: torch.dtype,
    is_pathwise: bool,
    is_scored: bool,
    raw: Tensor,
) -> list[Tensor]:
    found = _draw_by_formula(Positive(raw, *forms), randomness, dtype, is_pathwise, is_scored)
    return found if is_pathwise else found[1:]


FORMULAS["dirichlet_draw"] = _outputs_of_node
FORMULAS["dirichlet_log_prob"] = lambda forms, rounding, raw, value: [
    dirichlet.log_prob(Positive(raw, *forms), value, rounding)
]
FORMULAS["dirichlet_kl"] = lambda forms, *raws: [dirichlet.kl(*map(Positive, raws, forms))]
