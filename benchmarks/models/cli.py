"""Times whole steps of models, on torchreparam and on plain torch."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

import torchreparam as tr
from benchmarks import THREADS
from benchmarks.arguments import parser_of
from benchmarks.models import autoencoders, policies, variational
from benchmarks.models.model import Model
from benchmarks.report import describe_setup, format_setup, format_table
from benchmarks.timing import median_seconds

MODELS = {each.name: each for kind in (variational, autoencoders, policies) for each in kind.MODELS}


@dataclass(frozen=True)
class Result:
    """By side, in milliseconds: the median time of a whole step, and of its distributions alone."""

    model: str
    step_ms: dict[str, float]
    draws_ms: dict[str, float]
    target: float | None

    def gain(self, side: str) -> float:
        return self.step_ms[side] / self.step_ms["ours"]

    def share(self, side: str) -> float:
        return self.draws_ms[side] / self.step_ms[side]


def measure(model: Model, seconds: float) -> Result:
    wholes = {side: model.on(draws) for side, draws in model.sides.items()}
    parts = {f"{side} alone": model.draws_alone(draws) for side, draws in model.sides.items()}
    times = median_seconds(wholes | parts, seconds)
    step_ms, draws_ms = (
        {side: 1e3 * times[side + suffix] for side in wholes} for suffix in ("", " alone")
    )
    return Result(model.name, step_ms, draws_ms, model.target)


def format_results(results: Sequence[Result]) -> str:
    sides = list(results[0].step_ms)
    rows = [["model", *sides, *(f"over {side}" for side in sides[1:]), "target"]]
    for each in results:
        times = [f"{each.step_ms[side]:,.2f} ({each.share(side):.0%})" for side in sides]
        gains = [f"{each.gain(side):.2f}x" for side in sides[1:]]
        rows.append([each.model, *times, *gains, f"{each.target:g}x" if each.target else "-"])
    legend = "Median milliseconds per step, with the share of it that distributions take."
    return f"{format_table(rows)}\n\n{legend}"


def main() -> None:
    args = parser_of("benchmarks.models", __doc__, "model", MODELS, 15, "model").parse_args()
    torch.set_num_threads(THREADS)
    setup = describe_setup(tr.backend())
    results = []
    for name in args.chosen or MODELS:
        print(f"timing {name}", file=sys.stderr)
        results.append(measure(MODELS[name], args.seconds))
    print(format_setup(setup), format_results(results), sep="\n\n")
    if args.json:
        found = {"setup": setup, "results": [*map(asdict, results)]}
        args.json.write_text(json.dumps(found, indent=2) + "\n")
