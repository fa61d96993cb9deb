"""The CUDA kernels: which toolkit builds them, and for which cards."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import torch

from . import loader, verdict
from .errors import BuildError
from .recipe import FLAGS, Recipe, Toolkit, source_root
from .toolchain import check_platform

_NVCC_FLAGS = (
    "-O2",
    "--extended-lambda",
    "--expt-relaxed-constexpr",
    "--fmad=false",  # Only the source fuses, as on the CPU.
    "-Xcompiler=-fvisibility=hidden",
)
_OLDEST_CARD = (7, 0)  # for __grid_constant__


def load_checked(*, retry: bool) -> ModuleType:
    """The module, if its kernels have passed their self-check on each kind of card here."""
    check_platform()  # This comes first, so that nobody is told to install a toolkit in vain.
    recipe = cuda_recipe()
    module = loader.load(recipe, retry=retry)
    current = torch.cuda.current_device()
    cards: dict[str, list[str]] = {}
    for index in sorted(range(torch.cuda.device_count()), key=lambda index: index != current):
        cards.setdefault(torch.cuda.get_device_name(index), []).append(f"cuda:{index}")
    verdict.require_pass(recipe.name, Path(str(module.__file__)), cards, retry=retry)
    return module


def cuda_recipe(capabilities: Iterable[tuple[int, int]] | None = None) -> Recipe:
    """The CUDA kernels, by default for the compute capabilities of the cards that are present."""
    if torch.version.cuda is None:
        raise BuildError("The GPU kernels need an NVIDIA card, and a CUDA build of torch.")
    if capabilities is None:
        capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    cards = sorted(set(capabilities))
    if cards[0] < _OLDEST_CARD:
        raise BuildError(
            "The GPU kernels need compute capability 7.0 or later, and a card here has "
            f"{cards[0][0]}.{cards[0][1]}. CUDA_VISIBLE_DEVICES can hide it."
        )
    targets = [f"-gencode=arch=compute_{a}{b},code=sm_{a}{b}" for a, b in cards]
    home, version = find_toolkit(torch.version.cuda)
    root = source_root()
    loops = sorted(path.relative_to(root).as_posix() for path in root.glob("cuda/**/[!.]*.cu"))
    return Recipe(
        name="torchreparam_cuda",
        root=root,
        sources=("ops/module.cpp", "ops/cuda_runtime.cpp", *loops),
        flags=(*FLAGS, "-DTR_DEVICE_TYPE=CUDA"),
        toolkit=Toolkit(str(home), version, (*_NVCC_FLAGS, *targets)),
        hidden=("cpu",),
    )


def find_toolkit(wanted: str) -> tuple[Path, str]:
    """The folder and version of the newest toolkit whose major version is that of `wanted`.

    An older one may not know the card.
    """
    major = wanted.split(".")[0]
    fitting, refusals = [], []
    for nvcc in dict.fromkeys(_candidates(wanted)):
        found = _ask(nvcc)
        if found is not None and found[1].split(".")[0] == major:
            fitting.append(found)
        refusals.append(f"{nvcc} {f'is for CUDA {found[1]}' if found else 'does not run'}")
    if fitting:
        return max(fitting, key=lambda found: [*map(int, found[1].split("."))])
    cause = f"No nvcc fits ({'; '.join(refusals)})" if refusals else "No nvcc was found"
    raise BuildError(
        f"{cause}, and torch was built with CUDA {wanted}. Install a CUDA {major} toolkit, and "
        "put its nvcc on PATH or set CUDA_HOME to its folder."
    )


def _candidates(version: str) -> Iterator[str]:
    chosen = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if chosen:
        yield os.path.join(chosen, "bin", "nvcc")
        return
    for folder in None, f"/usr/local/cuda-{version}/bin", "/usr/local/cuda/bin":
        if found := shutil.which("nvcc", path=folder):
            yield found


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
