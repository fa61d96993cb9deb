"""Each way to install, into a new environment outside the checkout."""

import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from environments import ROOT, Environment, copy_project, run

import torchreparam as tr

TORCH = f"torch=={torch.__version__.partition('+')[0]}"
pytestmark = pytest.mark.usefixtures("native")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_project(tmp_path_factory.mktemp("source") / "project")


def package(kind, source, folder):
    """What a user would hand to pip."""
    if kind == "git":
        clone = shutil.copytree(source, folder / "clone", ignore=shutil.ignore_patterns("build"))
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in ["init"], ["add", "."], [*identity, "commit", "-m", "All"]:
            run("git", *command, cwd=clone)
        return f"git+{clone.as_uri()}"
    if kind == "sdist":
        script = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
        run(sys.executable, "-c", script, cwd=source)
        return next(folder.glob("*.tar.gz"))
    Environment(folder / "builder").pip("wheel", "--no-deps", "-w", folder, source)
    (wheel,) = folder.glob("*-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    sources = [each for each in (ROOT / "csrc").rglob("*") if each.is_file()]
    assert {f"torchreparam/_csrc/{each.relative_to(ROOT / 'csrc')}" for each in sources} < names
    assert "torchreparam/py.typed" in names
    assert not any(name.endswith(".so") for name in names)
    return wheel


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_has_the_sources_of_the_checkouts_build(kind, source, tmp_path):
    """The cache's key is a digest of them, so it loads that build, and starts none."""
    expected, environment = tr.backend(), Environment(tmp_path / "venv")
    environment.install(package(kind, source, tmp_path))
    backend, library, messages = environment.use()
    assert backend == expected
    assert environment.folder not in library.parents
    assert "building" not in messages


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_with_only_its_declared_dependencies_builds_and_runs(kind, source, tmp_path):
    environment = Environment(tmp_path / "venv", bare=True)
    environment.pip("install", "--no-compile", TORCH, package(kind, source, tmp_path))
    backend, library, _ = environment.use(TORCH_EXTENSIONS_DIR=str(tmp_path / "cache"))
    assert backend == tr.backend()
    assert tmp_path / "cache" in library.parents
    shutil.rmtree(environment.folder)  # a gigabyte or more


@pytest.mark.slow
def test_the_docs_steps_build_ahead_of_time_in_a_bare_environment(source, tmp_path, no_compiler):
    environment = Environment(tmp_path / "venv", bare=True)
    needs = re.search(r"^pip install torch (.*)", (ROOT / "docs/building.md").read_text(), re.M)
    environment.pip("install", "--no-compile", TORCH, *shlex.split(needs[1]))
    environment.pip("install", "--no-build-isolation", source, TORCHREPARAM_BACKEND="native")
    assert environment.use(**no_compiler)[0] == tr.backend()
    shutil.rmtree(environment.folder)


@pytest.fixture(scope="module")
def prebuilt(source, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("prebuilt"))
    environment.install("--no-build-isolation", source, TORCHREPARAM_BACKEND="native")
    return environment


@pytest.fixture
def no_compiler(tmp_path):
    return {"PATH": str(tmp_path), "CXX": "", "TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}


def test_an_ahead_of_time_build_runs_with_no_compiler(prebuilt, no_compiler):
    backend, library, messages = prebuilt.use(**no_compiler)
    assert (backend, messages) == (tr.backend(), "")
    assert prebuilt.folder in library.parents
    assert not Path(no_compiler["TORCH_EXTENSIONS_DIR"]).exists()


@pytest.mark.parametrize("change", ["torch", "CPU"])
def test_it_steps_aside_and_says_why_after_a_change_of(prebuilt, no_compiler, change):
    if change == "torch":
        backend, _, messages = prebuilt.use("torch.version.git_version = '0' * 40", **no_compiler)
    elif tr.backend().startswith("avx"):
        backend, _, messages = prebuilt.use(ATEN_CPU_CAPABILITY="default", **no_compiler)
    else:
        pytest.skip("this CPU has one instruction set")
    assert backend == "torch"
    assert "built at install time don't fit" in messages


def test_a_damaged_one_gives_way_to_the_cache(prebuilt):
    (library,) = prebuilt.folder.rglob("_prebuilt/*/*.so")
    intact = library.read_bytes()
    library.write_bytes(intact[:4096])
    try:
        backend, used, _ = prebuilt.use()
    finally:
        library.write_bytes(intact)
    assert backend == tr.backend()
    assert prebuilt.folder not in used.parents


@pytest.mark.parametrize(("mode", "installs"), [("auto", True), ("torch", True), ("native", False)])
def test_with_no_compiler_only_mode_native_refuses_to_install(source, tmp_path, mode, installs):
    environment, missing = Environment(tmp_path / "venv"), str(tmp_path / "missing")
    done = environment.install(
        "--no-build-isolation", source, check=False, TORCHREPARAM_BACKEND=mode, CXX=missing
    )
    assert (done.returncode == 0) == installs
    assert ("No C++ compiler" in done.stdout + done.stderr) != installs
    assert not list(environment.folder.rglob("*.so"))
