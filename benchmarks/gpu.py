"""Times torchreparam on a GPU beside eager torch, torch.compile and a copy, with backward."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

import torchreparam as tr
from benchmarks import discrete, modules, normal, objectives
from benchmarks.workload import Contest, Shape, Step

_BOTH = (torch.float32, torch.bfloat16)
_STEPS_IN_A_BURST = 5


class Large(NamedTuple):
    """`arrays` is how many of this shape the step has to read or write, at the least."""

    contest: Callable[[Shape], Contest]
    shape: Shape
    arrays: int
    dtypes: tuple[torch.dtype, ...] = _BOTH


LARGE = [
    Large(normal.rsample, (2**13, 2**13), 3 + 2),
    Large(normal.log_prob, (2**13, 2**13), 4 + 7),
    Large(normal.both, (2**13, 2**13), 4 + 4),
    Large(normal.broadcast, (2**20, 64), 2 + 2),
    Large(discrete.categorical, (2**26 // 18, 18), 2 + 2),
    Large(discrete.vocabulary, (8192, 151_936), 2 + 2, (torch.bfloat16,)),
    Large(objectives.kl, (2**13, 2**13), 5 + 9),
    Large(objectives.squashed, (2**26 // 17, 17), 3 + 5),
]
SMALL = [normal.small_step, modules.small_step_module, modules.many, discrete.counts]


def microseconds(step: Step, device: torch.device) -> float:
    """Of one step in a burst. CUDA events count any time in which the GPU waits for the host."""
    if device.type != "cuda":
        began = time.perf_counter()
        step()
        return 1e6 * (time.perf_counter() - began)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    step()
    torch.cuda.synchronize()
    start.record()
    for _ in range(_STEPS_IN_A_BURST):
        step()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / _STEPS_IN_A_BURST


def medians(steps: Mapping[str, Step], device: torch.device, rounds: int) -> dict[str, float]:
    """Over alternating bursts. A step for which the card is too small is left out."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name in list(times):
            try:
                times[name].append(microseconds(steps[name], device))
            except torch.OutOfMemoryError:
                del times[name]
    return {name: statistics.median(each) for name, each in times.items()}


def _made(make: Callable[[], Contest], device: torch.device, dtype: torch.dtype) -> Contest:
    torch.set_default_dtype(dtype)
    try:
        with device:
            return make()
    finally:
        torch.set_default_dtype(torch.float32)


def _row(name: str, dtype: str, found: Mapping[str, float]) -> list[str]:
    def ratio(other: str, form: str) -> str:
        return form.format(found[other] / found["ours"]) if {other, "ours"} <= found.keys() else "-"

    times = [
        f"{found[each]:,.0f}" if each in found else "-"
        for each in ("ours", "eager", "compile", "copy")
    ]
    return [
        name,
        dtype,
        *times,
        ratio("eager", "{:.2f}x"),
        ratio("compile", "{:.2f}x"),
        ratio("copy", "{:.0%}"),
    ]


def _time_large(workload: Large, dtype: torch.dtype, args: argparse.Namespace) -> dict[str, float]:
    shape = max(workload.shape[0] // args.shrink, 1), workload.shape[1]
    contest = _made(lambda: workload.contest(shape), args.device, dtype)
    source, target = torch.empty(2, *shape, dtype=dtype, device=args.device)
    steps = {name: contest.peers[name]() for name in args.peers}
    found = medians(
        {"ours": contest.ours, **steps, "copy": lambda: [target.copy_(source)]},
        args.device,
        args.rounds,
    )
    found["copy"] *= workload.arrays / 2
    return found


def rows(args: argparse.Namespace) -> Iterator[list[str]]:
    for workload in LARGE:
        for dtype in workload.dtypes:
            found = _time_large(workload, dtype, args)
            yield _row(workload.contest.__name__, str(dtype).removeprefix("torch."), found)
    for make in SMALL:
        contest = _made(make, args.device, torch.float32)
        steps = {"ours": contest.ours, "eager": contest.peers["eager"]()}
        yield _row(make.__name__, "", medians(steps, args.device, args.rounds))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the rows of the large steps")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--peers", nargs="+", choices=["eager", "compile"], default=["eager", "compile"]
    )
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    card = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    with tr.use_backend("native"):
        print(f"{card}, torch {torch.__version__}, back end {tr.backend(args.device)}\n")
        header = ["workload", "dtype", "ours", "eager", "compile", "copy"]
        # Row by row, so that a run that is cut short still leaves its figures.
        for name, *cells in itertools.chain(
            [[*header, "vs eager", "vs compile", "bandwidth"]], rows(args)
        ):
            print(f"{name:<18}", *(f"{cell:>10}" for cell in cells), flush=True)
    print(
        "\nMedian microseconds per step. `copy` moves the bytes that the step has to, and the "
        "bandwidth is\nours as a share of its. The targets are 80% and more than 1x compile for a "
        "large step, and 3x eager\nfor a small one."
    )


if __name__ == "__main__":
    main()
