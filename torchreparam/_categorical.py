"""`torch.multinomial`, with log-probs. Pickles name its result's class by this file."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.rows import categorical as ops
from torchreparam.distributions._categorical import given_rows


class MultinomialDraw(NamedTuple):
    indices: Tensor
    log_prob: Tensor


def multinomial(
    input: Tensor | None = None,
    num_samples: int = 1,
    replacement: bool = False,
    *,
    logits: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> MultinomialDraw:
    """`torch.multinomial`, with the log-probs through which a loss can train the weights.

    Give weights, which need not sum to 1, or `logits`, of shape `(*batch, classes)`. Both results
    have shape `(*batch, num_samples)`. Without replacement, each log-prob is conditional on the
    draws before it, so their sum is the log-prob of the ordered sample.

    >>> indices, log_prob = multinomial(torch.tensor([2.0, 0.0, 2.0]), 2)
    >>> sorted(indices.tolist()), log_prob.exp()
    ([0, 2], tensor([0.5000, 1.0000]))
    """
    rows = given_rows("input", input, logits)
    if not isinstance(num_samples, int | torch.SymInt):
        try:
            num_samples = operator.index(num_samples)
        except TypeError:
            raise TypeError(f"num_samples must be an integer, not {num_samples!r}") from None
    if not isinstance(replacement, bool):
        raise TypeError(f"replacement must be True or False, not {replacement!r}")
    classes = rows.tensor.shape[-1]
    if num_samples <= 0:
        raise RuntimeError(f"num_samples must be at least 1, but got {num_samples}")
    if num_samples > classes and not replacement:
        raise RuntimeError(
            f"can't draw num_samples={num_samples} of {classes} classes without replacement"
        )
    is_distinct = num_samples > 1 and not replacement
    request = ops.LOG_PROB | ops.DRAWS_LAST | (ops.DISTINCT if is_distinct else 0)
    shape = (*rows.tensor.shape[:-1], num_samples)
    return MultinomialDraw(*ops.draw(rows, request, shape, generator))
