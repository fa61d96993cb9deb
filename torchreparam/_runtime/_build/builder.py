"""Fill one cache entry: one process at a time, each build in a folder and a process of its own."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from . import cache, units
from .errors import BuildError, passing_cause
from .progress import Progress, say
from .recipe import CHILD_SCRIPT, Plan
from .toolchain import check_headers, find_ninja, find_python

_FAILURE_LOG = "failure.log"
# Long enough to spare a batch of jobs the wait, and finite so that a passing cause heals itself.
_FAILURE_LIFETIME_SECONDS = 24 * 60 * 60
# A lock may hold on one node alone, so only its age shows that a build's folder is abandoned.
_LONGEST_BUILD_SECONDS = 24 * 60 * 60
# Enough for the checkouts, environments and cards that share a cache to keep a build each.
_KEPT_ENTRIES = 32
# Any other signal comes from outside, or from a file that the disk could not back.
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE)
_POLL_SECONDS = 0.1
_HOW_TO_RETRY = "The next process will try again."
_HOW_TO_SKIP = "TORCHREPARAM_BACKEND=torch skips this and uses plain torch."


@contextlib.contextmanager
def build(plan: Plan, compiler: Path, entry: Path, *, retry: bool) -> Iterator[Path]:
    """Give the path of the library, which is good until the block ends."""
    failure_log = entry / _FAILURE_LOG
    # Even a retry accepts a failure that came while it waited, or n processes would fail in turn.
    forgiven = _failure_time(failure_log) if retry else None
    with lock(entry):
        if library := cache.trusted_library(entry):
            yield library
            return
        if _failure_time(failure_log) not in (None, forgiven):
            raise _failure(failure_log)
        _remove_old(entry.glob("build-*"), keep=0)
        _remove_old(cache.siblings(entry), keep=_KEPT_ENTRIES)

        with tempfile.TemporaryDirectory(
            prefix="build-", dir=entry, ignore_cleanup_errors=True
        ) as name:
            folder = Path(name)
            log, built = folder / "build.log", folder / f"{plan.recipe.name}.so"
            fetched = units.fetch_objects(plan, entry, folder)
            status = run_child(plan, compiler, log)
            if cause := _interruption(status, _read(log)):
                raise BuildError(f"The build could not finish: {cause} {_HOW_TO_RETRY}")
            same_tools = plan.recipe.tools(compiler) == plan.tools
            if same_tools:
                units.keep_objects(folder, fetched, entry)
            if status != 0:
                raise _failure(log.replace(failure_log))
            failure_log.unlink(missing_ok=True)
            if not same_tools:
                yield built  # The compiler was replaced meanwhile, so the key may not name it.
            else:
                # Another node may be running its own by now, and on NFS would lose a replaced file.
                yield cache.trusted_library(entry) or cache.publish(built, entry)


def _interruption(status: int, output: str) -> str | None:
    """The cause and the fix, if the build ended in a way that says nothing of the next one."""
    if status == 0:  # A build that lost its threads to such a cause must not be kept either.
        return passing_cause(output.partition("The probe for OpenMP failed")[2])
    if cause := passing_cause(output):
        return cause
    if status < 0 and -status not in _CRASHES:
        name = {each.value: each.name for each in signal.Signals}.get(-status, f"signal {-status}")
        return f"it was stopped by {name}. If memory ran out, set MAX_JOBS=1."
    if status > 0 and not output.strip():
        return f"it ended with status {status} and no output. Check the free space and memory."
    return None


def _remove_old(folders: Iterable[Path], *, keep: int) -> None:
    """Remove all but the `keep` latest, and spare any in which a build may be running."""
    times = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            times[folder] = folder.stat().st_mtime
    for folder in sorted(times, key=times.__getitem__, reverse=True)[keep:]:
        if time.time() - times[folder] > _LONGEST_BUILD_SECONDS:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def lock(entry: Path) -> Iterator[None]:
    """The system drops this lock when its holder dies, so a killed build blocks nobody."""
    with contextlib.ExitStack() as stack:
        # Where there are no locks, each process builds for itself: wasteful, but still right.
        with contextlib.suppress(OSError):
            file = stack.enter_context(open(entry / "lock", "a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                say(f"waiting for another process to build the kernels. {_HOW_TO_SKIP}")
                fcntl.flock(file, fcntl.LOCK_EX)
            # Closing would not release it if another thread forked meanwhile.
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield


def run_child(plan: Plan, compiler: Path, log: Path) -> int:
    """Build in the folder of `log`, with any objects that lie there. Return the exit status."""
    python, ninja = find_python(), find_ninja()
    check_headers()
    recipe, all_units = plan.recipe, units.of(plan)
    for unit in all_units:
        unit.copy_into(log.parent)
    job = {
        "name": recipe.name,
        "sources": {unit.key: unit.source for unit in all_units},
        "flags": recipe.flags,
        "toolkit": recipe.toolkit,
        "ninja": str(ninja),
        "import_path": [os.path.abspath(folder) for folder in sys.path],
    }
    environment = {
        **os.environ,
        "CXX": str(compiler),
        "LANGUAGE": "C",  # The compiler's messages are searched for their cause, in English.
        "NINJA_STATUS": "[%f/%t] ",
        # ccache can't hit from a new folder, and fails where the home folder is read-only.
        "TORCH_NO_COMPILER_WRAPPER": "1",
    }
    if recipe.toolkit:
        environment["CUDA_HOME"] = recipe.toolkit.home
    what, how = "the kernels", "once, in about a minute"
    if recipe.part:
        what, how = f"the kernels of the GPU's part '{recipe.part}'", "once, in a minute or two"
    elif any(log.parent.glob("*.o")):
        how = "where their sources have changed"
    say(f"building {what} in {log.parents[1]}, {how}. {_HOW_TO_SKIP}")
    output = b""
    with (
        Progress() as progress,
        subprocess.Popen(
            # In this way each path reaches the child as the same bytes, whatever the locale.
            [python, "-Xutf8", CHILD_SCRIPT, json.dumps(job, ensure_ascii=False)],
            cwd=log.parent,
            env=environment,
            stdin=subprocess.PIPE,  # The child stops when this closes, however we end.
            stdout=subprocess.PIPE,  # A file on a full disk would lose the words that say so.
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as child,
    ):
        assert child.stdout is not None
        os.set_blocking(child.stdout.fileno(), False)
        while child.poll() is None:
            output += child.stdout.read() or b""
            steps = re.findall(rb"^\[\d+/\d+\]", output, re.MULTILINE)
            progress.show(steps[-1].decode() if steps else "")
            time.sleep(_POLL_SECONDS)
        output += child.stdout.read() or b""
    log.write_bytes(output)
    for note in re.findall(r"^torchreparam: (.*)", _read(log), re.MULTILINE):
        say(note)
    return child.returncode


def _read(log: Path) -> str:
    return log.read_text("utf-8", errors="replace")


def _failure_time(log: Path) -> float | None:
    """When this build failed, if it did so recently."""
    try:
        written = log.stat().st_mtime
    except FileNotFoundError:
        return None
    return written if time.time() - written < _FAILURE_LIFETIME_SECONDS else None


def _failure(log: Path) -> BuildError:
    lines = _read(log).strip().splitlines()
    errors = [line for line in lines if re.search(r"\b(error|ld|fatal) *:", line)]
    excerpt = "".join(f"    {line[:300]}\n" for line in errors[:3] or lines[-5:])
    return BuildError(
        f"The build failed:\n{excerpt}The whole output is in {log}. Mend the cause, or set CXX "
        "to another compiler, then run `python -m torchreparam` to try again."
    )
