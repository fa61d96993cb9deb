"""Which back end serves the ops: the mode, and the extension once it is loaded.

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
_module: ModuleType | None = None
_failure: str | None = None
_warned = False
_lock = threading.RLock()


def backend(device: str | torch.device = "cpu") -> str:
    """The back end that serves `device`: `"avx2"`, `"generic"` or `"torch"`.

    Builds the kernels if need be. Devices other than the CPU use plain torch.
    """
    if not isinstance(device, str | int | torch.device):
        raise TypeError(f"device must be a string or a torch.device, but got {device!r}")
    try:
        device_type = torch.device(device).type
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, but got {device!r}: {error}") from None
    if mode() == "torch" or device_type != "cpu":
        return "torch"
    module = extension()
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


def extension() -> ModuleType | None:
    """The native CPU module, built if need be, or None where plain torch is to be used."""
    global _warned
    if _module is not None and _mode in ("auto", "native"):
        return _module
    current = mode()
    if current == "torch" or (current == "auto" and _warned):
        return None

    with _lock:
        failure = load(retry=current == "native")
        if failure is not None and current == "native":
            raise RuntimeError(f"torchreparam has no native kernels in mode 'native'. {failure}")
        if failure is not None and not _warned:
            _warned = True
            warnings.warn(
                f"torchreparam is using plain torch, which is slower than its kernels. {failure} "
                "TORCHREPARAM_BACKEND=torch silences this warning.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _module


def load(*, retry: bool) -> str | None:
    """Try for the extension, once in a process, and return the reason if there is none.

    `retry` builds even if another process has recently failed to.
    """
    global _module, _failure
    with _lock:
        if _module is None and _failure is None:
            from . import _build

            try:
                _module = _build.load(_build.cpu_recipe(), retry=retry)
            except _build.BuildError as error:
                _failure = str(error)
        return _failure


def _renew_lock() -> None:
    """A fork during a build copies the held lock, but not the thread that would release it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
