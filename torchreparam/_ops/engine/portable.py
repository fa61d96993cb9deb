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


def erfc(x: Tensor) -> Tensor:
    """onnxruntime has `erf` alone, and in float32 alone."""
    return 1 - x.float().erf().to(x.dtype) if is_for_onnx() else torch.special.erfc(x)
