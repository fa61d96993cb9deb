"""The `cuda` extra and the ahead-of-time build, with a CUDA torch from pip and no other nvcc.

`make cuda-wheels` runs it. It needs no GPU.
"""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from environments import ROOT, Environment, copy_project, run

from torchreparam._ops.engine.elementwise import OPS
from torchreparam._runtime._build import parts

TORCH = os.environ.get("CUDA_TORCH", "2.14.1")

LOAD = """
import json, sys, torch
from torchreparam._runtime._build import cuda, parts
assert torch.__version__.partition("+")[0] == sys.argv[1]
modules = {part: cuda.load(parts.recipe(part), [(9, 0)], retry=True) for part in sys.argv[2:]}
print(json.dumps({part: [each.__file__, dir(each)] for part, each in modules.items()}))
"""
TOOLKIT = """
import torch
from torchreparam._runtime._build.toolkit import find_toolkit
print(find_toolkit(torch.version.cuda)[0])
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    with pytest.MonkeyPatch.context() as patch:
        folders = [each for each in os.get_exec_path() if not shutil.which("nvcc", path=each)]
        patch.setenv("PATH", os.pathsep.join(folders))
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder / "cache"))
        for name in "CUDA_HOME", "CUDA_PATH":
            patch.delenv(name, raising=False)
        made = Environment(folder / "venv", bare=True)
        made.pip("install", "--no-compile", f"torch=={TORCH}")
        yield made
    shutil.rmtree(made.folder)


def load(environment, names, **variables):
    """Where each part's library lies. All are in one process, and each binds just its own ops."""
    done = run(environment.python, "-c", LOAD, TORCH, *names, cwd=environment.folder, **variables)
    found = json.loads(done.stdout)
    for part, (_, bound) in found.items():
        assert [op for op in OPS if op.name in bound] == [op for op in OPS if op.family == part]
        assert ("score_classes" in bound) == (part == "rows")
    return [Path(found[part][0]) for part in names]


def test_the_extra_brings_the_nvcc_that_builds_the_kernels(environment, tmp_path):
    environment.pip("install", f"{copy_project(tmp_path / 'project')}[cuda]")
    home = run(environment.python, "-c", TOOLKIT, cwd=environment.folder).stdout.strip()
    assert environment.folder in Path(home).parents
    for library in load(environment, ["core", "laplace"]):
        assert Path(os.environ["TORCH_EXTENSIONS_DIR"]) in library.parents


def test_kernels_that_were_built_ahead_of_time_load_with_no_compiler(environment, tmp_path):
    needs = re.findall(r"^pip install torch (.*)", (ROOT / "docs/building.md").read_text(), re.M)
    environment.pip("install", f"torch=={TORCH}", *shlex.split(" ".join(needs)))
    environment.install(
        "--no-build-isolation",
        copy_project(tmp_path / "project"),
        TORCHREPARAM_BACKEND="native",
        TORCH_CUDA_ARCH_LIST="6.0;7.0;9.0",
    )
    environment.pip("uninstall", "--yes", "nvidia-cuda-nvcc")
    empty = str(tmp_path / "empty")
    bare = {"PATH": empty, "CXX": "", "CUDA_HOME": empty, "TORCH_EXTENSIONS_DIR": empty}
    for library in load(environment, parts.names(), **bare):
        assert environment.folder in library.parents
    assert environment.use(**bare)[0] != "torch"
