"""The values that a discrete distribution is asked to score."""

import operator

import torch
from torch import Tensor
from torch.overrides import is_tensor_like


def check_value(value: Tensor) -> None:
    if not is_tensor_like(value):
        raise ValueError(f"value must be a Tensor, not {type(value).__name__}")
    if value.is_complex():
        raise TypeError(f"value must be real, not {value.dtype}")


def as_index(value: Tensor) -> Tensor:
    check_value(value)
    if value.dtype == torch.int64:
        return value
    # What NaN becomes as an integer depends on the processor.
    return (value.detach().nan_to_num(-1.0) if value.is_floating_point() else value).long()


def where_ignored(value: Tensor, ignore_index: int) -> Tensor:
    if not isinstance(ignore_index, int):
        try:
            ignore_index = operator.index(ignore_index)
        except TypeError:
            raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}") from None
    check_value(value)
    return (value if value.is_floating_point() else value.long()) == ignore_index
