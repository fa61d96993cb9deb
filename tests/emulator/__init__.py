"""The CUDA kernels on the CPU, as the torch device "emulated". See docs/cuda.md.

torch has one slot for a device of this kind, so a process can install one build, for good.
"""

import contextlib
import ctypes
import types

import torch

from torchreparam._ops.engine.elementwise import OPS
from torchreparam._runtime import _backend
from torchreparam._runtime._build import loader, parts

from .build import MODULE

DEVICE = "emulated"
ORDERS = ("ascending", "descending", "shuffled")

_IN_EVERY_PART = {
    *("__file__", "instruction_set", "max_dims", "serves", "set_fallback", "limit_blocks"),
    *("all_inside", "draw_key", "noise", "noise_runs", "philox_words", "run_members"),
    "relative_logs",
}

_library = None


def install(library):
    global _library
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    module = loader.import_library(MODULE, library)
    for part in parts.names():
        _backend._modules[_backend.library_name(DEVICE, part)] = _part_of(module, part)
    _library = ctypes.CDLL(str(library))


def _part_of(module, part):
    """The one library has every part. A caller gets only what a GPU's library of this one binds."""
    families = {op.name: op.family for op in OPS} | {"gamma_slopes": "gamma"}
    view = types.ModuleType(part)
    for name, value in vars(module).items():
        if name in _IN_EVERY_PART or families.get(name, _backend.ROWS) == part:
            setattr(view, name, value)
    return view


def set_order(order):
    """In which blocks, warps and lanes run."""
    _library.emulator_set_order(ORDERS.index(order))


def take_waits():
    """How often the host would have waited for a GPU since the last call."""
    return _library.emulator_take_waits()


def take_asserts():
    """How many device-side asserts would have failed since the last call."""
    return _library.emulator_take_asserts()


def take_idle_kernels():
    """The names of the kernels that have not been launched since the last call."""
    _library.emulator_take_idle_kernels.restype = ctypes.c_char_p
    return _library.emulator_take_idle_kernels().decode().splitlines()


def _device_module():
    """What torch asks of `torch.emulated`. The default generator is the CPU's."""
    module = types.ModuleType(DEVICE)
    module.is_available = module.is_initialized = lambda: True
    module._is_in_bad_fork = lambda: False
    module.device_count = lambda: 2
    module.current_device = lambda: 0
    module.device = lambda device: contextlib.nullcontext()
    module.manual_seed_all = lambda seed: None
    module.get_rng_state = lambda device=None: torch.get_rng_state()
    module.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    return module
