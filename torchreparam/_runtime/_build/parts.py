"""The parts of the CUDA kernels: the core, each elementwise family, and the ops on rows.

Each is a whole extension module, linked from the core's objects and its own. So the backward of an
op lies in the library that ran its forward, and never has to wait for a build.
"""

import re

from .._backend import CORE, ROWS
from .recipe import FLAGS, Recipe, source_root

_FAMILY_SOURCE = "cuda/map/family.cu"


def families() -> dict[str, str]:
    """By each family's name, as `tanh_normal`, that of its list of ops in csrc/math/formulas.h."""
    lists = re.findall(r"\b(\w+)Ops\{\}", (source_root() / "math/formulas.h").read_text("utf-8"))
    return {re.sub(r"\B(?=[A-Z])", "_", each).lower(): f"{each}Ops" for each in lists}


def names() -> list[str]:
    return [CORE, *families(), ROWS]


def recipe(part: str, shares: int = 4) -> Recipe:
    """With no toolkit yet. A family is `shares` translation units, which compile side by side."""
    root = source_root()
    found = sorted(path.relative_to(root).as_posix() for path in root.glob("cuda/**/[!.]*.cu"))
    loops = [each for each in found if part == ROWS or not each.startswith("cuda/rows/")]
    generated = {}
    if part not in (CORE, ROWS):
        generated = {
            f"{part}-{share}.cu": (
                f"#define TR_FAMILY {families()[part]}\n#define TR_SHARE {share}\n"
                f'#define TR_SHARES {shares}\n#include "{_FAMILY_SOURCE}"\n'
            ).encode()
            for share in range(shares)
        }
    return Recipe(
        name="torchreparam_cuda",
        root=root,
        sources=("ops/module.cpp", "ops/cuda_runtime.cpp", *loops, *generated),
        flags=(*FLAGS, "-DTR_DEVICE_TYPE=CUDA"),
        hidden=("cpu",),
        generated=tuple(generated.items()),
        part=part,
    )
