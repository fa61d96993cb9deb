"""The results, as a table and as JSON."""

import os
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import THREADS


@dataclass(frozen=True)
class Result:
    """Median times of one workload, in microseconds."""

    workload: str
    ours_us: float
    peers_us: dict[str, float]
    limit: str
    limit_us: float
    floor: float
    target: float

    @property
    def figure(self) -> float | None:
        """The fastest peer's time over ours."""
        return min(self.peers_us.values()) / self.ours_us if self.peers_us else None

    @property
    def reached(self) -> str:
        if self.figure is None:
            return "-"
        if self.figure >= self.target:
            return "target"
        return "floor" if self.figure >= self.floor else "neither"


def describe_setup(backend: str) -> dict[str, str]:
    return {
        "machine": f"{_processor()}, {os.cpu_count()} CPUs, {platform.system()}",
        "threads": str(THREADS),
        "backend": backend,
        "python": platform.python_version(),
        **{package: _version(package) for package in ("torchreparam", "torch", "jax")},
    }


def format_setup(setup: dict[str, str]) -> str:
    return "\n".join(f"{name:<14}{value}" for name, value in setup.items())


def format_results(results: Sequence[Result], peers: Sequence[str]) -> str:
    header = ["workload", "ours", *peers, "limit", "limit is", "figure", "floor", "target"]
    rows = [
        [
            result.workload,
            _time(result.ours_us),
            *(_time(result.peers_us.get(peer)) for peer in peers),
            _time(result.limit_us),
            result.limit,
            "-" if result.figure is None else f"{result.figure:.2f}x",
            f"{result.floor:g}x",
            f"{result.target:g}x",
            result.reached,
        ]
        for result in results
    ]
    legend = "Median microseconds per step. The figure is the fastest peer's time over ours."
    return f"{format_table([[*header, 'reached'], *rows])}\n\n{legend}"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns the first column to the left and the others to the right."""
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows
    )


def as_json(setup: dict[str, str], results: Sequence[Result]) -> dict[str, Any]:
    return {
        "setup": setup,
        "results": [asdict(r) | {"figure": r.figure, "reached": r.reached} for r in results],
    }


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:,.0f}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    """A virtual machine's name for its CPU may not tell the generation, but the numbers do."""
    cpuinfo = Path("/proc/cpuinfo")
    facts = dict(re.findall(r"(.*?)\t+: (.*)", cpuinfo.read_text() if cpuinfo.exists() else ""))
    if not {"model name", "cpu family", "model"} <= facts.keys():
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
