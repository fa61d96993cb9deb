"""Kernels that were built when the package was installed, and lie inside it.

They are laid out as in the cache. Their key leaves the compiler out, so they load without one.
"""

import shutil
from pathlib import Path

from . import cache
from .recipe import Recipe

FOLDER = Path(__file__).parents[2] / "_prebuilt"


def exists() -> bool:
    return FOLDER.is_dir()


def find(recipe: Recipe) -> Path | None:
    """The library, if it is intact and was built from this recipe for this Python and torch."""
    return cache.intact_library(FOLDER / recipe.key(None)) if exists() else None


def store(recipe: Recipe, library: Path) -> None:
    entry = FOLDER / recipe.key(None)
    entry.mkdir(parents=True, exist_ok=True)
    shutil.copy(library, entry)
