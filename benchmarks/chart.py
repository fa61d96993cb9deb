"""Draws the recorded runs of the whole steps and of the kernels as one SVG bar chart."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

MODELS = {
    "gamma_poisson": "Gamma-Poisson factorisation",
    "gumbel_autoencoder": "Gumbel-softmax autoencoder",
    "decoding": "distilgpt2 decoding with top-p",
    "bayesian_network": "Bayesian network",
    "ppo": "PPO on a small network",
    "vae": "VAE",
}
WORKLOADS = {
    "rsample": "Normal.rsample, 1024 × 1024",
    "log_prob": "Normal.log_prob, 1024 × 1024",
    "kl": "KL of Normals, 1024 × 1024",
    "squashed": "tanh policy, 4096 × 17",
    "gamma": "Gamma.rsample, 512 × 512",
    "categorical": "Categorical policy, 4096 × 18",
    "cross_entropy": "cross-entropy, 64 × 128,256",
    "token_scores": "bfloat16 token scores, 256 × 128,256",
    "small_step": "reverse KL on 1,000 draws",
}
COLOURS = ("#2b6cb0", "#dd8a2e")

# In pixels.
WIDTH, LEFT, RIGHT, HEAD, FOOT = 720, 240, 665, 66, 22
ROW, BAR = 32, 12


class Panel(NamedTuple):
    title: str
    legends: tuple[str, str]
    #: By label, a ratio for each legend, or None where none of its peers ran.
    rows: dict[str, list[float | None]]


def whole_steps(report: dict[str, Any]) -> Panel:
    times = {result["model"]: result["step_ms"] for result in report["results"]}
    rows: dict[str, list[float | None]] = {
        label: [times[name][side] / times[name]["ours"] for side in ("as written", "careful")]
        for name, label in MODELS.items()
        if name in times
    }
    legends = "than on torch.distributions", "than in careful plain torch"
    return Panel(
        "A whole step, with its networks and optimizer: how many times as fast", legends, rows
    )


def kernels(report: dict[str, Any]) -> Panel:
    def speedup(result: dict[str, Any], *peers: str) -> float | None:
        times = [time for peer, time in result["peers_us"].items() if peer in peers]
        return min(times) / result["ours_us"] if times else None

    results = {result["workload"]: result for result in report["results"]}
    rows = {
        label: [speedup(results[name], "eager"), speedup(results[name], "compile", "jax")]
        for name, label in WORKLOADS.items()
        if name in results
    }
    legends = "than eager torch", "than the faster of torch.compile and jax.jit"
    return Panel("The distribution alone, forward and backward", legends, rows)


def draw(of_models: dict[str, Any], of_workloads: dict[str, Any]) -> str:
    """The axis is logarithmic, and a bar starts at 1, so one that is slower points to the left."""
    panels = whole_steps(of_models), kernels(of_workloads)
    ratios = [ratio for panel in panels for row in panel.rows.values() for ratio in row if ratio]
    if not ratios:
        raise ValueError(f"the results must time a peer on one of {', '.join(MODELS | WORKLOADS)}")
    powers = min(0, *map(math.log2, ratios)), max(1, *map(math.log2, ratios))
    parts, top = [], 0
    for panel in panels:
        parts += _panel(panel, top, *powers)
        top += HEAD + ROW * len(panel.rows) + FOOT
    setup, height = of_workloads["setup"], top + 24
    note = f"{setup['machine']}; {setup['threads']} threads, torch {setup['torch']}"
    parts.append(_text(12, top + 14, f"{note}. The axis is logarithmic.", 'font-size="11"'))
    start_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="#222">'
    )
    title = "<title>How many times as fast, on a CPU</title>"
    return "\n".join([start_tag, title, _box(0, 0, WIDTH, height, "#fff"), *parts, "</svg>\n"])


def _panel(panel: Panel, top: int, lowest: float, highest: float) -> list[str]:
    """The axis runs between these two powers of 2."""

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - lowest) / (highest - lowest)

    parts = [_text(12, top + 24, panel.title, 'font-weight="bold"')]
    for x, legend, colour in zip((12, LEFT), panel.legends, COLOURS, strict=True):
        parts += [_box(x, top + 38, BAR, BAR, colour), _text(x + BAR + 6, top + 48, legend)]
    top, height = top + HEAD, ROW * len(panel.rows)
    for tick in (2.0**power for power in range(math.ceil(lowest), math.floor(highest) + 1)):
        parts.append(_box(x_of(tick), top - 4, 1, height, "#555" if tick == 1 else "#ddd"))
        parts.append(_text(x_of(tick), top + height + 12, f"{tick:g}×", 'text-anchor="middle"'))
    for position, (label, row) in enumerate(panel.rows.items()):
        y = top + ROW * position
        parts.append(_text(LEFT - 8, y + BAR + 4, label, 'text-anchor="end"'))
        for ratio, colour in zip(row, COLOURS, strict=True):
            if ratio is not None:
                start, end = sorted((x_of(1), x_of(ratio)))
                parts.append(_box(start, y, end - start, BAR - 1, colour))
                parts.append(_text(end + 4, y + BAR - 2, f"{ratio:.1f}×", 'font-size="11"'))
            y += BAR
    return parts


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attribute: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attribute}>{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("models", type=Path, help="the JSON file of the whole steps")
    parser.add_argument("workloads", type=Path, help="the JSON file of the kernels")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        chart = draw(*(json.loads(path.read_text()) for path in (args.models, args.workloads)))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"can't chart {args.models} and {args.workloads}: {error!r}")
    args.chart.write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()
