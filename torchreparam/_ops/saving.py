"""What backward may keep of a caller's tensor. csrc/ops/saving.h has the same rule."""

import math

import torch
from torch import Tensor
from torch.nn import Parameter

from torchreparam._torch_private import has_no_values, has_storage, is_in_transform


def savable(tensor: Tensor) -> Tensor:
    """The tensor itself if autograd can watch over it, or it needs a gradient. Otherwise a copy."""
    if is_recorded() or not torch.is_grad_enabled() or tensor.requires_grad:
        return tensor
    if tensor.is_inference() or is_in_transform() or is_foreign(tensor) or is_part(tensor):
        return copy_of(tensor)  # a transform hides the storage
    return tensor


def is_recorded() -> bool:
    """Whether a compiler or a tracer is at work, and so the storage is not the program's."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or has_no_values()


def is_foreign(tensor: Tensor) -> bool:
    """Whether it shares its memory with NumPy or the like, whose writes no version counter sees."""
    return _has_storage(tensor) and not tensor.untyped_storage().resizable()


def is_part(tensor: Tensor) -> bool:
    """Whether its storage holds more, to which a write would count as an edit of this tensor."""
    if not _has_storage(tensor):
        return False
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    distinct = math.prod(size for size, stride in pairs if stride != 0)
    return tensor.untyped_storage().nbytes() > distinct * tensor.itemsize


def copy_of(tensor: Tensor) -> Tensor:
    """A dimension that is expanded stays so."""
    if is_recorded() or tensor.layout != torch.strided or 0 not in tensor.stride():
        return tensor.clone()
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[distinct].clone().expand(tensor.shape)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, Parameter) and has_storage(tensor)
