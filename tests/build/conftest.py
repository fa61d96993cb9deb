"""A tiny recipe, a cache of its own, and a stand-in for the process that compiles."""

import shutil
import tempfile
from pathlib import Path

import pytest
from tiny_extension import entry_of, tiny_recipe

from torchreparam._runtime import _build
from torchreparam._runtime._build import builder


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
