"""An extension that compiles at once, for the tests of the build."""

import subprocess
import sys
from pathlib import Path

from torchreparam._runtime import _build
from torchreparam._runtime._build import toolchain

# `team_size` shows whose OpenMP runtime the library uses. The two sources share a base name.
TINY_MODULE = """
#include <Python.h>
long count_threads();
static PyObject* team_size(PyObject*, PyObject*) { return PyLong_FromLong(count_threads()); }
static PyMethodDef methods[] = {{"team_size", team_size, METH_NOARGS, nullptr}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&definition); }
"""
TINY_LOOP = """
long count_threads() {
  long count = 0;
#pragma omp parallel reduction(+ : count)
  count += 1;
  return count;
}
"""
SOURCES = {"ops/tiny.cpp": TINY_MODULE, "cpu/tiny.cpp": TINY_LOOP}
BUILDING = "building the kernels"


def tiny_recipe(root):
    for source, text in SOURCES.items():
        (root / source).parent.mkdir(parents=True, exist_ok=True)
        (root / source).write_text(text)
    return _build.Recipe("tiny", root, tuple(SOURCES), _build.cpu_recipe().flags)


def entry_of(recipe):
    return _build.cache_folder() / recipe.key(toolchain.find_compiler())


def use_compiler(monkeypatch, folder, first):
    """Set CXX to a script that runs the shell code `first`, and then the real compiler."""
    script = folder / "wrapped-g++"
    script.write_text(f'#!/bin/sh\n{first}\nexec "{toolchain.find_compiler()}" "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))


def start_loading(recipe, *, before="", after="", python=sys.executable, **options):
    """A new Python process that loads `recipe`, with its stderr in a pipe unless told otherwise."""
    program = f"""
import sys
from pathlib import Path
sys.path.insert(0, {str(Path(_build.__file__).parents[3])!r})
from torchreparam._runtime import _build
{before}
recipe = _build.Recipe("tiny", Path({str(recipe.root)!r}), {recipe.sources}, {recipe.flags})
module = _build.load(recipe)
assert module.team_size() >= 1
{after}
"""
    options.setdefault("stderr", subprocess.PIPE)
    return subprocess.Popen([python, "-c", program], text=True, **options)


def finish(process):
    _, messages = process.communicate(timeout=300)
    assert process.returncode == 0, messages
    return messages
