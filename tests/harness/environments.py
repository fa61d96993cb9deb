"""New virtual environments, for the tests of installs."""

import os
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
USE = """
import torch
{before}
import torchreparam as tr
from torchreparam._runtime import _backend
loc = torch.zeros(3, requires_grad=True)
tr.Normal(loc, 1.0).rsample((5,)).sum().backward()
assert loc.grad.tolist() == [5, 5, 5]
print(tr.backend(), tr.__file__, getattr(_backend.extension(), "__file__", None), sep="\\n")
"""


def run(*command, cwd, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"TORCHREPARAM_BACKEND": "auto", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


class Environment:
    """Unless it is `bare`, it borrows our dependencies, which are slow to install. An editable
    torchreparam does not come with them, as a borrowed folder's own .pth files are not read."""

    def __init__(self, folder, bare=False):
        self.folder, self.python = folder, folder / "bin/python"
        venv.create(folder, with_pip=bare, symlinks=True)
        if not bare:
            borrowed = [str(Path(torch.__file__).parents[1]), *site.getsitepackages()]
            packages = sysconfig.get_path("purelib", "posix_prefix", {"base": folder})
            Path(packages, "borrowed.pth").write_text("\n".join(borrowed))

    def pip(self, *arguments, **options):
        return run(self.python, "-m", "pip", *arguments, cwd=self.folder, **options)

    def install(self, *arguments, **options):
        return self.pip("install", "--no-deps", "--ignore-installed", *arguments, **options)

    def use(self, before="", **variables):
        """The back end, the library's path and the messages of a small program."""
        done = run(self.python, "-c", USE.format(before=before), cwd=self.folder, **variables)
        backend, package, library = done.stdout.splitlines()
        assert self.folder in Path(package).parents
        return backend, Path(library), done.stderr


def copy_project(folder):
    """pip builds in the folder that it is given."""
    unwanted = shutil.ignore_patterns(".*", "build", "dist", "shared", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=unwanted)
