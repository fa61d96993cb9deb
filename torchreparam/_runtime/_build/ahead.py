"""Build the kernels into this copy of the package. setup.py calls `prebuild`."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from . import cards, cuda, loader, parts, prebuilt
from .errors import BuildError
from .progress import say
from .recipe import Recipe, cpu_recipe
from .toolkit import find_toolkit


def prebuild() -> None:
    _store(cpu_recipe())
    if torch.version.cuda is None or not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        return
    try:
        home, _ = find_toolkit(torch.version.cuda)
        targets = cards.listed_targets(cards.known_to(home))
    except BuildError as error:  # Images set that variable for other packages too.
        say(f"the GPU's kernels are left for first use. {error}")
        return
    for part in parts.names():
        _store(cuda.with_toolkit(parts.recipe(part), targets), targets)


def _store(recipe: Recipe, targets: Sequence[str] = ()) -> None:
    prebuilt.store(recipe, Path(str(loader.load_or_build(recipe, retry=True).__file__)), targets)
