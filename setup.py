"""Ships `csrc/` inside the package, for the kernels to be built at first use.

pip's build isolation holds no torch, and one fetched for it might not be the user's. Without
isolation the user's torch is at hand, and the kernels are built now, into the wheel.
"""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

MODE = os.environ.get("TORCHREPARAM_BACKEND") or "auto"
BUILDS_NOW = MODE != "torch" and find_spec("torch") is not None
# The import path goes in the arguments, because PYTHONPATH can't hold a folder with `:` in it.
PREBUILD = """
import sys
sys.path[:] = sys.argv[1:]
from torchreparam._runtime._build.ahead import prebuild
prebuild()
"""


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            package = Path(self.build_lib, "torchreparam")
            # What is left over from an earlier build would be compiled or shipped with the rest.
            for folder in ("_csrc", "_prebuilt"):
                shutil.rmtree(package / folder, ignore_errors=True)
            shutil.copytree("csrc", package / "_csrc")


class BuildKernels(build_ext):
    def run(self) -> None:
        if self.editable_mode or not BUILDS_NOW:
            return
        self.run_command("build_py")
        # The staged copy of the package builds itself, so the key is of the files that are shipped.
        path = [os.path.abspath(folder) for folder in (self.build_lib, *sys.path)]
        command = [sys.executable, "-B", "-c", PREBUILD, *path]
        if subprocess.run(command, cwd=self.build_lib).returncode != 0:
            if MODE == "native":
                raise SystemExit("torchreparam: the kernels could not be built, in mode 'native'.")
            self.warn("the kernels could not be built now, so they will be built at first use.")


class MaybeBinary(Distribution):
    def has_ext_modules(self) -> bool:
        """Decides whether the kernels' step runs, and whether the wheel is for one platform."""
        return BUILDS_NOW


setup(distclass=MaybeBinary, cmdclass={"build_py": BuildWithSources, "build_ext": BuildKernels})
