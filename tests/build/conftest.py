"""A tiny recipe, a cache of its own, and stand-ins for a GPU and for the build's processes."""

import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny_extension import entry_of, tiny_recipe

from torchreparam._runtime import _backend, _build
from torchreparam._runtime._build import builder, verdict


@pytest.fixture
def private_folders(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)


@pytest.fixture
def recipe(tmp_path):
    return tiny_recipe(tmp_path / "csrc")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """One real build, for the tests to copy."""
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(folder))
        return Path(_build.load(tiny_recipe(folder / "csrc")).__file__)


@pytest.fixture
def cached(recipe, library):
    """A cache that holds a build of `recipe`. Gives the library's path."""
    entry_of(recipe).mkdir(parents=True)
    return Path(shutil.copy(library, entry_of(recipe)))


class FakeChild:
    """Stands in for the compiling process, where a test is about what happens around it."""

    def __init__(self, library):
        self.library, self.status, self.runs = library, 0, 0
        self.output = None
        self.meanwhile = lambda: None

    def __call__(self, plan, compiler, log):
        self.runs += 1
        self.meanwhile()
        usual = "error: on purpose" if self.status else ""
        log.write_text(usual if self.output is None else self.output)
        shutil.copy(self.library, log.with_name("tiny.so"))
        return self.status


@pytest.fixture
def child(library, monkeypatch):
    monkeypatch.setattr(builder, "run_child", fake := FakeChild(library))
    return fake


@pytest.fixture
def machine(monkeypatch):
    """A new process with two kinds of card, a torch for CUDA 99.1, and no toolkit that fits it."""
    loaded = {"cpu": _backend.extension()}  # first, since the version of CUDA is in its key
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6), (9, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", "ABA".__getitem__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    for name in "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    for name, value in {"_modules": loaded, "_failures": {}, "_warned": set()}.items():
        monkeypatch.setattr(_backend, name, value)
    return monkeypatch


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Stands in for the self-check's process, which then ends as `check.ending` says."""
    state = SimpleNamespace(ending="", devices=[], library=tmp_path / "kernels.so")

    def command(subject, device):
        state.devices.append(device)
        return [sys.executable, "-c", f"import os, sys; {state.ending}", device, subject.part]

    monkeypatch.setattr(verdict, "command", command)
    return state
