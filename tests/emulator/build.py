"""Build csrc/ops/ and csrc/cuda/ for the emulator, with the host's compiler.

It is a ninja project in build/emulator/, so its variants share what they can: torch's headers are
compiled once, and a mutant compiles only the files that it changes.
"""

import fcntl
import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path

import torch

from torchreparam._runtime._build import parts, toolchain

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
FOLDER = HERE.parents[1] / "build" / "emulator" / f"torch-{torch.__version__}"
MODULE = "torchreparam_emulated"

TORCH = Path(torch.__file__).parent
COMMON = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-Wno-psabi"]
WITH_TORCH = [
    "-std=c++20",
    "-O0",
    f"-DTORCH_EXTENSION_NAME={MODULE}",
    "-DTR_DEVICE_TYPE=PrivateUse1",
    f"-I{CSRC}",
    f"-isystem{TORCH / 'include'}",
    f"-isystem{TORCH / 'include/torch/csrc/api/include'}",
    f"-isystem{sysconfig.get_path('include')}",
]
# As under nvcc, csrc/math/ takes its one-lane type.
KERNEL = [
    "-xc++",
    "-std=c++17",  # as torch 2.11 has it
    "-O1",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-Wno-unknown-pragmas",
    "-D__CUDACC__",
    "-D__host__=",
    "-D__device__=",
    "-D__forceinline__=inline",
    *(["-march=native"] if platform.machine() == "x86_64" else []),
]
NORMAL = ["-DTR_FAMILY=NormalOps"]
SANITIZERS = [
    "-g1",
    "-fsanitize=address,undefined,float-cast-overflow",
    "-fno-sanitize-recover=all",
    "--param=asan-use-after-return=0",
]


def build(*, sanitize=False, mutation=None):
    """The library's path. `mutation` is (name, file in csrc/cuda/, text, its replacement)."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    variant = "sanitized" if sanitize else "plain"
    flags = [*KERNEL, *(SANITIZERS if sanitize else []), f"-I{HERE}"]
    units = {
        "module.o": (CSRC / "ops/module.cpp", WITH_TORCH),
        "device.o": (HERE / "device.cpp", WITH_TORCH),
        "grid.o": (HERE / "grid.cpp", ["-std=c++17", "-O2", "-U_FORTIFY_SOURCE"]),
        "census.o": (HERE / "census.cpp", ["-std=c++17"]),
    }
    library = f"{mutation[0] if mutation else variant}/{MODULE}.so"
    overlay = mutate(*mutation) if mutation else None
    for stem, source, macros in kernel_units():
        # Of the families, only the Normal's kernels get the fault, which is enough to show it.
        if overlay and mutation[1] in included_by(source) and macros in ([], NORMAL):
            own = overlay / source.relative_to(CSRC)
            units[f"{overlay.name}/{stem}.o"] = (
                own if own.exists() else source,
                [*flags, *macros, f"-I{overlay}", f"-I{CSRC}"],
            )
        else:
            units[f"{variant}/{stem}.o"] = source, [*flags, *macros, f"-I{CSRC}"]

    # The linker keeps the first copy of an inline function, and that has to be the mutant's.
    objects = sorted(units, key=lambda target: target.startswith(f"{variant}/"))
    compiler = toolchain.find_compiler()
    libraries = [f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch", "-ltorch_python"]
    lines = [
        f"rule compile\n  command = {compiler} -MMD -MF $out.d $flags -c $in -o $out",
        "  depfile = $out.d",
        f"rule link\n  command = {compiler} -shared $in -o $out $flags",
        f"build {library}: link {' '.join(objects)}",
        f"  flags = {shlex.join(libraries + (SANITIZERS if sanitize else []))}",
    ]
    for target, (source, own_flags) in units.items():
        lines.append(f"build {target}: compile {str(source).replace(' ', '$ ')}")
        lines.append(f"  flags = {shlex.join(COMMON + own_flags)}")
    with open(FOLDER / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (FOLDER / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = ["-j", os.environ["MAX_JOBS"]] if "MAX_JOBS" in os.environ else []
        subprocess.run([toolchain.find_ninja(), "--quiet", *jobs], cwd=FOLDER, check=True)
    return FOLDER / library


def kernel_units():
    """Each object's name, source and macros. family.cu makes one for each family, and one more."""
    for source in sorted(CSRC.glob("cuda/**/*.cu")):
        yield source.stem, source, []
        if source.name == "family.cu":
            for ops in parts.families().values():
                yield f"family-{ops}", source, [f"-DTR_FAMILY={ops}"]


def sanitized_environment():
    """Python is not built with the sanitizers, so their runtime has to be loaded before it."""
    compiler = toolchain.find_compiler()
    libraries = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return {**os.environ, "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}


def mutate(name, file, text, replacement):
    """A folder that comes before csrc/ on the include path, and holds the one changed file."""
    source = (CSRC / "cuda" / file).read_text()
    assert source.count(text) == 1, f"{text!r} is not once in {file}"
    changed, path = source.replace(text, replacement), FOLDER / name / "cuda" / file
    if not path.exists() or path.read_text() != changed:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(changed)
    return FOLDER / name


def included_by(source):
    """The paths, from csrc/cuda/, of this file and of all that it includes from there."""
    names = {source.relative_to(CSRC / "cuda").as_posix()}
    for line in source.read_text().splitlines():
        if line.startswith('#include "cuda/'):
            names |= included_by(CSRC / line.split('"')[1])
    return names
