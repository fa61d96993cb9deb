"""What an edit builds again: each library's key, the objects that are reused, the cache's size."""

import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from tiny_extension import entry_of, tiny_recipe, use_compiler

from torchreparam._runtime import _build
from torchreparam._runtime._build import builder, cache, parts, recipe, units

MODULE, LOOP = "ops/tiny.cpp", "cpu/tiny.cpp"


def append(path, text="// an edit\n"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)


def test_each_library_has_its_own_devices_files_and_all_that_are_shared(tmp_path):
    root = Path(shutil.copytree(recipe.source_root(), tmp_path / "csrc"))
    recipes = {"cpu": _build.cpu_recipe(), "cuda": parts.recipe("rows")}
    recipes = {device: each._replace(root=root) for device, each in recipes.items()}
    keys = {device: each.key(None) for device, each in recipes.items()}
    changed = {}
    for path in root.glob("*/**/[!.]*.*"):
        text = path.read_bytes()
        append(path)
        devices = {device for device, each in recipes.items() if each.key(None) != keys[device]}
        changed.setdefault(path.relative_to(root).parts[0], set()).add(frozenset(devices))
        path.write_bytes(text)
    assert set().union(*changed["cpu"]) == {"cpu"}
    assert set().union(*changed["cuda"]) == {"cuda"}
    assert {"cpu", "cuda"} in changed["math"] & changed["ops"]


@pytest.mark.parametrize(
    ("line", "header", "covered"),
    [
        ('#include "math/a.h"', "math/a.h", True),
        ("  #  include<math/a.h>", "math/a.h", True),
        ('#include "beside it.h"', "cpu/beside it.h", True),
        ('#include "../math/a.h"', "math/a.h", True),
        ('#if __has_include("math/a.h")\n#endif', "math/a.h", True),
        ('#include "math/circle.h"', "math/a.h", True),
        ("", "math/a.h", False),
        ('#if 0\n#include "cpu/../cuda/a.h"\n#endif', "cuda/a.h", False),
    ],
)
def test_keys_cover_the_headers_that_a_unit_includes(tmp_path, line, header, covered):
    tiny = tiny_recipe(tmp_path)._replace(hidden=("cuda",))
    append(tmp_path / LOOP, line)
    append(tmp_path / "math/circle.h", '#include "circle.h"\n#include "a.h"\n')
    keys = []
    for _ in range(3):  # with no header, then a new one, then an edited one
        plan = tiny.plan(None)
        keys.append((plan.key(), *(unit.key for unit in units.of(plan))))
        append(tmp_path / header)
    library, module, loop = (len(set(column)) for column in zip(*keys, strict=True))
    assert (library, module, loop) == ((3, 1, 3) if covered else (1, 1, 1))


class Checkout:
    """Sources whose module returns the number in a header, and a compiler that keeps a list."""

    def __init__(self, folder, patch):
        self.recipe = tiny_recipe(folder / "csrc")
        self.header, self.calls = folder / "csrc/math/number.h", folder / "calls"
        append(self.header, "#define NUMBER 1\n")
        loop = '#include "math/number.h"\nlong count_threads() { return NUMBER; }\n'
        (self.recipe.root / LOOP).write_text(loop)
        self.cache = folder / "cache"
        patch.setenv("TORCH_EXTENSIONS_DIR", str(self.cache))
        patch.setenv("CALLS", str(self.calls))

    def set_number(self, number):
        """The file keeps its size and its time."""
        status = self.header.stat()
        self.header.write_text(f"#define NUMBER {number}\n")
        os.utime(self.header, ns=(status.st_atime_ns, status.st_mtime_ns))

    def load(self):
        """The number that the library returns, and the sources that were compiled for it."""
        self.calls.write_text("")
        number = _build.load(self.recipe).team_size()
        calls = self.calls.read_text()
        return number, [each for each in self.recipe.sources if each.replace("/", "-") in calls]

    def fetch(self):
        """The sources whose objects a build would be given."""
        compiler, entry = Path(os.environ["CXX"]), entry_of(self.recipe)
        (folder := self.cache / "build").mkdir()
        names = " ".join(units.fetch_objects(self.recipe.plan(compiler), entry, folder))
        return [each for each in self.recipe.sources if each[:-4].replace("/", "-") in names]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """One real build, of another checkout."""
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        script = 'echo "$*" >> "$CALLS"\ncase "$*" in *${REFUSE:-?never}*) exit 1;; esac'
        use_compiler(patch, folder, script)
        other = Checkout(folder, patch)
        assert other.load() == (1, [MODULE, LOOP])
        return other.cache, os.environ["CXX"]


