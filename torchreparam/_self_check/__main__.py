"""The process that `_build.verdict` starts, with the fields of a `Subject` and a device."""

import os
import sys
import traceback
from pathlib import Path

import torch

from torchreparam._runtime._build.loader import import_library
from torchreparam._runtime._build.verdict import WRONG
from torchreparam._self_check import Mismatch, check


def main(name: str, library: str, part: str, device: str) -> int:
    kernels = import_library(name, Path(library))
    started = False
    try:
        torch.zeros(1, device=device).item()
        started = True
        check(kernels, part, device)
    except (Mismatch, RuntimeError) as error:
        traceback.print_exc()
        print(str(error).splitlines()[0], file=sys.stderr)  # the rest of CUDA's message is advice
        return WRONG if started and "out of memory" not in str(error) else 1
    return 0


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.stderr.flush()
    # A device's autograd thread may still be dropping tensors. If Python shuts down meanwhile, the
    # process aborts, and that would stand as the verdict.
    os._exit(status)
