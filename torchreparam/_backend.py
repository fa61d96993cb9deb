"""Which back end serves the ops: the mode, and each kind of device's extension once it is loaded.

The state is in plain globals, which Dynamo can trace and guard.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

_MODES = ("auto", "native", "torch")

_mode = os.environ.get("TORCHREPARAM_BACKEND") or "auto"
# By the type of device.
_modules: dict[str, ModuleType] = {}
_failures: dict[str, str] = {}
_warned: set[str] = set()
_lock = threading.RLock()


def backend(device: str | torch.device = "cpu") -> str:
    """The back end that serves `device`, which is built if need be.

    It is `"avx512"`, `"avx2"`, `"neon"` or `"generic"` for the CPU, `"cuda"` for an NVIDIA GPU, and
    `"torch"` wherever plain torch is used.
    """
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device must be a string or a torch.device, but got {device!r}")
    try:
        device_type = torch.device(device).type
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, but got {device!r}: {error}") from None
    module = extension(device_type)
    return "torch" if module is None else str(module.instruction_set)


def use_backend(mode: str) -> contextlib.AbstractContextManager[None]:
    """A context manager that sets the mode, in place of `TORCHREPARAM_BACKEND`.

    - `"auto"`: native kernels; if they can't be built, one warning, then plain torch.
    - `"native"`: the same, but a failed build raises a `RuntimeError`.
    - `"torch"`: plain torch, and no build.

    The mode is process-wide, so a checkpointed forward and its backward go inside one block.
    """
    if mode not in _MODES:
        raise _bad_mode("mode", mode)
    return _switched_to(mode)


@contextlib.contextmanager
def _switched_to(mode: str) -> Iterator[None]:
    global _mode
    previous, _mode = _mode, mode
    try:
        yield
    finally:
        _mode = previous


def mode() -> str:
    """The current mode."""
    if _mode not in _MODES:
        raise _bad_mode("TORCHREPARAM_BACKEND", _mode)
    return _mode


def _bad_mode(name: str, value: object) -> ValueError:
    return ValueError(f"{name} must be 'auto', 'native' or 'torch', but got {value!r}")


def extension(device_type: str = "cpu") -> ModuleType | None:
    """The native module for a type of device, built if need be, or None for plain torch."""
    module = _modules.get(device_type)
    if module is not None and _mode in ("auto", "native"):
        return module
    current = mode()
    if current == "torch" or (current == "auto" and device_type in _warned):
        return None
    if not has_kernels(device_type):
        return None

    with _lock:
        failure = load(device_type, retry=current == "native")
        where = "" if device_type == "cpu" else " on the GPU"
        if failure is not None and current == "native":
            raise RuntimeError(
                f"torchreparam has no native kernels{where} in mode 'native'. {failure}"
            )
        if failure is not None and device_type not in _warned:
            _warned.add(device_type)
            warnings.warn(
                f"torchreparam is using plain torch{where}, which is slower than its kernels. "
                f"{failure} TORCHREPARAM_BACKEND=torch silences this warning.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _modules.get(device_type)


def has_kernels(device_type: str) -> bool:
    """Whether there is such a device here, and code to build for it."""
    return device_type == "cpu" or (device_type == "cuda" and torch.cuda.is_available())


def load(device_type: str = "cpu", *, retry: bool) -> str | None:
    """Try for an extension, once in a process, and return the reason if there is none.

    `retry` builds even if another process has recently failed to.
    """
    with _lock:
        if device_type not in _modules and device_type not in _failures:
            from . import _build

            try:
                if device_type == "cpu":
                    _modules[device_type] = _build.load(_build.cpu_recipe(), retry=retry)
                else:
                    from ._build import cuda

                    _modules[device_type] = cuda.load_checked(retry=retry)
            except _build.BuildError as error:
                _failures[device_type] = str(error)
        return _failures.get(device_type)


def _renew_lock() -> None:
    """A fork during a build copies the held lock, but not the thread that would release it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
