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
from functools import partial
from itertools import accumulate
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


def token_scores_peak(variant: str) -> float:
    """The most that the tensors of a `token_scores` step take, in sizes of the logits."""
    import torch

    from benchmarks import tokens

    logits = torch.randn(256, tokens.CLASSES, dtype=torch.bfloat16)
    score: Callable[..., tuple[torch.Tensor, ...]] = tokens.our_scores
    if "torch" in variant:
        score = tokens.torch_scores
    if "options" in variant:
        score = partial(score, mask=logits > -2, top_k=5000, top_p=0.9, min_p=0.01)
    if "compiled" in variant:
        score = torch.compile(score, fullgraph=True)
    value = logits.argmax(-1)
    logits.requires_grad_("forward" not in variant)

    def step() -> None:
        log_prob, entropy = score(logits, value)
        if logits.requires_grad:
            torch.autograd.grad((log_prob + entropy).sum(), logits)

    return peak_tensor_bytes(step) / logits.nbytes


def last_layer_costs() -> tuple[list[float], list[float]]:
    """In chunks and then whole, for 4,096 tokens of GPT-2: the seconds, and the peak beyond the
    weight's gradient in sizes of the logits."""
    import torch

    import torchreparam as tr
    from benchmarks.steps import eager_step
    from benchmarks.timing import median_seconds

    torch.set_num_threads(THREADS)
    hidden, weight = torch.randn(4096, 768), torch.randn(50_257, 768) / 768**0.5
    inputs, upstream = [hidden.requires_grad_(), weight.requires_grad_()], [*torch.randn(2, 4096)]
    value = torch.randint(len(weight), (4096,))

    def whole(hidden: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tr.Categorical(None, hidden @ weight.T, False).log_prob_and_entropy(value)

    chunked = partial(tr.linear_log_prob_and_entropy, value=value)
    steps = {"chunked": eager_step(chunked, inputs, upstream)}
    steps["whole"] = eager_step(whole, inputs, upstream)
    logits_bytes = len(hidden) * len(weight) * weight.itemsize
    peaks = [(peak_tensor_bytes(step) - weight.nbytes) / logits_bytes for step in steps.values()]
    return [*median_seconds(steps, 80).values()], peaks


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


def token_rows() -> list[list[str]]:
    rows = []
    for mode, limit in ("", "1"), (" compiled", "1"), (" forward", "0"):
        ours, theirs, with_options = (
            f"{in_fresh_process(token_scores_peak, who + mode):.2f}"
            for who in ("ours", "torch", "options")
        )
        rows.append([f"token_scores{mode}: peak, in logits", ours, theirs, limit])
        rows.append(["  with a mask and all three filters", with_options, "-", limit])
    seconds, peaks = in_fresh_process(last_layer_costs)
    return [
        *rows,
        ["a last layer's peak, in logits; beside no chunks", *(f"{x:.2f}" for x in peaks), "0.25"],
        ["its time", *(f"{x:.2f} s" for x in seconds), f"{1.4 * seconds[1]:.2f} s"],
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
            *token_rows(),
            ["the first build", build, "-", "90 s"],
            load_row(),
        ]

    print(format_setup(describe_setup(backend)), end="\n\n")
    print(format_table([["what", "ours", "torch", "limit"], *rows]))


def in_fresh_process(probe: Callable[..., T], *args: object) -> T:
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(probe, *args).result()


def peak_tensor_bytes(step: Callable[[], object]) -> int:
    """By torch's profiler, which leaves out what a compiler took. It is of the second run."""
    from torch.profiler import profile

    step()
    with profile(profile_memory=True) as run:
        step()
    assert run.profiler is not None and run.profiler.kineto_results is not None
    events = sorted(run.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    return max(accumulate(each.nbytes() for each in events if each.name() == "[memory]"))


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    main()
