"""What backward may keep of a caller's tensor. csrc/ops/saving.h has the same rule."""

import torch
from torch import Tensor
from torch.nn import Parameter

from torchreparam._runtime._torch_private import has_no_values, has_storage, is_in_transform


def savable(tensor: Tensor) -> Tensor:
    """The tensor itself if autograd can watch over it, or it needs a gradient. Otherwise a copy."""
    if tensor.requires_grad or not torch.is_grad_enabled() or is_recorded():
        return tensor
    # A transform hides the storage.
    is_copied = tensor.is_inference() or is_in_transform() or is_borrowed(tensor)
    return copy_of(tensor) if is_copied else tensor


def gradients_are_off() -> bool:
    """Never while tracing: a trace may be trained later, and its check reruns under `no_grad`."""
    return not torch.is_grad_enabled() and not torch.jit.is_tracing()


def is_recorded() -> bool:
    """Whether a compiler or a tracer is at work, and so the storage is not the program's."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or has_no_values()


def is_borrowed(tensor: Tensor, counts_parts: bool = True) -> bool:
    """Whether its version counter can't be trusted to say that this very tensor was edited.

    It does not see NumPy write, and it counts a write to any other part of the storage.
    """
    if type(tensor) not in (Tensor, Parameter) or not has_storage(tensor):
        return False
    storage = tensor.untyped_storage()
    if not (storage.resizable() and counts_parts):
        return not storage.resizable()
    return storage.nbytes() > _distinct(tensor).nbytes


def copy_of(tensor: Tensor) -> Tensor:
    """A dimension that is expanded stays so."""
    if is_recorded() or tensor.layout != torch.strided:
        return tensor.clone()
    distinct = _distinct(tensor)
    return tensor.clone() if distinct is tensor else distinct.clone().expand(tensor.shape)


def _distinct(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    return tensor[tuple(slice(None if each else 1) for each in strides)] if 0 in strides else tensor
