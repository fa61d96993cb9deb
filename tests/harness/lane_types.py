"""Builds and runs the torch-free programs of tests/native/ for each lane type and compiler."""

import functools
import os
import platform
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchreparam._runtime import _build
from torchreparam._runtime._build.recipe import digest

ROOT = Path(__file__).parents[2]
CSRC, NATIVE = ROOT / "csrc", ROOT / "tests" / "native"
SOURCES = {
    "math_probe": [NATIVE / "math_probe.cpp", CSRC / "cpu" / "tile.cpp"],
    "loops_probe": [NATIVE / "loops_probe.cpp", *sorted(CSRC.glob("cpu/**/*.cpp"))],
}


def flags_of(instruction_set):
    return _build.cpu_recipe(instruction_set).flags


HOST = _build.cpu_recipe().name.rpartition("_")[2]
HOST_FLAGS = flags_of(HOST)
CXX = os.environ.get("CXX", "c++")
ON_X86 = platform.machine() == "x86_64"
# Each compiler has warnings of its own, so they fail only in CI, whose compilers are known.
WARNINGS = ("-Wall", "-Werror") if os.environ.get("WARNINGS_ARE_ERRORS") else ("-Wall",)


@dataclass(frozen=True)
class LaneType:
    #: What the program must say that it is: the instruction set, and its lanes of float32.
    identity: str
    compiler: str
    flags: tuple[str, ...]
    #: The instruction sets that can run it, if it matters.
    hosts: tuple[str, ...] = ()
    emulator: tuple[str, ...] = ()
    lowered: bool = False
    #: Whether a multiply-add rounds once. All that do give the same bits in each element.
    fused: bool = HOST != "generic"

    def run(self, program, *arguments, data=b""):
        """Its output. Where this CPU can't run it, the test is skipped once it has compiled."""
        command = [*self.emulator, self.build(program), *map(str, arguments)]
        if self.hosts and HOST not in self.hosts:
            pytest.skip(f"it compiles, but running it needs a CPU with {self.hosts[0]}")
        return subprocess.run(command, input=data, stdout=subprocess.PIPE, check=True).stdout

    @functools.cache  # noqa: B019 (the instances are constants)
    def build(self, program):
        """The executable, which is kept under build/ for as long as its sources stay the same."""
        inputs = [*CSRC.glob("cpu/**/*.*"), *CSRC.glob("loops/*"), *CSRC.glob("math/**/*.h")]
        inputs += [*NATIVE.glob("*.h"), NATIVE / "avx512_halves.cpp", SOURCES[program][0]]
        version = subprocess.check_output([self.compiler, "--version"])
        facts = [self, version, WARNINGS, *(path.read_bytes() for path in sorted(inputs))]
        target = ROOT / "build" / "probes" / f"{program}-{digest(repr(facts).encode())}"
        if target.exists():
            return target
        target.parent.mkdir(parents=True, exist_ok=True)
        sources = SOURCES[program] + [NATIVE / "avx512_halves.cpp"] * self.lowered
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            objects = [Path(folder, f"{source.stem}.o") for source in sources]
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                list(pool.map(self.compile, sources, objects))
            linked = Path(folder, program)
            subprocess.run([self.compiler, *self.flags, *objects, "-o", linked], check=True)
            return linked.replace(target)

    def compile(self, source, target):
        command = [self.compiler, "-std=c++17", *WARNINGS, *self.flags, f"-I{CSRC}", source]
        if self.lowered:
            lower_avx512(command, target)
        else:
            subprocess.run([*command, "-c", "-o", target], check=True)


def lower_avx512(command, target):
    """Compiles AVX-512 source for a CPU that has only AVX2.

    Clang defines nearly every intrinsic by operations on vectors of any width, which its back end
    can split. The few that it keeps as instructions become calls into avx512_halves.cpp.
    """
    to_text = ["-S", "-emit-llvm", "-Xclang", "-disable-llvm-passes", "-o", "-"]
    text = subprocess.check_output([*command, *to_text], text=True)
    text = re.sub(r",?\+(avx512\w*|evex512)", "", text)
    text = re.sub(
        r"@llvm\.x86\.avx512\.([\w.]+)(.*)",
        lambda call: f"@halves_{call[1].replace('.', '_')}{call[2].replace(' immarg', '')}",
        text,
    )
    from_text = [command[0], *flags_of("avx2"), "-c", "-x", "ir", "-", "-o", target]
    subprocess.run(from_text, input=text, text=True, check=True)


def neon(compiler, *flags):
    flags = (*flags_of("neon"), *flags, "-static")
    return LaneType("neon 4", compiler, flags, emulator=("qemu-aarch64",), fused=True)


AVX2_HOSTS = ("avx2", "avx512")
WIDTH = {"avx512": 16, "avx2": 8}.get(HOST, 4)
SIXTEEN = (*(flag for flag in HOST_FLAGS if not flag.startswith("-D")), "-DTR_VECTOR_BYTES=64")
SANITIZE = ("-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

#: What the extension is built as on this machine. The other tests hold that to torch.
OWN = LaneType(f"{HOST} {WIDTH}", CXX, HOST_FLAGS)
LANE_TYPES = {
    "own": OWN,
    "scalar": LaneType(f"{HOST} 1", CXX, (*HOST_FLAGS, "-DSCALAR"), fused=True),
    "generic": LaneType("generic 4", CXX, flags_of("generic"), fused=not ON_X86),
    "generic-16": LaneType("generic 16", CXX, SIXTEEN),
    # GCC takes minutes over this one.
    "generic-16-sanitized": LaneType("generic 16", "clang++", (*SIXTEEN, *SANITIZE)),
    "neon-gcc": neon("aarch64-linux-gnu-g++"),
    "neon-clang": neon("clang++", "--target=aarch64-linux-gnu"),
    "avx2-clang": LaneType("avx2 8", "clang++", flags_of("avx2"), AVX2_HOSTS),
    "avx512-gcc": LaneType("avx512 16", "g++", flags_of("avx512"), ("avx512",)),
    "avx512-clang": LaneType("avx512 16", "clang++", flags_of("avx512"), ("avx512",)),
    "avx512-lowered": LaneType(
        "avx512 16", "clang++", flags_of("avx512"), AVX2_HOSTS, lowered=True
    ),
}
