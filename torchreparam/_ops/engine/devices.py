"""The device and the dtype in which an op computes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def together(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """With each scalar of the host brought to the others' device, by an op that does not wait.

    Only the simplest of torch's ops take such a scalar as it is.
    """
    like = next((each for each in tensors if not each.is_cpu), None)
    if like is None:
        return tensors
    return [
        like.new_ones((), dtype=each.dtype) * each if each.is_cpu and each.dim() == 0 else each
        for each in tensors
    ]


def working_dtype(dtype: torch.dtype, tensors: Sequence[Tensor]) -> torch.dtype:
    """The dtype in which a result of `dtype` is computed from these tensors."""
    for each in tensors:  # in half the time of `any`
        if each.dtype == torch.float64:
            return torch.float64
    return torch.float64 if dtype == torch.float64 else torch.float32


def widest_dtype(*tensors: Tensor) -> torch.dtype:
    """Apple's GPUs have no float64."""
    for each in tensors:
        if not each.is_cpu and each.device.type == "mps":
            return torch.float32
    return torch.float64


def density_dtype(dtype: torch.dtype, like: Tensor) -> torch.dtype:
    """The dtype of a log-prob, an entropy or a KL. As in csrc/ops/device.h.

    Off the CPU, autocast takes logs in float32, so torch's come out in that.
    """
    if like.is_cpu or like.is_meta or dtype.itemsize >= 4:
        return dtype
    return torch.float32 if torch.is_autocast_enabled(like.device.type) else dtype
