"""The JIT build, with the real compiler and real processes, on a source that compiles at once."""

import errno
import fcntl
import os
import pty
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from tiny_extension import entry_of, tiny_recipe, use_compiler

from torchreparam._runtime import _build
from torchreparam._runtime._build import builder, cache, toolchain

BUILDING = "building the kernels"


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


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(autouse=True)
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


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "zeroed": lambda data: data[:1000] + bytes(len(data) - 1000),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_library_is_replaced_and_never_loaded(recipe, cached, library, child, damage):
    cached.write_bytes(DAMAGE[damage](cached.read_bytes()))
    assert _build.load(recipe).team_size() >= 1
    assert child.runs == 1
    assert cached.read_bytes() == library.read_bytes()


def test_intact_file_that_does_not_load_is_a_build_error(recipe, tmp_path):
    (tmp_path / "text").write_text("not a library")
    entry_of(recipe).mkdir(parents=True)
    cache.publish(tmp_path / "text", entry_of(recipe))
    with pytest.raises(_build.BuildError, match=r"does not load.*Delete"):
        _build.load(recipe)


def test_read_only_cache_is_read_and_a_miss_is_built_elsewhere(recipe, cached, tmp_path):
    command = []
    if os.geteuid() == 0:
        if shutil.which("setpriv") is None:
            pytest.skip("root ignores permission bits, and there is no setpriv to make it obey")
        command = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {" ".join(command)} "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    after = f"""
assert module.__file__ == {str(cached)!r}
(recipe.root / "cpu/tiny.cpp").write_text("long count_threads() {{ return 1; }}")
assert Path({str(tmp_path / "tmp")!r}) in Path(_build.load(recipe).__file__).parents
_build.load(recipe)
"""
    folders = [cached.parent, *cached.parents[1:3]]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert finish(start_loading(recipe, after=after, python=python)).count(BUILDING) == 1
    finally:
        for folder in folders:
            folder.chmod(0o755)


def test_stand_in_that_others_can_write_to_is_not_trusted(recipe, library, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    stand_in = tmp_path / "tmp" / f"torchreparam-{os.getuid()}"
    (entry := stand_in / entry_of(recipe).name).mkdir(parents=True)
    shutil.copy(library, entry)
    stand_in.chmod(0o700)
    assert Path(_build.load(recipe).__file__).parent == entry
    stand_in.chmod(0o777)
    with pytest.raises(_build.BuildError, match="TORCH_EXTENSIONS_DIR to a writable"):
        _build.load(recipe)


@pytest.mark.parametrize("chosen", ["", "~/extensions"])
def test_user_with_no_home_gets_the_temporary_folder(recipe, child, tmp_path, monkeypatch, chosen):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", chosen)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    stand_in = tmp_path / "tmp" / f"torchreparam-{os.getuid()}"
    assert Path(_build.load(recipe).__file__).parents[1] == _build.cache_folder() == stand_in
    assert not (tmp_path / "~").exists()
    stand_in.chmod(0o777)
    with pytest.raises(_build.BuildError, match="not this user's alone"):
        _build.load(recipe)


@pytest.mark.parametrize("level", [0, 1, 2], ids=["library", "its folder", "the cache"])
def test_what_every_user_may_write_is_not_loaded(recipe, cached, child, capsys, level):
    exposed = [cached, *cached.parents][level]
    exposed.chmod(0o777)
    loaded = Path(_build.load(recipe).__file__)
    assert re.search(f"not loading .*{exposed}.*", message := capsys.readouterr().err)
    assert "every user may write" in message
    assert not any(each.stat().st_mode & 0o002 for each in (loaded, *loaded.parents[:2]))
    assert Path(_build.load(recipe).__file__) == loaded
    assert child.runs == 1


def test_sticky_cache_is_trusted_for_the_users_own_folders_alone(recipe, cached, monkeypatch):
    cached.parents[1].chmod(0o1777)
    assert Path(_build.load(recipe).__file__) == cached
    if os.geteuid() == 0:
        os.chown(cached.parent, 12345, -1)
    else:
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    assert cache.find(cached.parent.name) is None


def test_cache_that_a_group_shares_is_loaded(recipe, cached):
    for each in cached, *cached.parents[:2]:
        each.chmod(0o775)
    assert Path(_build.load(recipe).__file__) == cached


def test_build_under_an_open_umask_is_one_that_is_trusted(recipe, child, library, tmp_path, capsys):
    child.library = Path(shutil.copy(library, tmp_path))
    child.library.chmod(0o777)
    previous = os.umask(0)
    try:
        folders = [Path(_build.load(recipe).__file__).parent for _ in range(2)]
    finally:
        os.umask(previous)
    assert (folders, child.runs, capsys.readouterr().err) == ([entry_of(recipe)] * 2, 1, "")


def test_only_old_folders_are_removed_since_a_lock_may_be_one_nodes(recipe, child):
    for name, hours in ("build-live", 2), ("build-old", 25):
        (folder := entry_of(recipe) / name).mkdir(parents=True)
        os.utime(folder, (then := time.time() - 3600 * hours, then))
    _build.load(recipe)
    assert [each.name for each in entry_of(recipe).glob("build-*")] == ["build-live"]


def test_library_that_another_node_published_meanwhile_is_not_replaced(recipe, child, library):
    files = []
    child.meanwhile = lambda: files.append(os.stat(shutil.copy(library, entry_of(recipe))).st_ino)
    assert [os.stat(_build.load(recipe).__file__).st_ino] == files


def test_file_system_without_locks_still_builds(recipe, child, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (of_another_process := entry_of(recipe) / "build-other").mkdir(parents=True)
    assert _build.load(recipe).team_size() >= 1
    assert of_another_process.exists()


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
