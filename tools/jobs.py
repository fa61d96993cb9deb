"""Run commands side by side, each with a log, and leave none of their processes behind."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

PASSED = "passed"
_POLL_SECONDS = 0.05


class Job(NamedTuple):
    name: str  # also that of its log
    command: Sequence[str]
    variables: Mapping[str, str] = {}


class Result(NamedTuple):
    name: str
    outcome: str
    seconds: float
    log: str
    command: Sequence[str]


def run(
    jobs: Sequence[Job], cwd: Path, logs: Path, seconds: float
) -> Generator[Result, None, None]:
    """Each job's result as it ends. Those that outlast `seconds`, or this generator, are killed."""
    began = time.monotonic()
    running: list[tuple[Job, subprocess.Popen[bytes]]] = []

    def result(job: Job, outcome: str) -> Result:
        took = round(time.monotonic() - began, 1)
        return Result(job.name, outcome, took, str(logs / f"{job.name}.log"), job.command)

    try:
        for job in jobs:
            with open(logs / f"{job.name}.log", "wb") as log:
                try:
                    running.append((job, _start(job, cwd, log.fileno())))
                except OSError as error:
                    yield result(job, f"FAILED to start ({error})")
        while running:
            time.sleep(_POLL_SECONDS)
            for job, process in running.copy():
                status = process.poll()
                if status is None and time.monotonic() - began < seconds:
                    continue
                _kill_group(process)
                running.remove((job, process))
                failure = "FAILED to end" if status is None else f"FAILED with status {status}"
                yield result(job, PASSED if status == 0 else failure)
    finally:
        for _, process in running:
            _kill_group(process)


def _start(job: Job, cwd: Path, log: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        job.command,
        cwd=cwd,
        env={**os.environ, "PYTHONUNBUFFERED": "1", **job.variables},
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def _kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
