"""What to build, and the key that names the result."""

import hashlib
import platform
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

import torch

from . import sources

FLAGS = (
    "-O2",
    "-ffp-contract=off",  # Only the source fuses, so a formula has the same bits in any loop.
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-g0",
    "-DAT_PER_OPERATOR_HEADERS",  # torch's headers then leave out some 2,000 operators.
    "-Wno-psabi",  # Vector types never cross the library's boundary.
)
_AVX2_FLAGS = ("-mavx2", "-mfma", "-mf16c")
_INSTRUCTION_SET_FLAGS = {
    "avx512": (*_AVX2_FLAGS, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
    "avx2": _AVX2_FLAGS,
    "neon": (),  # Every AArch64 CPU has it.
    "generic": ("-DTR_VECTOR_BYTES=16",),
}

CHILD_SCRIPT = Path(__file__).with_name("child.py")


class Toolkit(NamedTuple):
    """What compiles the `.cu` files of a recipe."""

    home: str
    version: str
    flags: tuple[str, ...]


class Recipe(NamedTuple):
    """One Python extension module. OpenMP's flags are not listed: the build probes for them."""

    name: str
    root: Path  # The include path.
    sources: tuple[str, ...]  # Relative to `root`.
    flags: tuple[str, ...]
    toolkit: Toolkit | None = None
    hidden: tuple[str, ...] = ()  # Folders of `root` that only a skipped `#if` may include from.
    generated: tuple[tuple[str, bytes], ...] = ()  # The name and text of sources that are no files.
    part: str = ""  # Tells apart the libraries of one name, which share their objects.

    @property
    def import_name(self) -> str:
        """pybind11 makes one module for each name. Python reads only the last word of it."""
        return f"{self.name}_{self.part}.{self.name}" if self.part else self.name

    def plan(self, compiler: Path | None) -> "Plan":
        """Reads the sources, and runs no program."""
        files = sources.read(self.root, self.sources, self.hidden, dict(self.generated))
        return Plan(self, self.tools(compiler), files)

    def key(self, compiler: Path | None) -> str:
        return self.plan(compiler).key()

    def tools(self, compiler: Path | None) -> str:
        """A digest of all that decides what the compiler makes of a source."""
        facts = (
            (self.name, self.flags, self.toolkit),
            digest(CHILD_SCRIPT.read_bytes()),
            compiler and _identity(compiler),
            (sys.version, EXTENSION_SUFFIXES[0]),
            (str(torch.__version__), torch.version.git_version, torch.version.cuda),
            torch.compiled_with_cxx11_abi(),
        )
        return digest(repr(facts).encode())


class Plan(NamedTuple):
    """A recipe with its files as they were at one reading. A build compiles these very bytes."""

    recipe: Recipe
    tools: str
    files: dict[str, sources.File]

    def key(self) -> str:
        """The name, and a digest of all that decides the library's contents."""
        files = sorted((name, digest(file.text)) for name, file in self.files.items())
        facts = self.tools, self.recipe.sources, files
        words = self.recipe.name, self.recipe.part, digest(repr(facts).encode())
        return "-".join(filter(None, words))


def _identity(compiler: Path) -> tuple[str, int, int]:
    program = compiler.resolve()
    status = program.stat()
    # Whole seconds, for container images keep no more.
    return str(program), status.st_size, int(status.st_mtime)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def cpu_recipe(instruction_set: str | None = None) -> Recipe:
    """The CPU kernels, by default for the best instruction set that this CPU has.

    Each instruction set has its own module name, so one process can load several.
    """
    if instruction_set is None:
        instruction_set = _best_instruction_set()
    if instruction_set not in _INSTRUCTION_SET_FLAGS:
        raise ValueError(
            f"instruction_set must be one of {list(_INSTRUCTION_SET_FLAGS)}, "
            f"but got {instruction_set!r}"
        )
    root = source_root()
    loops = sorted(path.relative_to(root).as_posix() for path in root.glob("cpu/**/[!.]*.cpp"))
    return Recipe(
        name=f"torchreparam_cpu_{instruction_set}",
        root=root,
        sources=("ops/module.cpp", *loops),
        flags=FLAGS + _INSTRUCTION_SET_FLAGS[instruction_set],
        hidden=("cuda",),
    )


def _best_instruction_set() -> str:
    if platform.machine() in ("aarch64", "arm64"):
        return "neon"
    # torch's own kernels of these names need every extension that our flags turn on.
    capability = torch.backends.cpu.get_cpu_capability()
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(capability, "generic")


def source_root() -> Path:
    """`csrc/` is inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    shipped = package / "_csrc"
    return shipped if shipped.is_dir() else package.parent / "csrc"
