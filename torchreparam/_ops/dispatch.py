"""The one predicate that chooses between a kernel and plain torch."""

from types import ModuleType

from torch import Tensor
from torch.compiler import is_compiling

from torchreparam import _backend
from torchreparam._ops.fallback import differentiate

_connected: ModuleType | None = None


def kernels_for(*tensors: Tensor, dims: int = 0) -> ModuleType | None:
    """The extension, if it can serve these tensors and a result of `dims` dimensions.

    It can't under a compiler, a tracer, `torch.func` or forward AD, nor for a tensor subclass or
    another device.
    """
    global _connected
    if is_compiling():
        return None
    if _connected is None and not all(isinstance(t, Tensor) and t.is_cpu for t in tensors):
        return None  # nothing is built for a program that has no use for it
    extension = _backend.extension()
    if extension is None:
        return None
    if extension is not _connected:
        extension.set_fallback(differentiate)
        _connected = extension
    return extension if extension.serves(*tensors) and dims <= extension.max_dims else None
