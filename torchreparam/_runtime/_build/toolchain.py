"""Find the programs and headers that a build needs, or say how to get them."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

from .errors import BuildError


def check_platform() -> None:
    if sys.platform == "win32":
        raise BuildError("The kernels need GCC or Clang on Linux or macOS. On Windows, use WSL.")


def find_compiler() -> Path:
    check_platform()
    chosen = os.environ.get("CXX")
    for name in [chosen] if chosen else ["c++", "g++", "clang++"]:
        if found := shutil.which(name):
            # Not resolved: Clang and ccache act on the name by which they were called.
            return Path(found).absolute()
    if chosen:
        raise BuildError(
            f"No C++ compiler was found at CXX={chosen!r}. "
            "Set CXX to the name or path of g++ or clang++, with no arguments, or unset it."
        )
    raise BuildError(
        "No C++ compiler was found on PATH. Install one (`apt install g++`, "
        "`dnf install gcc-c++` or `xcode-select --install`), or set CXX to its path."
    )


def find_ninja() -> Path:
    """The package's program comes first: it is off PATH unless its environment was activated."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        found = None
    else:
        found = shutil.which(os.path.join(BIN_DIR, "ninja"))
    found = found or shutil.which("ninja")
    if found is None:
        raise BuildError("ninja was not found. Install it with `pip install ninja`.")
    return Path(found).absolute()


def find_python() -> str:
    """This interpreter, if it can start another like it."""
    # In a frozen application, `sys.executable` would start the application again.
    if not sys.executable or getattr(sys, "frozen", False):
        raise BuildError(
            "This embedded Python can't start a build. "
            "Fill the cache by running `python -m torchreparam` with the same Python and torch."
        )
    return sys.executable


def check_headers() -> None:
    headers = Path(sysconfig.get_path("include", scheme="posix_prefix"))
    if not (headers / "Python.h").is_file():
        raise BuildError(
            f"Python.h is not in {headers}. "
            "Install Python's headers (`apt install python3-dev` or `dnf install python3-devel`)."
        )
