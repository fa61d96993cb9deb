"""The process that `_build.verdict` starts, with a module's name, its library and a device."""

import sys
from pathlib import Path

import torch

from torchreparam._build.loader import import_library
from torchreparam._build.verdict import CANNOT_RUN
from torchreparam._self_check import Mismatch, check


def main(name: str, library: str, device: str) -> int:
    kernels = import_library(name, Path(library))
    try:
        torch.zeros(1, device=device).item()
    except RuntimeError as error:
        print(str(error).splitlines()[0])
        return CANNOT_RUN
    try:
        check(kernels, device)
    except torch.OutOfMemoryError:
        print("it is out of memory")
        return CANNOT_RUN
    except Mismatch as error:
        print(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
