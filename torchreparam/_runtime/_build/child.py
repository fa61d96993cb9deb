"""The script that runs `torch.utils.cpp_extension`, in the current folder, for `builder`.

A process of its own keeps the changes to PATH and to `cpp_extension` from the user's, and loads
the library first, so that one that crashes is never published. It imports nothing of the package.
"""

import ctypes
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import sysconfig
import threading
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

_OPENMP_PROBE = """
#include <omp.h>
int team_size() {
  int size = 0;
#pragma omp parallel
  size = omp_get_num_threads();
  return size;
}
"""


def _stop_with_parent() -> None:
    os.read(0, 1)  # Nothing is ever written: this returns when the parent's end closes.
    os.killpg(os.getpid(), signal.SIGTERM)


def _openmp_flags(torch_folder: Path) -> tuple[list[str], str]:
    """The flags under which this compiler's OpenMP code runs on torch's runtime, or why none do.

    No runtime is named when linking, so the calls can resolve only to the one that torch loaded.
    A second one would ignore `torch.set_num_threads`, and mix its thread numbers with the first's.
    """
    Path("probe.cpp").write_text(_OPENMP_PROBE)
    compiler = os.environ["CXX"]
    compile_ = [compiler, "-c", "-fPIC", "probe.cpp", f"-I{torch_folder / 'include'}"]
    link = [compiler, "-shared", "probe.o", "-o", "probe.so", f"-L{torch_folder / 'lib'}"]
    if sys.platform == "darwin":
        flags = ["-Xpreprocessor", "-fopenmp"]
        link += ["-ltorch_cpu", "-undefined", "dynamic_lookup"]
    else:
        flags = ["-fopenmp"]
        link += ["-Wl,--no-as-needed", "-ltorch_cpu"]
    try:
        subprocess.run(compile_ + flags, check=True, capture_output=True)
        subprocess.run(link, check=True, capture_output=True)
        ctypes.CDLL("./probe.so", os.RTLD_NOW)
    except subprocess.CalledProcessError as error:
        return [], f"{error}\n{error.stderr.decode(errors='replace')}"
    except OSError as error:
        return [], str(error)
    return flags, ""


def _unit(key: str, source: str, threaded: bool) -> str:
    """A file that includes `source`. `cpp_extension` gives the object this file's base name.

    The key cannot know how the probe for OpenMP ended, so the name adds that.
    """
    unit = Path(f"{key}-{'openmp' if threaded else 'serial'}-{source.replace('/', '-')}")
    unit.write_text(f"#include <{source}>\n")
    return str(unit)


def _with_own_files(ninja_file: str) -> str:
    """The text, with each unit's include path, and with no step for an object that is here."""

    def step(found: re.Match[str]) -> str:
        line, target, key = found[0], found[1], found[2]
        if os.path.exists(target):
            return ""
        return f"{line}\n  cflags = -I{key} $cflags\n  cuda_cflags = -I{key} $cuda_cflags"

    return re.sub(r"^build ((\w+)-\S+\.o): .*", step, ninja_file, flags=re.MULTILINE)


def _with_plain_paths(ninja_file: str, folders: list[str]) -> str:
    """The text, with a link in the current folder in place of each folder that has an odd name.

    `cpp_extension` does not escape `$` or `:` for ninja, nor quote every path for the shell, and
    nvcc hands its arguments to a shell again.
    """
    for index, folder in enumerate(sorted(set(folders), key=len, reverse=True)):
        if shlex.quote(folder) != folder or ":" in folder or "," in folder:
            link = Path(f"folder-{index}")
            link.unlink(missing_ok=True)
            link.symlink_to(folder)
            for spelling in folder.replace(" ", "$ "), folder.replace("'", "'\"'\"'"), folder:
                ninja_file = ninja_file.replace(spelling, link.name)
    return ninja_file


def _import_from_here(name: str) -> None:
    """The path is relative, because Python and `dlopen` misread some folders' names too."""
    loader = ExtensionFileLoader(name, f"./{name}.so")
    loader.exec_module(module_from_spec(ModuleSpec(name, loader, origin=loader.path)))


def _build(
    name: str,
    sources: dict[str, str],
    flags: list[str],
    toolkit: list[Any] | None,
    ninja: str,
) -> None:
    ninja_folder = os.path.dirname(ninja)
    if os.pathsep in ninja_folder:  # PATH has no way to name such a folder.
        os.symlink(ninja_folder, "ninja-folder")
        ninja_folder = "ninja-folder"
    os.environ["PATH"] = os.pathsep.join([ninja_folder, *os.get_exec_path()])
    # ninja runs two more jobs than there are cores, which with few of them slows the longest unit.
    if sys.platform == "linux" and (cores := len(os.sched_getaffinity(0))) <= 4:
        os.environ.setdefault("MAX_JOBS", str(cores))

    import torch
    from torch.utils import cpp_extension

    torch_folder = Path(torch.__file__).parent
    include_paths = []
    if not (torch_folder / "include" / "pybind11").is_dir():
        import pybind11

        include_paths.append(pybind11.get_include())

    openmp, obstacle = ([], "") if toolkit else _openmp_flags(torch_folder)
    # The OpenMP runtime is reached through torch's libraries, so the linker must not drop them.
    link_flags = ["-Wl,--no-as-needed"] if sys.platform == "linux" else []

    folders = [
        os.getcwd(),
        *include_paths,
        str(torch_folder),
        sysconfig.get_path("include", scheme="posix_prefix"),
        os.path.dirname(os.environ["CXX"]),
        *(toolkit or [])[:1],
    ]
    # NVIDIA's wheels have the runtime under its versioned name alone.
    cudart = f" -l:libcudart.so.{str(torch.version.cuda).partition('.')[0]}"
    write = cpp_extension._maybe_write
    cpp_extension._maybe_write = lambda filename, new_content: write(
        filename,
        _with_own_files(_with_plain_paths(new_content.replace(" -lcudart", cudart), folders)),
    )
    cpp_extension._import_module_from_library = lambda *_, **__: _import_from_here(name)

    cpp_extension.load(
        name,
        [_unit(key, source, bool(openmp)) for key, source in sources.items()],
        extra_cflags=flags + openmp,
        # Flags that name the cards keep `cpp_extension` from looking for any.
        extra_cuda_cflags=toolkit and [*toolkit[-1], "-ccbin", shlex.quote(os.environ["CXX"])],
        extra_ldflags=link_flags,
        extra_include_paths=include_paths,
        build_directory=os.getcwd(),
        verbose=True,
    )
    if obstacle:
        print(f"The probe for OpenMP failed: {obstacle}")
        print(
            f"torchreparam: {os.environ['CXX']} can't use torch's OpenMP runtime, so the kernels "
            "will run on one thread. On Linux, CXX=g++ gives them all."
        )


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    job = json.loads(sys.argv[1])
    sys.path[:] = job.pop("import_path")  # The parent's torch, wherever it found it.
    _build(**job)
