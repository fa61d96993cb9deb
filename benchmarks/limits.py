"""Measures peak memory, the first build and a cached load, each in a fresh process."""

# torch and torchreparam are imported only inside the probes: one of them times the import, and a
# child process inherits its parent's peak memory as a starting point.

import argparse
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

from benchmarks import THREADS
from benchmarks.report import describe_setup, format_setup, format_table

T = TypeVar("T")


def rsample_peak_growth(module: str) -> float:
    """How far forward and backward raise the peak resident memory, in sizes of the sample."""
    import torch

    torch.set_num_threads(THREADS)
    loc, scale = (torch.ones(64, requires_grad=True) for _ in range(2))
    normal = importlib.import_module(module).Normal(loc, scale, validate_args=False)

    def step(upstream: torch.Tensor) -> None:
        torch.autograd.grad(normal.rsample(upstream.shape[:1]), (loc, scale), upstream)

    step(torch.randn(2**11, 64))  # loads the code and starts the threads
    upstream = torch.randn(2**20, 64)  # 256 MiB, which lifts the memory in use above any old peak
    before = peak_resident_bytes()
    step(upstream)
    return (peak_resident_bytes() - before) / upstream.nbytes


def vocabulary_peak_growth(step_name: str) -> float:
    """The same for a step of the `vocabulary` workload, in sizes of the logits' gradient."""
    import torch

    from benchmarks import discrete

    torch.set_num_threads(THREADS)

    def step(logits: torch.Tensor) -> None:
        log_prob, entropy = getattr(discrete, step_name)(logits)
        torch.autograd.grad((log_prob + entropy).sum(), logits)

    rows, classes = discrete.VOCABULARY
    step(torch.randn(2, classes, requires_grad=True))
    logits = torch.randn(8 * rows, classes, requires_grad=True)
    before = peak_resident_bytes()
    step(logits)
    return (peak_resident_bytes() - before) / logits.nbytes


def many_draws_peak_growth(module: str) -> float:
    """The same for the log-prob of 8,192 draws from one row of 8,192 classes, in MiB."""
    import torch

    torch.set_num_threads(THREADS)

    def step(size: int) -> None:
        logits, value = torch.randn(size, requires_grad=True), torch.randint(size, (size,))
        family = importlib.import_module(module).Categorical
        family(logits=logits, validate_args=False).log_prob(value).sum().backward()

    step(256)
    ballast = torch.ones(2**24)  # lifts the memory in use above any old peak
    before = peak_resident_bytes()
    step(8192)
    del ballast
    return (peak_resident_bytes() - before) / 2**20


def import_and_load() -> tuple[str, float]:
    """The back end, and the seconds from after `import torch` until it is ready."""
    importlib.import_module("torch")
    start = time.perf_counter()
    backend = importlib.import_module("torchreparam").backend()
    return backend, time.perf_counter() - start


def memory_row() -> list[str]:
    ours = in_fresh_process(rsample_peak_growth, "torchreparam")
    theirs = in_fresh_process(rsample_peak_growth, "torch.distributions")
    return ["rsample's peak memory, in samples", f"{ours:.2f}", f"{theirs:.2f}", "1"]


def discrete_memory_rows() -> list[list[str]]:
    steps = [in_fresh_process(vocabulary_peak_growth, step) for step in ("our_step", "torch_step")]
    modules = "torchreparam", "torch.distributions"
    draws = [in_fresh_process(many_draws_peak_growth, module) for module in modules]
    return [
        ["a vocabulary step's peak memory, in gradients", *(f"{x:.2f}" for x in steps), "1"],
        ["log_prob of 8,192 draws from 8,192 classes", *(f"{x:.1f} MiB" for x in draws), "1 MiB"],
    ]


def load_row() -> list[str]:
    seconds = statistics.median(in_fresh_process(import_and_load)[1] for _ in range(5))
    return ["import and a cached load", f"{1e3 * seconds:.0f} ms", "-", "100 ms"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.limits", description=__doc__)
    parser.add_argument(
        "--skip-build", action="store_true", help="use the usual cache, and time no build"
    )
    args = parser.parse_args()

    os.environ["TORCHREPARAM_BACKEND"] = "native"  # a fallback would look like a very fast build
    with tempfile.TemporaryDirectory() as empty_cache:
        if not args.skip_build:
            os.environ["TORCH_EXTENSIONS_DIR"] = empty_cache
        backend, first_seconds = in_fresh_process(import_and_load)
        # The cache stays empty too where an ahead-of-time build was found.
        built = any(files for _, _, files in os.walk(empty_cache))
        build = f"{first_seconds:.0f} s" if built else "not built"
        rows = [
            memory_row(),
            *discrete_memory_rows(),
            ["the first build", build, "-", "90 s"],
            load_row(),
        ]

    print(format_setup(describe_setup(backend)), end="\n\n")
    print(format_table([["what", "ours", "torch", "limit"], *rows]))


def in_fresh_process(probe: Callable[..., T], *args: object) -> T:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(probe, *args).result()


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main()
