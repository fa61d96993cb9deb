"""Kernels that were built when the package was installed, and lie inside it.

They are laid out as in the cache. Their key leaves the compilers out, so they load without any.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path

from . import cache
from .recipe import Recipe

FOLDER = Path(__file__).parents[2] / "_prebuilt"
_TARGETS = "targets"  # a file of the nvcc flags that name the cards


def exists() -> bool:
    return FOLDER.is_dir()


def find(recipe: Recipe) -> Path | None:
    """The library, if it is intact and was built from this recipe for this Python and torch."""
    return cache.intact_library(_entry(recipe)) if exists() else None


def targets(recipe: Recipe) -> list[str]:
    try:
        return (_entry(recipe) / _TARGETS).read_text().split()
    except OSError:
        return []


def store(recipe: Recipe, library: Path, targets: Sequence[str] = ()) -> None:
    entry = _entry(recipe)
    entry.mkdir(parents=True, exist_ok=True)
    shutil.copy(library, entry)
    if targets:
        (entry / _TARGETS).write_text("\n".join(targets))


def _entry(recipe: Recipe) -> Path:
    return FOLDER / recipe._replace(toolkit=None).key(None)
