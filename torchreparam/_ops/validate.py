"""Whether tensors lie in their domains: one native pass over each, with no mask."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchreparam._ops.dispatch import kernels_for

# As `Domain` in csrc/math/formulas.h. None holds NaN, and all hold +inf.
REAL, NON_NEGATIVE, POSITIVE, LOG_OF_POSITIVE = range(4)


def all_inside(tensors: Sequence[Tensor], domains: Sequence[int]) -> bool:
    """Whether each floating-point tensor lies in its domain. True if there are no values yet."""
    kernels = kernels_for(*tensors)
    if kernels is not None:
        return kernels.all_inside(tensors, domains)
    return all(
        tensor.is_meta or bool(torch._is_all_true(inside(tensor, domain)))
        for tensor, domain in zip(tensors, domains, strict=True)
    )


def inside(tensor: Tensor, domain: int) -> Tensor:
    bound = 0 if domain in (NON_NEGATIVE, POSITIVE) else -math.inf
    return tensor > bound if domain in (POSITIVE, LOG_OF_POSITIVE) else tensor >= bound


def require_non_negative(scale: Tensor, message: str) -> None:
    """Raises RuntimeError unless `scale >= 0`, with no graph break and no wait for a device."""
    if scale.is_cpu and not torch.compiler.is_compiling() and not _is_abstract():
        if not all_inside((scale,), (NON_NEGATIVE,)):
            raise RuntimeError(message)
    else:
        torch._assert_async(torch._is_all_true(scale >= 0), message)


def _is_abstract() -> bool:
    return torch.jit.is_tracing() or torch._C._len_torch_dispatch_stack() > 0
