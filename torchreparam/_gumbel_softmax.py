"""`gumbel_softmax`."""

import numbers

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from torchreparam._frame.arguments import as_rows
from torchreparam._frame.temperature import check_temperature, tempered
from torchreparam._ops.rows import softmax as ops


def gumbel_softmax(
    logits: Tensor,
    tau: float | Tensor = 1.0,
    hard: bool = False,
    *,
    dim: int = -1,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A drop-in for `torch.nn.functional.gumbel_softmax`, in one pass.

    softmax((logits + noise) / tau), with standard Gumbel noise

    With `hard`, the result is exactly one-hot, and has the gradient of the soft one. A tensor `tau`
    broadcasts against the logits, and gets its gradient. A `-inf` logit masks its class.

    >>> logits = torch.tensor([0.0, -torch.inf], requires_grad=True)
    >>> gumbel_softmax(logits, tau=0.5).detach()
    tensor([1., 0.])
    """
    if not is_tensor_like(logits):
        raise TypeError(f"logits must be a Tensor, not {type(logits).__name__}")
    if not isinstance(dim, int | numbers.Integral):
        raise TypeError(f"dim must be an integer, not {type(dim).__name__}")
    if dim == -1 and logits.dim() > 0:
        return _along_last(logits, tau, hard, generator)
    dims = max(logits.dim(), tau.dim() if isinstance(tau, Tensor) else 0)
    if dims == 0 and dim in (0, -1):  # torch takes it for a row of one class
        return _along_last(logits[None], tau, hard, generator)[0]
    if not -dims <= dim < dims:
        raise IndexError(f"dim must name one of the {dims} dimensions of logits, but is {dim}")
    dim, last = dim % dims, dims - 1  # ONNX's exporter can't move a dimension that is negative

    def turned(tensor: Tensor) -> Tensor:
        return tensor[(None,) * (dims - tensor.dim())].movedim(dim, last)

    tau = turned(tau) if isinstance(tau, Tensor) and tau.dim() else tau
    return _along_last(turned(logits), tau, hard, generator).movedim(last, dim).contiguous()


def _along_last(
    logits: Tensor, tau: float | Tensor, hard: bool, generator: torch.Generator | None
) -> Tensor:
    rows = as_rows("logits", logits, True)
    check_temperature("tau", tau, rows, False)
    if isinstance(tau, Tensor) and tau.dim():
        rows = rows.to(torch.promote_types(rows.tensor.dtype, tau.dtype))
    rows, kind = tempered(rows, tau), ops.HARD if hard else ops.SOFT
    return ops.softmax(rows, ops.randomness_for(rows, generator), kind, rows.result_dtype)
