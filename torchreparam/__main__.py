"""`python -m torchreparam`: build the kernels if need be, and report on the installation."""

import argparse
import importlib.metadata
import platform
import sys

import torch

from . import _backend, _build


def _version() -> str:
    try:
        return importlib.metadata.version("torchreparam")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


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

    reason = "TORCHREPARAM_BACKEND=torch" if mode == "torch" else _backend.load(retry=True)
    module = None if reason else _backend.extension()
    rows = {
        "torchreparam": _version(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "mode": mode,
        "cpu": f"torch ({reason})" if reason else _backend.backend("cpu"),
    }
    if (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
        rows[device.type] = f"{_backend.backend(device)} (there are no kernels for this device)"
    rows["cache"] = str(_build.cache_folder())
    if module is not None:
        rows["library"] = str(module.__file__)
    for label, value in rows.items():
        print(f"{label:<14}{value}")
    return 1 if mode == "native" and module is None else 0


if __name__ == "__main__":
    sys.exit(_main())
