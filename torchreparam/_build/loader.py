"""Load an extension from the package or the cache, and have it built on a miss."""

import contextlib
import importlib.util
from pathlib import Path
from types import ModuleType

from . import cache, prebuilt
from .errors import BuildError
from .recipe import Recipe, cpu_recipe
from .toolchain import find_compiler


def load(recipe: Recipe, *, retry: bool = False) -> ModuleType:
    """The module that `recipe` describes, or a `BuildError`. Safe across threads and processes.

    A recent failure of the same build is raised again at once, unless `retry` is set.
    """
    if library := prebuilt.find(recipe):
        with contextlib.suppress(BuildError):  # as where the system's libraries are older
            return import_library(recipe.name, library)
    try:
        return _load_or_build(recipe, retry)
    except BuildError as error:
        if recipe.toolkit is not None or not prebuilt.exists():  # only the CPU's are built ahead
            raise
        raise BuildError(
            "The kernels that were built at install time don't fit this torch, Python or machine: "
            f"install again, or let them be built now. {error}"
        ) from error


def prebuild() -> None:
    """Build the kernels into this copy of the package. setup.py calls it."""
    recipe = cpu_recipe()
    prebuilt.store(recipe, Path(str(_load_or_build(recipe, retry=True).__file__)))


def _load_or_build(recipe: Recipe, retry: bool) -> ModuleType:
    try:
        compiler = find_compiler()
        key = recipe.key(compiler)
        for entry in cache.entries(key):
            if library := cache.intact_library(entry):
                return import_library(recipe.name, library)

        from .builder import build  # Only a miss pays for these imports.

        with build(recipe, compiler, cache.writable_entry(key), retry=retry) as library:
            return import_library(recipe.name, library)
    except OSError as error:
        raise BuildError(
            f"{error}. Check that path and the free space, "
            "or set TORCH_EXTENSIONS_DIR to another folder."
        ) from error


def import_library(name: str, library: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"The built library does not load: {error}. Delete {library.parent} to build it again."
        ) from error
    return module
