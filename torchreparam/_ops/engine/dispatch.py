"""The one predicate that chooses between a kernel and plain torch."""

from types import ModuleType

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from torchreparam._ops.engine.fallback import differentiate
from torchreparam._runtime import _backend

_connected: dict[str, ModuleType] = {}


def kernels_for(*tensors: Tensor, dims: int = 0) -> ModuleType | None:
    """The extension that can serve these tensors and a result of `dims` dimensions, if any.

    None can under a compiler, a tracer, `torch.func` or forward AD, nor for a tensor subclass or a
    device other than a CPU or an NVIDIA GPU.
    """
    if is_compiling():
        return None
    # The usual case, in one call however many the tensors are.
    extension = _connected.get("cpu")
    if extension is not None and extension.serves(*tensors) and extension is _backend.extension():
        return extension if dims <= extension.max_dims else None
    device_type = "cpu"
    for tensor in tensors:
        if type(tensor) not in (Tensor, Parameter):
            return None  # nothing is built for a program that has no use for it
        if not tensor.is_cpu:
            device_type = "cuda" if tensor.is_cuda else tensor.device.type
            break
    extension = _backend.extension(device_type)
    if extension is None:
        return None
    if _connected.get(device_type) is not extension:
        extension.set_fallback(differentiate)
        _connected[device_type] = extension
    return extension if extension.serves(*tensors) and dims <= extension.max_dims else None
