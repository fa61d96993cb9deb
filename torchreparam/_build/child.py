"""The script that runs `torch.utils.cpp_extension`, in the current folder, for `builder`.

A process of its own keeps the changes to PATH and to `cpp_extension` from the user's, and loads
the library first, so that one that crashes is never published. It imports nothing of the package.
"""

import ctypes
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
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


def _openmp_flags(torch_folder: Path) -> list[str]:
    """The flags, if any, under which this compiler's OpenMP code runs on torch's own runtime.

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
        ctypes.CDLL(os.path.abspath("probe.so"), os.RTLD_NOW)
    except (subprocess.CalledProcessError, OSError):
        return []
    return flags


def _unit(source: str) -> str:
    """A file that includes `source`, for `cpp_extension` names objects by the base name alone."""
    unit = Path(source.replace("/", "-"))
    unit.write_text(f"#include <{source}>\n")
    return str(unit)


def _build(
    name: str, root: str, sources: list[str], flags: list[str], toolkit: list[Any] | None
) -> None:
    import torch
    from torch.utils import cpp_extension

    torch_folder = Path(torch.__file__).parent
    include_paths = [root]
    if not (torch_folder / "include" / "pybind11").is_dir():
        import pybind11

        include_paths.append(pybind11.get_include())

    openmp = [] if toolkit else _openmp_flags(torch_folder)
    # The OpenMP runtime is reached through torch's libraries, so the linker must not drop them.
    link_flags = ["-Wl,--no-as-needed"] if sys.platform == "linux" else []

    # `cpp_extension` hands this path to the shell unquoted.
    if shlex.quote(cpp_extension.TORCH_LIB_PATH) != cpp_extension.TORCH_LIB_PATH:
        os.symlink(cpp_extension.TORCH_LIB_PATH, "torch-lib")
        cpp_extension.TORCH_LIB_PATH = "torch-lib"

    cpp_extension.load(
        name,
        [_unit(source) for source in sources],
        extra_cflags=flags + openmp,
        # Flags that name the cards keep `cpp_extension` from looking for any.
        extra_cuda_cflags=toolkit and [*toolkit[-1], "-ccbin", shlex.quote(os.environ["CXX"])],
        extra_ldflags=link_flags,
        extra_include_paths=include_paths,
        build_directory=os.getcwd(),
        verbose=True,
    )
    if not openmp and not toolkit:
        print(
            f"torchreparam: {os.environ['CXX']} can't use torch's OpenMP runtime, so the kernels "
            "will run on one thread. On Linux, CXX=g++ gives them all."
        )


if __name__ == "__main__":
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    job = json.loads(sys.argv[1])
    sys.path[:] = job.pop("import_path")  # The parent's torch, wherever it found it.
    _build(**job)
