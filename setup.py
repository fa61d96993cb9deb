"""Ships `csrc/` inside the package, and compiles nothing.

pip's build isolation may hold another torch than the user's, so the kernels are built at first use.
"""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithSources(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            shipped = Path(self.build_lib, "torchreparam", "_csrc")
            # A source left over from an earlier build would be compiled with the rest.
            shutil.rmtree(shipped, ignore_errors=True)
            shutil.copytree("csrc", shipped)


setup(cmdclass={"build_py": BuildWithSources})
