"""Stand-ins for those of torch's ops that ONNX lacks. Each is torch's own op everywhere else."""

import torch
from torch import Tensor

from torchreparam._runtime._torch_private import is_exporting, run_while_tracing

# Up to this many draws from a row, comparing each with every class costs about what a search does.
_FEW_DRAWS = 8


@run_while_tracing
def is_for_onnx() -> bool:
    # `torch.onnx` is imported on first use, which an ordinary call should not pay for.
    return (torch.jit.is_tracing() or is_exporting()) and torch.onnx.is_in_onnx_export()


def can_search(draws: int) -> bool:
    """Whether to use `searchsorted`. An exported program may be turned into ONNX later."""
    return not (is_for_onnx() or (is_exporting() and type(draws) is int and draws <= _FEW_DRAWS))


def descending_order(scores: Tensor) -> Tensor:
    """Ties keep their order. ONNX's sort always does that, and its exporters refuse the option."""
    if is_for_onnx():
        return scores.sort(descending=True).indices
    return scores.argsort(descending=True, stable=True)


def lgamma_of_count(count: Tensor, most: int) -> Tensor:
    """Of whole numbers from 1 to `most`, in a floating-point tensor whose last size is 1."""
    if not is_for_onnx():
        return count.lgamma()
    factors = count.new_ones(most).cumsum(0)
    return (factors.log() * (factors < count)).sum(-1, keepdim=True)


def erfc(x: Tensor) -> Tensor:
    """onnxruntime has `erf` alone, and in float32 alone."""
    return 1 - x.float().erf().to(x.dtype) if is_for_onnx() else torch.special.erfc(x)
