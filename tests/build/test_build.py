"""The JIT build, with the real compiler and real processes, on a source that compiles at once."""

import os
import pty
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tiny_extension import BUILDING, entry_of, finish, start_loading, tiny_recipe, use_compiler

from torchreparam._runtime import _build
from torchreparam._runtime._build import toolchain

pytestmark = pytest.mark.usefixtures("private_folders")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_cached_load_is_silent_and_runs_no_build_tool(recipe, cached):
    before = """
def refuse(event, arguments):
    assert event not in ("subprocess.Popen", "os.system", "os.posix_spawn"), arguments
sys.addaudithook(refuse)
"""
    after = "assert 'torch.utils.cpp_extension' not in sys.modules"
    assert finish(start_loading(recipe, before=before, after=after)) == ""


def test_library_follows_torchs_thread_count(recipe, cached):
    macros = subprocess.check_output([toolchain.find_compiler(), "-dM", "-E", "-"], input=b"")
    if b"__clang__" in macros:
        pytest.skip("Clang's OpenMP code may not run on torch's runtime")
    module, threads = _build.load(recipe), torch.get_num_threads()
    try:
        for count in (1, 5):
            torch.set_num_threads(count)
            assert module.team_size() == count
    finally:
        torch.set_num_threads(threads)


def test_compiler_without_openmp_gives_one_thread_and_says_so(
    recipe, tmp_path, monkeypatch, capsys
):
    use_compiler(monkeypatch, tmp_path, 'case "$*" in *-fopenmp*) exit 1;; esac')
    assert _build.load(recipe).team_size() == 1
    assert "one thread" in capsys.readouterr().err


def test_processes_that_start_at_once_share_one_build(recipe):
    processes = [start_loading(recipe) for _ in range(3)]
    messages = "".join(finish(process) for process in processes)
    assert messages.count(BUILDING) == 1
    assert "waiting for another process" in messages
    assert "TORCHREPARAM_BACKEND=torch" in messages
    assert "\r" not in messages


def test_killed_build_stops_its_compiler_and_blocks_nobody(recipe, tmp_path, monkeypatch):
    stall, alive = tmp_path / "stall", tmp_path / "alive"
    stall.touch()
    os.mkfifo(alive)
    # The compiler holds the pipe open for as long as it lives.
    hang = f'if [ -e "{stall}" ]; then exec 3> "{alive}"; echo >&3; exec sleep 200; fi'
    use_compiler(monkeypatch, tmp_path, f'case "$*" in *ops-tiny.cpp*) {hang};; esac')
    with open(os.open(alive, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as pipe:
        with start_loading(recipe) as process:
            wait_until(lambda: pipe.read(1))
            process.kill()
        wait_until(lambda: pipe.read(1) == b"")
    assert list(entry_of(recipe).glob("build-*/build.ninja"))

    stall.unlink()
    assert _build.load(recipe).team_size() >= 1


def test_inactive_environment_with_odd_characters_in_every_path_shows_progress(
    tmp_path, monkeypatch
):
    home = tmp_path / "a b$c:d'e#f|g"
    recipe = tiny_recipe(home / "c d")
    (home / "venv").symlink_to(sys.prefix)
    python = home / "venv" / Path(sys.executable).relative_to(sys.prefix)
    use_compiler(monkeypatch, home, "")
    (tmp_path / "bin").mkdir()
    # Only what the compiler itself calls: a system ninja would hide the fault.
    for program in ("as", "ld"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(home / "e f"))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)

    screen, terminal = pty.openpty()
    spaced = f"import torch; assert ' ' in torch.__file__ or {sys.prefix == sys.base_prefix}"
    process = start_loading(recipe, before=spaced, python=python, stderr=terminal)
    status = process.wait(timeout=300)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert status == 0, shown
    assert re.search(r"\rtorchreparam: building, \d+ s \[\d/3\]", shown)


@pytest.mark.parametrize("name", ["\N{LATIN SMALL LETTER E WITH ACUTE}", "$LIB"])
def test_package_sources_and_cache_in_a_folder_that_loaders_misread(tmp_path, monkeypatch, name):
    home = tmp_path / name
    recipe = tiny_recipe(home / "csrc")
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(_build.__file__).parents[2], home / "torchreparam", ignore=unwanted)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(home / "cache"))
    monkeypatch.setenv("TMPDIR", str(home))
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setenv("PYTHONUTF8", "0")
    program = f"""
from pathlib import Path
from torchreparam._runtime import _build
assert Path.cwd() in Path(_build.__file__).parents
module = _build.load(_build.Recipe("tiny", Path("csrc"), {recipe.sources}, {recipe.flags}))
assert module.team_size() >= 1 and Path.cwd() / "cache" in Path(module.__file__).parents
"""
    finish(subprocess.Popen([sys.executable, "-c", program], cwd=home, stderr=subprocess.PIPE))
