"""Compile, link and load the CUDA kernels with no GPU, and look at what the compiler made of them.

It needs a CUDA build of torch. `make cuda-build` runs it. Each argument is a card, 80 for sm_80.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

from torchreparam._ops.engine.elementwise import OPS
from torchreparam._runtime import _build
from torchreparam._runtime._backend import ROWS
from torchreparam._runtime._build import builder, cuda, loader, parts, toolchain
from torchreparam._runtime._build.cards import targets_for


class Function(NamedTuple):
    name: str
    card: str
    spilled: int
    registers: int  # 0 for a function that kernels call


def functions(log: str) -> Iterator[Function]:
    """From what `ptxas -v` printed."""
    card = ""
    pattern = (
        r"entry function '\w+' for '(\w+)'|"
        r"properties for (\w+)\n.*?(\d+) bytes spill stores.*(?:\n.*Used (\d+) reg)?"
    )
    for entry, name, spilled, registers in re.findall(pattern, log):
        card = entry or card
        if name:
            yield Function(name, card, int(spilled), int(registers or 0))


def float32_matrix_kernels(ptx: str) -> dict[str, str]:
    """The PTX of each MatrixMap<Pass, DType::kFloat32>, by its name."""
    bodies = re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx, re.DOTALL)
    return {name: body for name, body in bodies if re.search(r"MatrixMap.*DTypeE2E", name)}


def problems(found: list[Function], matrices: dict[str, str], cards: list[int]) -> Iterator[str]:
    if {each.card for each in found} != {f"sm_{card}" for card in cards} or not matrices:
        yield "the compiler's output does not list the kernels"
    for each in found:
        if each.spilled:
            yield f"{each.name} spills {each.spilled} bytes on {each.card}"
    for name, body in matrices.items():
        for verb, what in ("ld", "load"), ("st", "store"):
            if not re.search(rf"\b{verb}\.global(\.\w+)*\.v4\.[fbu]32", body):
                yield f"{name} has no 16-byte {what}"


def recipe_for(part: str, cards: list[int], folder: str) -> _build.Recipe:
    """The package's own, but in fewer units, with flags that keep the PTX and have ptxas report."""
    targets = targets_for(divmod(card, 10) for card in cards)
    flags = [*targets, "-Xptxas=-v", "--keep", f"--keep-dir={folder}"]
    return cuda.with_toolkit(parts.recipe(part, shares=2), flags)


def build(recipe: _build.Recipe, folder: Path) -> str:
    """Gives the log. The cache is left out, since a hit would have none."""
    log = folder / "build.log"
    compiler = toolchain.find_compiler()
    if builder.run_child(recipe.plan(compiler), compiler, log) != 0:
        sys.exit(log.read_text())
    library = (folder / f"{recipe.name}.so").rename(folder / f"{recipe.part}.so")
    check_bindings(loader.import_library(recipe.import_name, library), recipe.part)
    return log.read_text()


def check_bindings(module: ModuleType, part: str) -> None:
    if module.instruction_set != "cuda" or module.serves(torch.ones(1)):
        raise AssertionError("the module is not the CUDA one")
    ops = {op.name for op in OPS if op.family == part}
    if {*module.elementwise_ops} != ops or hasattr(module, "score_classes") != (part == ROWS):
        raise AssertionError(f"the module of the part {part} does not bind just that part's ops")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", type=int, nargs="*", default=[80, 90])
    parser.add_argument("--parts", nargs="+", choices=parts.names(), default=parts.names())
    arguments = parser.parse_args()
    cards = arguments.cards
    with tempfile.TemporaryDirectory() as folder:
        try:
            recipes = [recipe_for(part, cards, folder) for part in arguments.parts]
        except _build.BuildError as error:
            print(f"The CUDA kernels can't be built here. {error}")
            return 1
        start = time.monotonic()
        log = "".join(build(recipe, Path(folder)) for recipe in recipes)
        seconds = time.monotonic() - start
        matrices = float32_matrix_kernels(
            "".join(path.read_text() for path in sorted(Path(folder).glob("*.ptx")))
        )
    toolkit = recipes[0].toolkit
    assert toolkit is not None
    found = list(functions(log))
    kernels = [each for each in found if each.registers]
    most = max((each.registers for each in kernels), default=0)
    print(f"nvcc {toolkit.version} in {toolkit.home}, torch {torch.__version__}")
    print(f"{', '.join(arguments.parts)}: loaded after {seconds:.0f} s")
    print(f"{len(kernels) // len(cards)} kernels, of at most {most} registers")
    faults = list(problems(found, matrices, cards))
    for fault in faults:
        print(subprocess.run(["c++filt"], input=fault, capture_output=True, text=True).stdout)
    if not faults:
        print(f"None spills. All {len(matrices)} float32 matrix kernels move 16 bytes at a time.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
