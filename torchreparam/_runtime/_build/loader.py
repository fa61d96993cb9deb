"""Load an extension from the package or the cache, and have it built on a miss."""

import contextlib
import importlib.util
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from . import cache, prebuilt
from .errors import BuildError, passing_cause
from .recipe import Recipe
from .toolchain import find_compiler

# `dlopen` expands these names, and Python from 3.12 refuses bytes that the locale can't decode.
_UNLOADABLE = re.compile(r"\$\{?(ORIGIN|LIB|PLATFORM)|[\udc80-\udcff]")


def load(recipe: Recipe, *, retry: bool = False) -> ModuleType:
    """The module that `recipe` describes, or a `BuildError`. Safe across threads and processes.

    A recent failure of the same build is raised again at once, unless `retry` is set.
    """
    if module := load_prebuilt(recipe):
        return module
    try:
        return load_or_build(recipe, retry)
    except BuildError as error:
        if not prebuilt.exists():
            raise
        raise BuildError(
            "The kernels that were built at install time don't fit this torch, Python or machine: "
            f"install again, or let them be built now. {error}"
        ) from error


def load_prebuilt(recipe: Recipe) -> ModuleType | None:
    if library := prebuilt.find(recipe):
        with contextlib.suppress(BuildError, OSError):  # as where the system's libraries are older
            return import_library(recipe.import_name, library)
    return None


def load_or_build(recipe: Recipe, retry: bool) -> ModuleType:
    try:
        compiler = find_compiler()
        plan = recipe.plan(compiler)
        key = plan.key()
        if library := cache.find(key):
            return import_library(recipe.import_name, library)

        from .builder import build  # Only a miss pays for these imports.

        with build(plan, compiler, cache.writable_entry(key), retry=retry) as library:
            return import_library(recipe.import_name, library)
    except OSError as error:
        raise BuildError(
            passing_cause(str(error))
            or f"{error}. Check that path and the free space, "
            "or set TORCH_EXTENSIONS_DIR to another folder."
        ) from error


def import_library(name: str, library: Path) -> ModuleType:
    try:
        with _loadable(library) as path:
            spec = importlib.util.spec_from_file_location(name, path)
            assert spec is not None and spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    except ImportError as error:
        raise BuildError(
            f"The built library does not load: {error}. Delete {library.parent} to build it again."
        ) from error
    module.__file__ = str(library)
    return module


@contextlib.contextmanager
def _loadable(library: Path) -> Iterator[Path]:
    """The library's own path, or a short-lived link to it if that can't be loaded."""
    if not _UNLOADABLE.search(str(library)):
        yield library
        return
    parent = "/tmp" if _UNLOADABLE.search(tempfile.gettempdir()) else None
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        (link := Path(folder, library.name)).symlink_to(library.absolute())
        yield link
