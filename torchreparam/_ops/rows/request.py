"""What a call on rows is asked for, and how its classes lie."""

import math

from torch import Tensor

# As `Request` in csrc/ops/rows/categorical.h. Classes have shape (..., *batch), or with DRAWS_LAST
# (*batch, draws). DISTINCT is without replacement, and goes with DRAWS_LAST and LOG_PROB. UNROUNDED
# results are in the working dtype.
LOGITS, LOG_PROB, ENTROPY, DRAWS_LAST, DISTINCT, UNROUNDED = 1, 2, 4, 8, 16, 32


def draws_last(rows: Tensor, request: int, tensor: Tensor) -> Tensor:
    """Classes, or what has their shape, as (*batch, draws)."""
    if request & DRAWS_LAST:
        return tensor
    batch = rows.shape[:-1]
    if tensor.dim() == len(batch):
        return tensor.unsqueeze(-1)
    draws = math.prod(tensor.shape[: tensor.dim() - len(batch)])
    return tensor.reshape(draws, *batch).movedim(0, len(batch))


def shaped_like(original: Tensor, request: int, tensor: Tensor) -> Tensor:
    """The other way."""
    if request & DRAWS_LAST:
        return tensor
    if tensor.dim() > original.dim():
        return tensor.squeeze(-1).contiguous()
    return tensor.movedim(tensor.dim() - 1, 0).contiguous().view(original.shape)
