"""Times every op beside eager torch over sizes, dtypes and layouts, forward and backward."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import torch

import torchreparam as tr
from benchmarks import THREADS
from benchmarks.arguments import parser_of
from benchmarks.cliffs.op import make_inputs, make_steps
from benchmarks.cliffs.ops import OPS
from benchmarks.limits import in_fresh_process, peak_resident_bytes
from benchmarks.report import describe_setup, format_setup, format_table
from benchmarks.timing import burst
from benchmarks.workload import Step

DTYPES = ("float32", "float64", "float16", "bfloat16")
# Every dtype and layout is timed at a size that overhead decides, and at one that the loops do.
SMALL, LARGE = 10**3, 10**6
LARGEST_PLAIN = 10**7  # past it, the plain formulas' temporaries may not fit in memory
LEAST_ROUNDS = 3
BURST_SECONDS = 0.005


@dataclass(frozen=True)
class Point:
    """A step's best time, by contender. `plain` is ours on the plain-torch back end."""

    op: str
    size: int
    dtype: str
    layout: str
    times_us: dict[str, float]

    def speed(self, contender: str) -> float:
        """torch's time over the contender's."""
        return self.times_us["torch"] / self.times_us[contender]

    def __str__(self) -> str:
        return f"{self.size:,} {self.dtype} {self.layout}"


def cases(op: str, sizes: Sequence[int]) -> Iterator[tuple[int, str, str]]:
    for size in (size for size in sizes if size <= OPS[op].largest):
        yield size, "float32", "contiguous"
        if size in (SMALL, LARGE):
            yield from ((size, dtype, "contiguous") for dtype in DTYPES[1:])
            yield from ((size, "float32", layout) for layout in OPS[op].layouts()[1:])


def measure(op: str, size: int, dtype: str, layout: str, seconds: float) -> Point:
    steps = make_steps(OPS[op], make_inputs(OPS[op], size, getattr(torch, dtype), layout))
    if size <= LARGEST_PLAIN:
        steps["plain"] = steps["ours"]
    return Point(op, size, dtype, layout, _best_us(steps, seconds))


def _best_us(steps: Mapping[str, Step], seconds: float) -> dict[str, float]:
    """The steps take turns of a short burst. There are too few runs of a large one for a median,
    which the heap's growth would decide."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < LEAST_ROUNDS or time.perf_counter() < deadline:
        for name, step in steps.items():
            with tr.use_backend("torch" if name == "plain" else "native"):
                times[name] += burst(step, BURST_SECONDS)
        rounds += 1
    return {name: 1e6 * min(each) for name, each in times.items()}


def bytes_per_element(op: str, sizes: Sequence[int]) -> list[float]:
    """The peak memory of our step with its inputs, at ascending sizes. It needs a fresh process."""
    torch.set_num_threads(THREADS)

    def peak_after(size: int) -> int:
        make_steps(OPS[op], make_inputs(OPS[op], size, torch.float32, "contiguous"))["ours"]()
        return peak_resident_bytes()

    idle = peak_after(SMALL)
    return [(peak_after(size) - idle) / size for size in sizes]


def format_speeds(points: Sequence[Point]) -> str:
    rows = [["op", "points", "median", "worst", "at", "plain: median", "worst", "at"]]
    for op in dict.fromkeys(point.op for point in points):
        own = [point for point in points if point.op == op]
        rows.append([op, str(len(own))])
        for contender in "ours", "plain":
            speeds = [
                (each.speed(contender), str(each)) for each in own if contender in each.times_us
            ]
            worst, where = min(speeds)
            median = statistics.median(speed for speed, _ in speeds)
            rows[-1] += [f"{median:.2f}x", f"{worst:.2f}x", where]
    return f"{format_table(rows)}\n\nEager torch's time over ours."


def format_growth(
    points: Sequence[Point], memory: Mapping[str, Sequence[float]], sizes: Sequence[int]
) -> str:
    times = {(each.op, each.size, each.dtype, each.layout): each.times_us for each in points}
    rows = [["op", *(f"{unit} at {size:.0e}" for unit in ("ns", "bytes") for size in sizes)]]
    for op, peaks in memory.items():
        own = [1e3 * times[op, size, "float32", "contiguous"]["ours"] / size for size in sizes]
        rows.append([op, *(f"{ns:.2f}" for ns in own), *(f"{peak:.0f}" for peak in peaks)])
    return f"{format_table(rows)}\n\nOur time and peak memory for each element."


def main() -> None:
    args = _parse_arguments()
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    setup = describe_setup(tr.backend())
    ops = args.chosen or list(OPS)
    sizes = [10**power for power in range(args.power + 1)]
    large = [size for size in sizes if size >= LARGE]
    to_weigh = [op for op in ops if large and large[-1] <= OPS[op].largest]
    # First, since a child's peak memory starts from its parent's.
    memory = {op: in_fresh_process(bytes_per_element, op, large) for op in to_weigh}
    points = []
    for op in ops:
        print(f"timing {op}", file=sys.stderr)
        points += [measure(op, *case, args.seconds) for case in cases(op, sizes)]

    print(format_setup(setup), format_speeds(points), sep="\n\n")
    if memory:
        print(f"\n{format_growth(points, memory, large)}")
    if args.json:
        found = {"setup": setup, "points": [*map(asdict, points)], "bytes_per_element": memory}
        args.json.write_text(json.dumps(found, indent=2) + "\n")


def _parse_arguments() -> argparse.Namespace:
    parser = parser_of("benchmarks.cliffs", __doc__, "op", OPS, 0.1, "point, at the least")
    parser.add_argument(
        "--power",
        type=int,
        choices=range(9),
        default=8,
        help="sizes go up to 10 to this power (default: %(default)s, which needs 15 GB)",
    )
    return parser.parse_args()
