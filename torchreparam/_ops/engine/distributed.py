"""DTensors, for what can't be done shard by shard: every rank does all of it.

Ranks may have a seed each, so all take the first one's result.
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


def agreed(result: Tensor, mesh: Any) -> Tensor:
    """The first rank's result, replicated over the mesh."""
    from torch.distributed.tensor import DTensor  # slow to import, but the caller already has

    return DTensor.from_local(result.contiguous(), mesh, run_check=True)


def gathered(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Calls a function that draws, or that uses an op which some versions of DTensor lack."""
    tensors: list[Any] = [*map(tensor_of, inputs)]
    for tensor in tensors:
        if is_distributed(tensor):
            wholes = [with_tensor(each, whole(tensor_of(each))) for each in inputs]
            return agreed(function(*wholes), tensor.device_mesh)
    return function(*inputs)
