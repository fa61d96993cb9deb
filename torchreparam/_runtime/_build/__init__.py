"""Find, build, cache and load a native extension.

`recipe` says what to build and `toolchain` with what. `cache` holds the results, and `loader`
reads them. On a miss, `builder` runs the script `child` in a process of its own, to compile the
`units` that no earlier build has. `sources` finds the files that each is made from. `cuda` adds
what a GPU needs, and `ahead` builds at install time.
"""

from .cache import cache_folder
from .errors import BuildError
from .loader import load
from .recipe import Recipe, cpu_recipe

__all__ = ["BuildError", "Recipe", "cache_folder", "cpu_recipe", "load"]
