"""All that only a GPU can show, in stages that each run alone and need no network.

    first       the self-check, memcheck on it, and the benchmark beside eager torch
    tests       the tests of the ops, with streams and graph capture
    sanitizers  every tool of compute-sanitizer
    benchmark   the benchmark beside torch.compile too

Each builds what is missing, and leaves its logs and `results.json` in a folder under `--out`.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))  # Nothing has to be installed.

from tools import jobs  # noqa: E402
from tools.jobs import Job  # noqa: E402
from torchreparam._runtime._build import parts  # noqa: E402

SELF_CHECK = "test_the_self_check_passes"  # It launches every kernel.
# What each tool of compute-sanitizer is run on.
SANITIZED = {
    "memcheck": f"{SELF_CHECK} or test_flat_sizes or test_any_layout",
    "initcheck": SELF_CHECK,
    "racecheck": SELF_CHECK,
    "synccheck": SELF_CHECK,
}
CARD = "import torch; print(torch.cuda.get_device_name(), torch.__version__)"
CPU_BUILD = "import torchreparam as tr; print(tr.backend())"


class Step(NamedTuple):
    """Jobs that run side by side. They may take this share of the time that the stage has left."""

    jobs: Sequence[Job]
    share: float = 1.0
    is_needed: bool = False  # by the steps that follow


class Stages:
    def __init__(self, rehearse: bool, shards: int, sample: int) -> None:
        self.rehearse, self.shards, self.sample = rehearse, shards, sample

    def build(self) -> list[Step]:
        """The other parts reuse the core's objects."""
        cpu = python("build-cpu", "-c", CPU_BUILD)
        if self.rehearse:
            program = "from tests.emulator.build import build; print(build())"
            return [Step([cpu, python("build-emulator", "-c", program)], is_needed=True)]
        core, *others = (
            python(f"build-{part}", "-m", "tools.unchecked", "--build", part)
            for part in parts.names()
        )
        return [
            Step([python("card", "-c", CARD)], is_needed=True),
            Step([cpu, core], is_needed=True),
            Step(others, is_needed=True),
        ]

    def first(self) -> list[Step]:
        # Each part has a process, so that one's fault, which CUDA never forgets, hides no other.
        blocking = {"CUDA_LAUNCH_BLOCKING": "1"}
        chosen = {
            part: f"tests/device/test_parts.py::{SELF_CHECK}[{part}]" for part in parts.names()
        }
        checks = [
            self.pytest(f"self-check-{part}", test, **blocking) for part, test in chosen.items()
        ]
        checks += [
            self.sanitized("memcheck", f"memcheck-{part}", test) for part, test in chosen.items()
        ]
        checks.append(python("report", "-m", "torchreparam"))
        return [Step(checks, share=0.6), Step([self.timed("eager")])]

    def tests(self) -> list[Step]:
        count = self.shards * self.sample
        shards = [self.pytest(f"shard-{i}", "--shard", f"{i}/{count}") for i in range(self.shards)]
        return [Step(shards)]

    def sanitizers(self) -> list[Step]:
        chosen = "tests/device", "-k"
        return [
            Step([self.sanitized(tool, tool, *chosen, each) for tool, each in SANITIZED.items()])
        ]

    def benchmark(self) -> list[Step]:
        return [Step([self.timed("eager", "compile")])]

    def pytest(self, name: str, *arguments: str, **variables: str) -> Job:
        device = "emulated" if self.rehearse else "cuda"
        options = "--exitfirst", "-v", "--tb=short", "-p", "no:cacheprovider", "--device", device
        command = "-m", "tools.unchecked", "pytest", *options, *arguments
        return python(name, *command, OMP_NUM_THREADS="1", **variables)

    def sanitized(self, tool: str, name: str, *arguments: str) -> Job:
        # Tensors that share one allocation would hide an overrun from the sanitizer.
        job = self.pytest(name, *arguments, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        if self.rehearse:
            return job
        in_toolkit = f"{os.environ.get('CUDA_HOME') or '/usr/local/cuda'}/bin/compute-sanitizer"
        sanitizer = shutil.which("compute-sanitizer") or in_toolkit
        options = ["--tool", tool, "--error-exitcode", "1"]
        # initcheck has to see the writes of torch's kernels too.
        options += [] if tool == "initcheck" else ["--kernel-name", "kns=torchreparam"]
        return job._replace(command=[sanitizer, *options, *job.command])

    def timed(self, *peers: str) -> Job:
        small = ["--device", "cpu", "--shrink", "4096", "--rounds", "1"] if self.rehearse else []
        command = "-m", "tools.unchecked", "benchmarks.gpu", *small, "--peers", *peers
        return python("benchmark", *command)


def python(name: str, *arguments: str, **variables: str) -> Job:
    return Job(name, [sys.executable, *arguments], {"TORCHREPARAM_BACKEND": "native", **variables})


def run_stage(steps: Sequence[Step], folder: Path, seconds: float) -> bool:
    """`results.json` is written after each job, so a run that is cut short leaves its findings."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    outcomes = {job.name: {"outcome": "NOT RUN"} for step in steps for job in step.jobs}

    def record() -> bool:
        passed = all(each["outcome"] == jobs.PASSED for each in outcomes.values())
        text = json.dumps({"passed": passed, "jobs": outcomes}, indent=2)
        (folder / "results.json").write_text(f"{text}\n")
        return passed

    record()
    for step in steps:
        left = deadline - time.monotonic()
        if left <= 0:
            print("The stage's time is up. `--minutes` gives it more.", flush=True)
            break
        with contextlib.closing(jobs.run(step.jobs, ROOT, folder, left * step.share)) as results:
            for result in results:
                outcomes[result.name] = report(result)._asdict()
                record()
        if step.is_needed and any(
            outcomes[job.name]["outcome"] != jobs.PASSED for job in step.jobs
        ):
            break
    return record()


def report(result: jobs.Result) -> jobs.Result:
    """Prints the outcome. The cause of a failure is at the start of a log or at its end."""
    output = Path(result.log).read_text(errors="replace")
    if "Device not supported" in output:
        result = result._replace(outcome="NOT RUN, as compute-sanitizer does not support the card")
    lines = output.splitlines()
    if result.outcome == jobs.PASSED and result.name != "benchmark":
        lines = lines[-1:]
    elif len(lines) > 40:
        lines = [*lines[:15], f"... the rest is in {result.log}", *lines[-25:]]
    heading = f"{result.name}: {result.outcome}, {result.seconds:.0f} s"
    print("\n    ".join([heading, *lines]), flush=True)
    return result


def main() -> int:
    names = ["first", "tests", "sanitizers", "benchmark"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="stage", help="by default, all")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--minutes", type=float, help="for each stage: 7.5, or no end to rehearse")
    parser.add_argument("--shards", type=int, default=min(6, os.cpu_count() or 1))
    parser.add_argument(
        "--sample", type=int, default=1, metavar="N", help="of the stage `tests`, run every Nth"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="on the emulator, with no compute-sanitizer"
    )
    given = parser.parse_args()
    if unknown := {*given.stages} - {*names}:
        parser.error(f"there is no stage {', '.join(sorted(unknown))}: choose from {names}")
    if min(given.shards, given.sample) < 1:
        parser.error("--shards and --sample must be positive")
    minutes = given.minutes or (math.inf if given.rehearse else 7.5)
    for number in signal.SIGTERM, signal.SIGHUP:  # Unwinding ends the jobs.
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    stages, passed = Stages(given.rehearse, given.shards, given.sample), True
    for name in given.stages or names:
        folder = given.out.absolute() / name
        print(f"== {name}, with logs in {folder}", flush=True)
        passed &= run_stage([*stages.build(), *getattr(stages, name)()], folder, 60 * minutes)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
