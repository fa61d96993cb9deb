"""`python -m torchreparam`: build the kernels if need be, and report on the installation."""

import argparse
import importlib.metadata
import io
import platform
import sys

import torch

from ._runtime import _backend, _build
from ._runtime._build import parts


def _version() -> str:
    try:
        return importlib.metadata.version("torchreparam")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cache_folder() -> str:
    try:
        return str(_build.cache_folder())
    except OSError as error:
        return f"none ({error.strerror})"


def _main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m torchreparam",
        description="Build the kernels if need be, even after a failure, and report on them.",
    )
    parser.parse_args()
    try:
        mode = _backend.mode()
    except ValueError as error:
        parser.error(str(error))

    rows = {
        "torchreparam": _version(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "mode": mode,
    }
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    libraries, failed = {}, False
    for device in ["cpu"] if accelerator is None else ["cpu", accelerator.type]:
        if mode == "torch":
            rows[device] = "torch (TORCHREPARAM_BACKEND=torch)"
        elif not _backend.has_kernels(device):
            rows[device] = "torch (there are no kernels for this device)"
        else:
            for part in [_backend.CORE] if device == "cpu" else parts.names():
                name = _backend.library_name(device, part)
                if reason := _backend.load(device, part, retry=True):
                    rows[name], failed = f"torch ({reason})", True
                    if part == _backend.CORE:
                        break
                elif module := _backend.extension(device, part):
                    rows[name] = module.instruction_set
                    libraries["library" if name == "cpu" else f"{name} library"] = module.__file__
    for label, value in {**rows, "cache": _cache_folder(), **libraries}.items():
        print(f"{label:<13} {value}")
    return 1 if mode == "native" and failed else 0


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A path may not fit the locale.
    sys.exit(_main())
