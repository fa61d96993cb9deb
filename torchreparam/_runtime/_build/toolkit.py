"""Find an nvcc that fits torch, or say how to get one."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from .errors import BuildError

_FIRST_WITH_WHEELS = 13  # Those for CUDA 12 have ptxas, but no nvcc.


def find_toolkit(wanted: str) -> tuple[Path, str]:
    """The folder and version of a toolkit for a torch that was built with CUDA `wanted`.

    Of the system's, the newest is taken, for an older one may not know the card.
    """
    major = wanted.split(".")[0]
    # A wheel's nvcc takes its headers from torch's wheels, so it has to be of the same release.
    in_wheels = [os.path.join(each, "nvidia", f"cu{major}", "bin") for each in sys.path]
    wheels = _programs(in_wheels), wanted
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places = [([os.path.join(chosen, "bin", "nvcc")], major), wheels]
    else:
        in_system = [None, f"/usr/local/cuda-{wanted}/bin", "/usr/local/cuda/bin"]
        places = [wheels, (_programs(in_system), major)]
    refusals = []
    for programs, release in places:
        answers = {nvcc: _ask(nvcc) for nvcc in programs}
        fitting = [each for each in answers.values() if each and each[1].startswith(f"{release}.")]
        if fitting:
            return max(fitting, key=lambda found: [*map(int, found[1].split("."))])
        for nvcc, found in answers.items():
            refusals.append(f"{nvcc} {f'is for CUDA {found[1]}' if found else 'does not run'}")
    cause = f"No nvcc fits ({'; '.join(refusals)})" if refusals else "No nvcc was found"
    verb = "Install"
    if int(major) >= _FIRST_WITH_WHEELS:
        verb = 'Run `pip install ".[cuda]"` in a clone of torchreparam. Or install'
    raise BuildError(
        f"{cause}, and torch was built with CUDA {wanted}. {verb} a CUDA {major} toolkit, and "
        "put its nvcc on PATH or set CUDA_HOME to its folder."
    )


def _programs(folders: Iterable[str | None]) -> list[str]:
    """The nvcc of each folder that has one. None stands for PATH."""
    names = ["nvcc" if each is None else os.path.join(each, "nvcc") for each in folders]
    return [*dict.fromkeys(filter(None, map(shutil.which, names)))]


def _ask(nvcc: str) -> tuple[Path, str] | None:
    """nvcc knows its own folder, which the path of a wrapper script does not tell."""
    try:
        told = subprocess.run([nvcc, "--version"], capture_output=True, timeout=60).stdout
        plan = subprocess.run(
            [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, timeout=60
        ).stderr
    except (OSError, subprocess.TimeoutExpired):
        return None
    version = re.search(r"\bV(\d+\.\d+\.\d+)", os.fsdecode(told))
    here = re.search(r"^#\$ _HERE_=(.+)$", os.fsdecode(plan), re.MULTILINE)
    folder = Path(here[1]) if here else Path(nvcc).resolve().parent
    return version and (folder.absolute().parent, version[1])
