"""What a failed build says, and which failures are remembered."""

import fcntl
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from tiny_extension import BUILDING, entry_of, use_compiler

from torchreparam._runtime import _build
from torchreparam._runtime._build import builder, cache, toolchain

pytestmark = pytest.mark.usefixtures("private_folders")


def test_compile_error_is_quoted_and_remembered(recipe, capsys):
    (recipe.root / "cpu/tiny.cpp").write_text("#error the cause\n")
    for _ in range(2):
        with pytest.raises(_build.BuildError, match=r"(?s)the cause.*python -m torchreparam"):
            _build.load(recipe)
    assert capsys.readouterr().err.count(BUILDING) == 1


@pytest.mark.parametrize(("retry", "hours_later"), [(True, 0), (False, 25)])
def test_failure_is_retried_on_request_or_after_a_day(recipe, child, retry, hours_later):
    child.status = 1
    with pytest.raises(_build.BuildError, match="on purpose"):
        _build.load(recipe)
    log, then = entry_of(recipe) / "failure.log", time.time() - 3600 * hours_later
    os.utime(log, (then, then))
    child.status = 0
    assert _build.load(recipe, retry=retry).team_size() >= 1
    assert not log.exists()


def test_retry_accepts_a_failure_that_came_while_it_waited(recipe, child, monkeypatch):
    log = entry_of(recipe) / "failure.log"
    monkeypatch.setattr(fcntl, "flock", lambda *_: log.write_text("error: of the lock's holder"))
    with pytest.raises(_build.BuildError, match="of the lock's holder"):
        _build.load(recipe, retry=True)
    assert child.runs == 0


PASSING = [
    (-signal.SIGKILL, "", "SIGKILL"),
    (-signal.SIGXCPU, "[1/3] c++", "SIGXCPU"),
    (120, "", "status 120 and no output"),
    (1, "fatal error: error writing to /tmp/cc.s: No space left on device", "No space.*TMPDIR"),
    (1, "ld: final link failed: Disk quota exceeded", "quota.*TORCH_EXTENSIONS_DIR"),
    (1, "c++: fatal error: Killed signal terminated program cc1plus", "cc1plus.*MAX_JOBS"),
    (1, "clang: error: unable to execute command: Killed\nninja: stopped", "Killed.*MAX_JOBS"),
    (1, "virtual memory exhausted: Cannot allocate memory", "exhausted.*MAX_JOBS"),
    (1, "ninja: fatal: posix_spawn: Resource temporarily unavailable", "unavailable.*ulimit"),
    (1, "fatal error: normal.h: Stale file handle", "Stale.*disk"),
]


@pytest.mark.parametrize(("status", "output", "message"), PASSING)
def test_passing_cause_is_named_and_not_remembered(recipe, child, status, output, message):
    child.status, child.output = status, output
    with pytest.raises(_build.BuildError, match=message):
        _build.load(recipe)
    child.status, child.output = 0, None
    assert _build.load(recipe).team_size() >= 1


@pytest.mark.parametrize(
    ("status", "output"), [(-signal.SIGSEGV, ""), (1, 'error: no\n  12 | fail("out of memory");')]
)
def test_crash_or_error_in_the_source_is_remembered(recipe, child, status, output):
    child.status, child.output = status, output
    for _ in range(2):
        with pytest.raises(_build.BuildError, match="The build failed"):
            _build.load(recipe)
    assert child.runs == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is full")
def test_disk_that_is_too_full_for_the_log_is_named_and_not_remembered(recipe, monkeypatch):
    def on_a_full_disk(plan, compiler, log, real=builder.run_child):
        log.symlink_to("/dev/full")
        return real(plan, compiler, log)

    monkeypatch.setattr(builder, "run_child", on_a_full_disk)
    monkeypatch.setattr(builder, "find_python", lambda: shutil.which("echo"))
    with pytest.raises(_build.BuildError, match=r"No space left on device.*TMPDIR"):
        _build.load(recipe)
    assert [each.name for each in entry_of(recipe).iterdir()] == ["lock"]


def test_build_that_lost_its_threads_to_a_full_disk_is_not_kept(recipe, tmp_path, monkeypatch):
    fail = "echo 'cc1plus: No space left on device' >&2; exit 1"
    use_compiler(monkeypatch, tmp_path, f'case "$*" in *probe.cpp*) {fail};; esac')
    with pytest.raises(_build.BuildError, match="No space left on device"):
        _build.load(recipe)
    assert [each.name for each in entry_of(recipe).iterdir()] == ["lock"]


def test_build_whose_compiler_was_replaced_is_not_published(recipe, child, tmp_path, monkeypatch):
    use_compiler(monkeypatch, tmp_path, "")
    entry = entry_of(recipe)
    child.meanwhile = lambda: Path(os.environ["CXX"]).write_text("a new release")
    assert _build.load(recipe).team_size() >= 1
    assert cache.intact_library(entry) is None


MISSING = {
    "compiler": ("No C.. compiler was found on PATH. Install", {"CXX": "", "PATH": "/nowhere"}),
    "chosen compiler": ("CXX='/nowhere/g..'. Set CXX", {"CXX": "/nowhere/g++"}),
}


@pytest.mark.parametrize("missing", MISSING)
def test_missing_compiler_is_named_with_the_fix(recipe, monkeypatch, missing):
    message, variables = MISSING[missing]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(_build.BuildError, match=message):
        _build.load(recipe)


def test_missing_ninja_is_named_and_not_remembered(recipe, monkeypatch):
    monkeypatch.setenv("CXX", str(toolchain.find_compiler()))
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setitem(sys.modules, "ninja", None)
    with pytest.raises(_build.BuildError, match="pip install ninja"):
        _build.load(recipe)
    assert not (entry_of(recipe) / "failure.log").exists()


def test_missing_python_headers_are_named(recipe, monkeypatch):
    monkeypatch.setattr(toolchain.sysconfig, "get_path", lambda *_, **__: "/nowhere")
    with pytest.raises(_build.BuildError, match=r"Python\.h.*python3-dev"):
        _build.load(recipe)
