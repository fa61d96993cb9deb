"""All that only a GPU can show, in under ten minutes and with no network. `make gpu-check` runs it.

With `--rehearse`, the same steps run on the emulator, but for compute-sanitizer.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Of the ten minutes. The rest is for the build.
TEST_SECONDS, BENCHMARK_SECONDS = 250, 200
SHARDS = 6
# What each tool of compute-sanitizer is run on. The self-check launches every kernel.
SANITIZED = {
    "memcheck": "test_the_self_check_passes or test_flat_sizes or test_any_layout",
    "initcheck": "test_the_self_check_passes",
    "racecheck": "test_the_self_check_passes",
    "synccheck": "test_the_self_check_passes",
}


def run(
    name: str, command: Sequence[str], seconds: float | None, lines: int = 1, **variables: str
) -> bool:
    """Prints the last `lines` of the output, or many more if the command fails."""
    began = time.monotonic()
    environment = {**os.environ, "TORCHREPARAM_BACKEND": "native", **variables}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = subprocess.run(
                command, cwd=ROOT, env=environment, stdout=log, stderr=log, timeout=seconds
            ).returncode
            outcome = "passed" if status == 0 else f"FAILED with status {status}"
        except subprocess.TimeoutExpired:
            outcome = "FAILED to end"
        except OSError as error:
            outcome = f"FAILED to start ({error})"
        log.seek(0)
        output = log.read()
        if "Device not supported" in output:
            outcome = "NOT RUN, as compute-sanitizer does not support this device"
        tail = output.splitlines()[-(lines if outcome == "passed" else 60) :]
    print(
        "\n    ".join([f"{name}: {outcome}, {time.monotonic() - began:.0f} s", *tail]), flush=True
    )
    return outcome == "passed"


def checks(device: str, shards: int) -> Mapping[str, Sequence[str]]:
    pytest = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        "--device",
        device,
    ]
    commands = {
        f"tests {i + 1} of {shards}": [*pytest, "--shard", f"{i}/{shards}"] for i in range(shards)
    }
    if device == "cuda":
        sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        for tool, tests in SANITIZED.items():
            options = ["--tool", tool, "--error-exitcode", "1"]
            # initcheck has to see the writes of torch's kernels too.
            options += [] if tool == "initcheck" else ["--kernel-name", "kns=torchreparam"]
            commands[tool] = [sanitizer, *options, *pytest, "tests/device", "-k", tests]
    return commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    python = sys.executable
    if not rehearse and not run(
        "a GPU", [python, "-c", "import torch; print(torch.cuda.get_device_name())"], 60
    ):
        return 1
    # With no limit: a slow build should not hide all else, and it is kept for the next run.
    if not run("the build and its self-check", [python, "-m", "torchreparam"], None, lines=10):
        return 1

    def check(name: str, command: Sequence[str]) -> bool:
        # Tensors that share one allocation would hide an overrun from the sanitizer.
        own = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name in SANITIZED else {}
        return run(name, command, None if rehearse else TEST_SECONDS, 1, OMP_NUM_THREADS="1", **own)

    commands = checks("emulated" if rehearse else "cuda", min(SHARDS, os.cpu_count() or 1))
    with ThreadPoolExecutor(len(commands)) as pool:
        passed = list(pool.map(check, commands, commands.values()))
    small = ["--device", "cpu", "--shrink", "4096", "--rounds", "1", "--peers", "eager"]
    benchmark = [python, "-m", "benchmarks.gpu", *(small if rehearse else [])]
    passed.append(run("the benchmark", benchmark, BENCHMARK_SECONDS, lines=40))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
