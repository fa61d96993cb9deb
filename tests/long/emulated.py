"""The emulated kernels under the sanitizers: as they are, and with the usual faults put in."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from emulator import DEVICE, ORDERS
from emulator.build import build, sanitized_environment

TESTS = Path(__file__).parents[1]

# The same tests pass on the kernels as they are. An unwritten index may also lead out of bounds.
WRONG_RESULT = "1 failed|AddressSanitizer"

# A file of csrc/cuda/, a text in it and its replacement; the tests to run, and what they then say.
MUTANTS = {
    "no-barrier-after-noise": (
        ("map/noise.cuh", "__syncthreads();  // this tile's noise has been written", ""),
        "test_flat_sizes",
        WRONG_RESULT,
    ),
    "no-barrier-before-noise": (
        ("map/noise.cuh", "__syncthreads();  // the last tile's noise has been read", ""),
        "test_the_same_key_gives",
        WRONG_RESULT,
    ),
    "no-barrier-before-sums": (
        ("map/tiled.cuh", "__syncthreads();  // the slots have been filled", ""),
        "test_rows_of_any_length",
        WRONG_RESULT,
    ),
    "no-barrier-after-sums": (
        ("map/tiled.cuh", "__syncthreads();  // the slots have been read", ""),
        "test_rows_of_any_length",
        WRONG_RESULT,
    ),
    "no-barrier-before-exchange": (
        ("team.cuh", "__syncthreads();  // the last exchange has been read", ""),
        "test_draws_log_probs",
        WRONG_RESULT,
    ),
    "no-barrier-before-row-sums": (
        ("map/matrix.cuh", "__syncthreads();  // the rows' terms have been written", ""),
        "test_matrices",
        WRONG_RESULT,
    ),
    "no-barrier-after-row-sums": (
        ("map/matrix.cuh", "__syncthreads();  // the rows' terms have been read", ""),
        "test_matrices",
        WRONG_RESULT,
    ),
    "no-barrier-before-column-sums": (
        ("map/matrix.cuh", "__syncthreads();  // the steps' terms have been written", ""),
        "test_matrices",
        WRONG_RESULT,
    ),
    "no-barrier-before-panel": (
        ("rows/panel.cuh", "__syncthreads();  // the last panel has been read", ""),
        "test_panels",
        WRONG_RESULT,
    ),
    "no-barrier-after-panel": (
        ("rows/panel.cuh", "__syncthreads();  // this panel has been loaded", ""),
        "test_panels",
        WRONG_RESULT,
    ),
    "no-barrier-before-panel-is-stored": (
        ("rows/panel.cuh", "__syncthreads();  // the results have been written", ""),
        "test_panels",
        WRONG_RESULT,
    ),
    "one-pack-too-many": (
        ("map/matrix.cuh", "column < matrix.elements", "column <= matrix.elements"),
        "test_flat_sizes",
        "heap-buffer-overflow",
    ),
    "misaligned-vector": (
        ("map/matrix_plan.cu", "(side.data) % bytes == 0", "(side.data) % 4 == 0"),
        "test_each_argument_off_its_alignment",
        "misaligned address",
    ),
    "shuffle-of-part-of-a-warp": (
        ("rows/counts.cu", "classes > 8 ? kWarp : 1", "classes > 8 ? kWarp / 2 : 1"),
        "test_counts",
        "only some lanes of a warp reach a shuffle",
    ),
}


def run_sanitized(library, *options):
    options = [
        "--device",
        DEVICE,
        "--library",
        library,
        "-xq",
        "--capture=no",
        "--tb=line",
        *options,
    ]
    return subprocess.run(
        [sys.executable, "-m", "pytest", *options, TESTS / "device"],
        env=sanitized_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("order", ORDERS)
def test_the_sanitizers_find_nothing(order):
    run = run_sanitized(build(sanitize=True), "--order", order)
    assert run.returncode == 0, run.stdout[-3000:]


@pytest.mark.parametrize("name", MUTANTS)
def test_the_emulator_catches(name):
    mutation, tests, verdict = MUTANTS[name]
    run = run_sanitized(build(sanitize=True, mutation=(name, *mutation)), "-k", tests)
    assert run.returncode != 0
    assert re.search(verdict, run.stdout), run.stdout[-3000:]
