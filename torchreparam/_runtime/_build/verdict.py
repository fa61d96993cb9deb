"""Have a library's kernels checked on each kind of card, once, and keep the verdict.

The check runs in a process of its own. A kernel that faults would leave the caller's CUDA context
unusable, and the caller may be anywhere: in a graph's capture, or in the middle of a seeded run.
"""

import contextlib
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .errors import BuildError, passing_cause
from .recipe import digest
from .toolchain import find_python

CHECK = Path(__file__).parents[2] / "_self_check"
WRONG = 70  # the check's exit status when it has found a kernel at fault
# Any other ending, such as on a busy card or at a signal from outside, is no verdict.
_FAILURES = (WRONG, -signal.SIGSEGV, -signal.SIGABRT, -signal.SIGFPE)
_PASSED = "passed\n"
_SECONDS = 600


class Subject(NamedTuple):
    """The module `name` in `library`, and the part of the kernels that it is to have."""

    name: str
    library: Path
    part: str


def require_pass(
    subject: Subject, cards: Mapping[str, Sequence[str]], folder: Path, *, retry: bool
) -> None:
    """Raise `BuildError` unless the kernels are right on each card. Verdicts lie in `folder`.

    `cards` maps a card's description to the devices that are one, in the order to try them.
    `retry` checks again after a failure.
    """
    for card, devices in cards.items():
        path = folder / f"{subject.library.stem}-{digest(card.encode())}.verdict"
        verdict = _read(path)
        if verdict is None or (retry and verdict != _PASSED):
            verdict = _decide(subject, devices, path, stale=verdict)
        if verdict != _PASSED:
            raise BuildError(
                f"The kernels failed their self-check on {card}: {verdict.splitlines()[-1]} The "
                f"whole output is in {path}. Please report it. "
                "`python -m torchreparam` checks again."
            )


def _read(path: Path) -> str | None:
    try:
        return path.read_text("utf-8", errors="replace") or None
    except OSError:
        return None


def _decide(subject: Subject, devices: Sequence[str], path: Path, stale: str | None) -> str:
    from .builder import lock
    from .progress import say

    with lock(path.parent):
        if (verdict := _read(path)) is not None and verdict != stale:
            return verdict
        for device in devices:
            say(f"checking the kernels of the GPU's part '{subject.part}' on {device}, once.")
            status, output = _run(subject, device)
            if status == 0 or (status in _FAILURES and not passing_cause(output)):
                break
        else:
            raise BuildError(
                f"The kernels' self-check could not run on {device} ({output.splitlines()[-1]}). "
                "Run `python -m torchreparam` once while the card is free."
            )
        verdict = _PASSED if status == 0 else output
        draft = path.with_suffix(f".{uuid.uuid4().hex}")  # Nodes may have the same process ids.
        # A cache that can't be written to only costs the next process the same check.
        with contextlib.suppress(OSError):
            try:
                draft.touch(0o664)
                draft.write_text(verdict, "utf-8")
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        return verdict


def command(subject: Subject, device: str) -> list[str]:
    # The parent's torch and package, wherever it found them. PYTHONPATH can't hold a `:`.
    folders = [str(CHECK.parents[1]), *map(os.path.abspath, sys.path)]
    program = (
        f"import os, runpy, sys; sys.path[:] = map(os.fsdecode, {[*map(os.fsencode, folders)]}); "
        "runpy.run_module('torchreparam._self_check', run_name='__main__')"
    )
    return [find_python(), "-c", program, *map(str, subject), device]


def _run(subject: Subject, device: str) -> tuple[int, str]:
    try:
        done = subprocess.run(
            command(subject, device),
            cwd=subject.library.parent,
            env={**os.environ, "TORCHREPARAM_BACKEND": "torch"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:  # With no verdict, every process would wait as long again.
        return WRONG, f"It did not end in {_SECONDS} seconds."
    return done.returncode, done.stdout.strip() or f"It ended with status {done.returncode}."
