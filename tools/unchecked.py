"""Run a module, as `python -m` does, on CUDA kernels that have not had their self-check.

A kernel that fails it is the very one to test, sanitize and time. Run this from the repository's
root: `python -m tools.unchecked pytest --device cuda`. With `--build PART` it builds that part.
"""

import runpy
import sys
from types import ModuleType

from torchreparam._runtime import _backend
from torchreparam._runtime._build import cards, cuda, parts


def load_unchecked(part: str, *, retry: bool) -> ModuleType:
    return cuda.load(parts.recipe(part), cards.present(), retry=retry)


def main() -> None:
    cuda.load_checked = load_unchecked
    del sys.argv[0]
    if sys.argv[0] == "--build":
        sys.exit(_backend.load("cuda", sys.argv[1], retry=True))
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
