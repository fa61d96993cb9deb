"""The one predicate that chooses between a kernel and plain torch."""

from types import ModuleType

from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from torchreparam._ops.engine.fallback import differentiate
from torchreparam._runtime import _backend
from torchreparam._runtime._backend import CORE

# For each part, the extension that served it last, and its type of device.
_latest: dict[str, tuple[ModuleType | None, str]] = {}
_connected: set[ModuleType] = set()


def kernels_for(*tensors: Tensor, dims: int = 0, part: str = CORE) -> ModuleType | None:
    """The extension with `part` that can serve these tensors and a result of `dims` dimensions.

    None can under a compiler, a tracer, `torch.func` or forward AD, nor for a tensor subclass or a
    device other than a CPU or an NVIDIA GPU.
    """
    if is_compiling():
        return None
    # The usual case, in one call however many the tensors are.
    extension, device_type = _latest.get(part, (None, ""))
    if (
        extension is not None
        and extension.serves(*tensors)
        and extension is _backend.extension(device_type, part)
    ):
        return extension if dims <= extension.max_dims else None
    device_type = "cpu"
    for tensor in tensors:
        if type(tensor) not in (Tensor, Parameter):
            return None  # nothing is built for a program that has no use for it
        if not tensor.is_cpu:
            device_type = "cuda" if tensor.is_cuda else tensor.device.type
            break
    core = _backend.extension(device_type)
    if core is None or not core.serves(*tensors) or dims > core.max_dims:
        return None
    extension = _backend.extension(device_type, part)
    if extension is not None:
        if extension not in _connected:
            extension.set_fallback(differentiate)
            _connected.add(extension)
        _latest[part] = extension, device_type
    return extension
