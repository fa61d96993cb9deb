"""What a rank sends, seen from below DTensor."""

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """The bytes of every tensor that goes into a collective, or comes out of one."""

    def __init__(self):
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then runs, and its collectives come back here
        result = op(*args, **kwargs or {})
        is_wrapper = op.__name__.startswith(("wait_tensor", "_wrap_tensor"))
        if ("c10d" in op.namespace or op.namespace == "_dtensor") and not is_wrapper:
            tensors = {id(each): each for each in tree_leaves((args, result))}.values()
            self.bytes += sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor))
        return result
