"""Turning what a caller passes into tensors and shapes, with errors that name the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import is_tensor_like

from torchreparam._ops.rows.row import Rows

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
EMPTY = torch.Size()


def as_tensors(dtype: torch.dtype | None = None, /, **arguments: Tensor | float) -> list[Tensor]:
    """Tensors as they are, and numbers on the first tensor's device, by default in its dtype."""
    tensors = {name: value for name, value in arguments.items() if is_tensor_like(value)}
    first = next((value for value in tensors.values() if isinstance(value, Tensor)), None)
    if dtype is None and first is not None and first.dtype in FLOATS:
        dtype = first.dtype
    result = []
    for name, value in arguments.items():
        if name not in tensors:
            if not isinstance(value, numbers.Real):
                raise ValueError(f"{name} must be a number or a Tensor, not {type(value).__name__}")
            value = _scalar(value, dtype or torch.get_default_dtype(), first)
        result.append(value)
    return result  # type: ignore[return-value]


def _scalar(number: float, dtype: torch.dtype, like: Tensor | None) -> Tensor:
    if like is None or like.is_cpu:
        return torch.tensor(number, dtype=dtype, device=None if like is None else like.device)
    # A copy from the host would wait for the device, and can't be captured in a graph.
    if torch.finfo(dtype).max < abs(number):  # `full` would refuse what `tensor` makes infinite
        number = math.copysign(math.inf, number)
    return torch.full((), float(number), dtype=dtype, device=like.device)


def common_shape(**shapes: torch.Size) -> torch.Size:
    """The broadcast of the shapes. `torch.broadcast_shapes` takes longer than a small draw."""
    result: list[int] = []
    for shape in shapes.values():
        result = [1] * (len(shape) - len(result)) + result
        for dim in range(-len(shape), 0):
            if result[dim] == 1:
                # A trace's sizes are tensors, and either of two that are 1 now may be larger later.
                held: Any = result[dim]
                is_traced = isinstance(held, Tensor)
                result[dim] = held.where(held != 1, shape[dim]) if is_traced else shape[dim]
            elif shape[dim] != 1 and shape[dim] != result[dim]:
                listed = " and ".join(f"{name} {tuple(each)}" for name, each in shapes.items())
                raise RuntimeError(f"the shapes of {listed} don't broadcast")
    return torch.Size(result)


def broadcastable(a: torch.Size, b: torch.Size) -> bool:
    if a == b:
        return True
    return all(x == y or x == 1 or y == 1 for x, y in zip(a[::-1], b[::-1], strict=False))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size == wanted or size == 1 for size, wanted in pairs)


def check_same_device(**tensors: Tensor) -> None:
    """As in torch, a 0-dim CPU tensor goes with any device."""
    placed = {name: each.device for name, each in tensors.items() if each.dim() or not each.is_cpu}
    if len(set(placed.values())) > 1:
        listed = " and ".join(f"{name} is on {device}" for name, device in placed.items())
        raise RuntimeError(f"expected all tensors to be on the same device, but {listed}")


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """A 0-dim CPU tensor is passed by value, since a copy would wait and can't be captured."""
    if tensor.dim() or not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    return torch.ones((), dtype=tensor.dtype, device=device) * tensor


def floating(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor itself if the ops take its dtype, else a copy fit for a result in `dtype`."""
    if tensor.dtype in FLOATS:
        return tensor
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, not {tensor.dtype}")
    return tensor.to(torch.promote_types(dtype, torch.float32))


def as_rows(name: str, tensor: Any, is_logits: bool) -> Rows:
    if not is_tensor_like(tensor):
        raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.dim() < 1:
        raise ValueError(f"`{name}` parameter must be at least one-dimensional.")
    if tensor.shape[-1] == 0:
        raise ValueError(
            f"{name} must have at least one class, but has shape {tuple(tensor.shape)}"
        )
    return Rows(floating(name, tensor, torch.get_default_dtype()), is_logits)


def result_dtype(*operands: tuple[torch.dtype, bool]) -> torch.dtype:
    """torch's promotion, for dtypes that each come with whether the tensor has dimensions."""
    for dimensioned in (True, False):
        found = None
        for dtype, has_dims in operands:
            if has_dims == dimensioned and dtype in FLOATS:
                found = dtype if found is None else torch.promote_types(found, dtype)
        if found is not None:
            return found
    return torch.get_default_dtype()


def as_shape(name: str, shape: Sequence[int]) -> torch.Size:
    try:
        size = shape if type(shape) is torch.Size else torch.Size(shape)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers, not {shape!r}") from None
    for extent in size:
        if extent < 0:
            raise RuntimeError(f"{name} must not be negative, but got {tuple(size)}")
    return size


def after_sample(sample_shape: Sequence[int], shape: torch.Size) -> torch.Size:
    """That of a draw. A sum of shapes is slow enough to show in a small one."""
    if sample_shape is EMPTY:
        return shape
    size = as_shape("sample_shape", sample_shape)
    return size + shape if shape else size
