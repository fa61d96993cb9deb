"""Parameters that are DTensors, where plain torch alone would not do.

Ranks may have one seed or a seed each. Left to themselves, shards would then repeat each other's
noise, or replicas would disagree. So every rank makes the whole draw, and all take the first one's.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchreparam._ops.engine.inputs import tensor_of, with_tensor
from torchreparam._runtime._torch_private import dispatches_in_python


def is_distributed(tensor: Tensor) -> bool:
    return dispatches_in_python(tensor) and hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """All the values of a tensor that may be distributed, in an ordinary one."""
    return tensor.full_tensor() if is_distributed(tensor) else tensor


def in_whole_rows(tensor: Any) -> Tensor:
    """With no shards along the last dimension, where DTensor refuses some of our steps."""
    if not is_distributed(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    last = tensor.dim() - 1
    placements = [Replicate() if each.is_shard(last) else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def agreed(result: Tensor, parameter: Any) -> Tensor:
    """The first rank's result, replicated over the parameter's mesh."""
    from torch.distributed.tensor import DTensor  # slow to import, but the caller already has

    return DTensor.from_local(result.contiguous(), parameter.device_mesh, run_check=True)


def gathered(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Calls a function that draws, or that uses an op which some versions of DTensor lack."""
    for tensor in map(tensor_of, inputs):
        if is_distributed(tensor):
            wholes = [with_tensor(each, whole(tensor_of(each))) for each in inputs]
            return agreed(function(*wholes), tensor)
    return function(*inputs)
