"""What is built for which CPU, and the key that names the result."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_extension import entry_of, tiny_recipe

from torchreparam._runtime import _build
from torchreparam._runtime._build import toolchain

CHANGES = {
    "source": lambda recipe, compiler, patch: (recipe.root / "cpu/tiny.cpp").write_text(""),
    "compiler": lambda recipe, compiler, patch: compiler.write_text("a new release"),
    "python": lambda recipe, compiler, patch: patch.setattr(sys, "version", "4.0"),
    "torch": lambda recipe, compiler, patch: patch.setattr(torch, "__version__", "3.0"),
    "cuda": lambda recipe, compiler, patch: patch.setattr(torch.version, "cuda", "99.0"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_key_changes_with(recipe, tmp_path, monkeypatch, change):
    (compiler := tmp_path / "c++").touch()
    key = recipe.key(compiler)
    CHANGES[change](recipe, compiler, monkeypatch)
    assert recipe.key(compiler) != key


def test_key_covers_the_flags_but_not_where_the_sources_lie(recipe, tmp_path):
    compiler = toolchain.find_compiler()
    assert recipe._replace(flags=("-O0",)).key(compiler) != recipe.key(compiler)
    assert tiny_recipe(tmp_path / "moved").key(compiler) == recipe.key(compiler)


@pytest.mark.parametrize(
    ("machine", "capability", "name", "extensions"),
    [
        ("x86_64", "AVX512", "avx512", "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"),
        ("x86_64", "AVX2", "avx2", "avx2 fma f16c"),
        ("x86_64", "DEFAULT", "generic", ""),
        ("aarch64", "SVE256", "neon", ""),
        ("arm64", "DEFAULT", "neon", ""),
        ("ppc64le", "VSX", "generic", ""),
    ],
)
def test_cpu_recipe_targets_what_the_cpu_has(monkeypatch, machine, capability, name, extensions):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    recipe = _build.cpu_recipe()
    assert recipe.name == f"torchreparam_cpu_{name}"
    assert [flag[2:] for flag in recipe.flags if flag.startswith("-m")] == extensions.split()


def test_unknown_instruction_set_is_refused():
    with pytest.raises(ValueError, match=r"instruction_set.*'sse'"):
        _build.cpu_recipe("sse")


def test_installed_package_carries_its_sources(tmp_path):
    project = Path(__file__).parents[2]
    for name in ("torchreparam", "csrc"):
        shutil.copytree(project / name, tmp_path / name)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(project / name, tmp_path)
    subprocess.run(
        [sys.executable, "setup.py", "build_py", "--build-lib", "site/lib"],
        cwd=tmp_path,
        check=True,
    )
    program = "from torchreparam._runtime import _build; print(_build.cpu_recipe().root)"
    root = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path / "site/lib")
    shipped = _build.cpu_recipe()._replace(root=Path(root.decode().strip()))
    assert tmp_path / "site/lib/torchreparam" in shipped.root.parents
    assert entry_of(shipped) == entry_of(_build.cpu_recipe())