@pytest.fixture
def checkout(first, tmp_path, monkeypatch):
    """A checkout whose cache holds that build."""
    made = Checkout(tmp_path, monkeypatch)
    shutil.copytree(first[0], made.cache)
    monkeypatch.setenv("CXX", first[1])
    monkeypatch.setenv("MAX_JOBS", "2")  # Both units start before either can fail.
    return made


def test_edit_compiles_only_the_units_that_include_it(checkout):
    earlier = entry_of(checkout.recipe)
    checkout.set_number(2)
    assert checkout.load() == (2, [LOOP])
    shutil.rmtree(earlier)
    assert checkout.fetch() == [MODULE, LOOP]


def test_edit_during_a_build_does_not_reach_it(checkout, monkeypatch):
    def edit_and_undo(*arguments, real=builder.run_child):
        checkout.set_number(3)
        status = real(*arguments)
        checkout.set_number(2)
        return status

    monkeypatch.setattr(builder, "run_child", edit_and_undo)
    checkout.set_number(2)
    assert checkout.load() == (2, [LOOP])


def test_header_outside_a_units_key_fails_to_compile_and_the_other_objects_are_kept(checkout):
    append(checkout.recipe.root / MODULE, '#define NAME "math/number.h"\n#include NAME\n')
    checkout.set_number(2)
    with pytest.raises(_build.BuildError, match=r"ops/tiny\.cpp:\d+.*math/number\.h"):
        checkout.load()
    assert checkout.fetch() == [LOOP]


def test_what_a_failed_compiler_left_is_not_kept(checkout, tmp_path, monkeypatch):
    leave_a_part = 'for last; do :; done; case "$last" in *cpu-tiny.o) : > "$last"; exit 1;; esac'
    use_compiler(monkeypatch, tmp_path, leave_a_part)
    with pytest.raises(_build.BuildError, match="The build failed"):
        checkout.load()
    assert checkout.fetch() == [MODULE]


def test_objects_with_openmp_do_not_serve_a_build_without(checkout, monkeypatch):
    if not any(checkout.cache.rglob("*-openmp-*.o")):
        pytest.skip("this compiler's OpenMP code does not run on torch's runtime")
    monkeypatch.setenv("REFUSE", "-fopenmp")
    checkout.set_number(2)
    assert checkout.load() == (2, [MODULE, LOOP])


def kept(checkout):
    return next(checkout.cache.rglob("*ops-tiny.o"))


SPOILERS = {
    "flags": lambda it, patch: setattr(it, "recipe", it.recipe._replace(flags=("-O0",))),
    "compiler": lambda it, patch: use_compiler(patch, it.cache, ""),
    "torch": lambda it, patch: patch.setattr(torch, "__version__", "3.0"),
    "include path": lambda it, patch: patch.setenv("CPATH", "/elsewhere"),
    "damage": lambda it, patch: kept(it).write_bytes(kept(it).read_bytes()[:-1]),
    "open file": lambda it, patch: kept(it).chmod(0o666),
    "open folder": lambda it, patch: kept(it).parent.chmod(0o777),
}


@pytest.mark.parametrize("spoiler", [None, *SPOILERS])
def test_object_is_reused_unless_spoiled_by(checkout, monkeypatch, spoiler):
    checkout.set_number(2)
    if spoiler:
        SPOILERS[spoiler](checkout, monkeypatch)
    assert checkout.fetch() == ([] if spoiler else [MODULE])


@pytest.mark.parametrize(("hours", "left"), [(25, 32), (1, 42)])
def test_build_removes_the_entries_that_are_longest_unused(checkout, monkeypatch, hours, left):
    def age(folder, seconds):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (then := time.time() - 3600 * hours - seconds, then))

    used = entry_of(checkout.recipe)
    for index in range(40):
        age(used.with_name(f"tiny-{index}"), index)
    age(used, 100)
    age(another_module := used.with_name("tiny_cuda-0"), 100)
    checkout.load()
    checkout.set_number(2)
    monkeypatch.setattr(builder, "run_child", lambda *given: given[-1].write_text("error: no"))
    with pytest.raises(_build.BuildError, match="The build failed"):
        checkout.load()
    names = {each.name for each in cache.siblings(used)}
    assert names == {used.name, entry_of(checkout.recipe).name} | {
        f"tiny-{index}" for index in range(left - 2)
    }
    assert another_module.exists()
