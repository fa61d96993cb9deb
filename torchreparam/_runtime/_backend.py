"""Which back end serves the ops: the mode, and each kind of device's extension once it is loaded.

The state is in plain globals and attributes, which Dynamo can trace and guard.
"""

import contextlib
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

_KERNEL_MODES = ("auto", "native")
_MODES = (*_KERNEL_MODES, "torch")
#: The parts of a GPU's kernels, besides one for each elementwise family. A CPU's are all in one.
CORE, ROWS = "core", "rows"


class _Setting:
    """A mode, which any number of threads may follow."""

    def __init__(self, mode: str) -> None:
        self.mode = mode


_default = os.environ.get("TORCHREPARAM_BACKEND") or "auto"
_process = _Setting(_default)


class _Thread(threading.local):
    """A thread follows its own latest block, and the process while it has none."""

    def __init__(self) -> None:
        self.setting = _process


_thread = _Thread()
# The open blocks, oldest first, each with the variables of the thread that opened it.
_blocks: dict[_Setting, dict[str, _Setting]] = {}
_blocks_lock = threading.RLock()
# While no thread can be in mode "torch", a call is spared the slower look at its own thread.
_all_want_kernels = _default in _KERNEL_MODES

# By `library_name`.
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

    A thread that is in no block of its own follows the latest block that is open in any thread. A
    checkpointed forward and its backward go inside one block.
    """
    if mode not in _MODES:
        raise _bad_mode("mode", mode)
    return _switched_to(mode)


@contextlib.contextmanager
def _switched_to(mode: str) -> Iterator[None]:
    block = _Setting(mode)
    if torch.compiler.is_dynamo_compiling():
        # Dynamo can't trace a lock, and a block that it traces is gone when the program runs.
        previous, _thread.setting = _thread.setting, block
        try:
            yield
        finally:
            _thread.setting = previous
        return
    # Blocks may end in any order, and a generator may even end one in another thread.
    owner = vars(_thread)
    try:
        with _blocks_lock:
            _blocks[block] = owner
            _follow_open_blocks(owner)
        yield
    finally:
        with _blocks_lock:
            _blocks.pop(block, None)
            _follow_open_blocks(owner)


def _follow_open_blocks(owner: dict[str, _Setting]) -> None:
    global _all_want_kernels
    blocks = _blocks.copy()  # The garbage collector may end a block at any moment.
    _all_want_kernels = {_default, *(block.mode for block in blocks)} <= {*_KERNEL_MODES}
    _process.mode = next((block.mode for block in reversed(blocks)), _default)
    owner["setting"] = next((each for each in reversed(blocks) if blocks[each] is owner), _process)


def mode() -> str:
    """The current mode."""
    current = _thread.setting.mode
    if current not in _MODES:
        raise _bad_mode("TORCHREPARAM_BACKEND", current)
    return current


def _bad_mode(name: str, value: object) -> ValueError:
    return ValueError(f"{name} must be 'auto', 'native' or 'torch', but got {value!r}")


def library_name(device_type: str, part: str) -> str:
    return device_type if device_type == "cpu" or part == CORE else f"{device_type} {part}"


def extension(device_type: str = "cpu", part: str = CORE) -> ModuleType | None:
    """The native module with this part's ops, built if need be, or None for plain torch."""
    name = "cpu" if device_type == "cpu" else library_name(device_type, part)
    module = _modules.get(name)
    if module is not None and (_all_want_kernels or _thread.setting.mode in _KERNEL_MODES):
        return module
    current = mode()
    if current == "torch" or (current == "auto" and name in _warned):
        return None
    is_core = name == device_type
    if not (has_kernels(device_type) if is_core else extension(device_type)):
        return None

    with _lock:
        failure = load(device_type, part, retry=current == "native")
        where = "" if device_type == "cpu" else " on the GPU"
        what = "" if is_core else f" for its part '{part}'"
        if failure is not None and current == "native":
            raise RuntimeError(
                f"torchreparam has no native kernels{where}{what} in mode 'native'. {failure}"
            )
        if failure is not None and name not in _warned:
            # One cause, such as Windows, is told once even if it stops two kinds of device.
            is_new = not is_core or all(_failures[each] != failure for each in _warned)
            _warned.add(name)
            if is_new:
                opening = f"torchreparam is using plain torch{where}"
                # Mode "torch" would cost a GPU's user the CPU's kernels too.
                how = (
                    f"PYTHONWARNINGS='ignore:{opening}'" if where else "TORCHREPARAM_BACKEND=torch"
                )
                warnings.warn(
                    f"{opening}{what}, which is slower than its kernels. "
                    f"{failure} {how} silences this warning.",
                    RuntimeWarning,
                    stacklevel=2,
                )
    return _modules.get(name)


def has_kernels(device_type: str) -> bool:
    """Whether there is such a device here, and code to build for it."""
    if device_type == "cuda":  # A ROCm build of torch gives AMD's cards this name too.
        return torch.version.cuda is not None and torch.cuda.is_available()
    return device_type == "cpu"


def load(device_type: str = "cpu", part: str = CORE, *, retry: bool) -> str | None:
    """Try for an extension, once in a process, and return the reason if there is none.

    `retry` builds even if another process has recently failed to.
    """
    name = library_name(device_type, part)
    with _lock:
        if name not in _modules and name not in _failures:
            from . import _build

            try:
                if device_type == "cpu":
                    _modules[name] = _build.load(_build.cpu_recipe(), retry=retry)
                else:
                    from ._build import cuda

                    _modules[name] = cuda.load_checked(part, retry=retry)
            except _build.BuildError as error:
                _failures[name] = str(error)
        return _failures.get(name)


def _renew_locks() -> None:
    """A fork copies a held lock, but not the thread that would release it."""
    global _lock, _blocks_lock
    _lock, _blocks_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
