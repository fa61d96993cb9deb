"""Draws the results of `python -m benchmarks --json FILE` as an SVG bar chart."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

LABELS = {
    "rsample": "Normal.rsample, 1024 × 1024",
    "log_prob": "Normal.log_prob, 1024 × 1024",
    "both": "rsample and log_prob, 1024 × 1024",
    "kl": "KL of Normals, 1024 × 1024",
    "squashed": "tanh policy, 4096 × 17",
    "categorical": "Categorical policy, 4096 × 18",
    "vocabulary": "Categorical, 64 × 128,256",
    "token_scores": "bfloat16 token scores, 256 × 128,256",
    "nucleus": "top-p draw, no backward, 16 × 128,256",
    "small_step": "reverse KL on 1,000 draws",
    "many": "log-likelihood under 200 Normals",
}
# The peers whose fastest makes a bar, its legend and its colour.
SERIES = (
    (("eager",), "than eager torch", "#2b6cb0"),
    (("compile", "jax"), "than the faster of torch.compile and jax.jit", "#dd8a2e"),
)

# In pixels.
WIDTH, LEFT, RIGHT, TOP = 720, 240, 665, 66
ROW, BAR = 32, 12


def speedups(result: dict[str, Any]) -> list[float | None]:
    """One for each series, or None where none of its peers ran."""
    times = result["peers_us"]
    fastest = (min((times[p] for p in peers if p in times), default=None) for peers, *_ in SERIES)
    return [None if time is None else time / result["ours_us"] for time in fastest]


def draw(report: dict[str, Any]) -> str:
    """The axis is logarithmic, and a bar starts at 1, so one that is slower points to the left."""
    results = {result["workload"]: speedups(result) for result in report["results"]}
    rows = {label: results[name] for name, label in LABELS.items() if name in results}
    ratios = [ratio for row in rows.values() for ratio in row if ratio is not None]
    if not ratios:
        raise ValueError(f"the results must time a peer on one of {', '.join(LABELS)}")
    lowest = min(0, math.floor(math.log2(min(ratios))))
    highest = max(1, math.log2(max(ratios)))
    bottom = TOP + ROW * len(rows)

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - lowest) / (highest - lowest)

    title = "How many times as fast, forward and backward, on a CPU"
    parts = [_box(0, 0, WIDTH, bottom + 46, "#fff"), _text(12, 24, title, 'font-weight="bold"')]
    for position, (_, legend, colour) in enumerate(SERIES):
        x = 12 + (LEFT - 12) * position
        parts += [_box(x, 38, BAR, BAR, colour), _text(x + BAR + 6, 48, legend)]
    for tick in (2.0**power for power in range(lowest, math.floor(highest) + 1)):
        parts.append(_box(x_of(tick), TOP - 4, 1, bottom - TOP, "#555" if tick == 1 else "#ddd"))
        parts.append(_text(x_of(tick), bottom + 12, f"{tick:g}×", 'text-anchor="middle"'))
    for position, (label, row) in enumerate(rows.items()):
        y = TOP + ROW * position
        parts.append(_text(LEFT - 8, y + BAR + 4, label, 'text-anchor="end"'))
        for ratio, (_, _, colour) in zip(row, SERIES, strict=True):
            if ratio is not None:
                start, end = sorted((x_of(1), x_of(ratio)))
                parts.append(_box(start, y, end - start, BAR - 1, colour))
                parts.append(_text(end + 4, y + BAR - 2, f"{ratio:.1f}×", 'font-size="11"'))
            y += BAR
    setup = report["setup"]
    note = f"{setup['machine']}; {setup['threads']} threads, torch {setup['torch']}"
    parts.append(_text(12, bottom + 36, f"{note}. The axis is logarithmic.", 'font-size="11"'))
    start_tag = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 46}" '
        f'viewBox="0 0 {WIDTH} {bottom + 46}" font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([start_tag, f"<title>{title}</title>", *parts, "</svg>\n"])


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attribute: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attribute}>{escape(text)}</text>'


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to read")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args()
    try:
        chart = draw(json.loads(args.results.read_text()))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"can't chart {args.results}: {error!r}")
    args.chart.write_text(chart, encoding="utf-8")


if __name__ == "__main__":
    main()
