"""The sweep and the chart run and report. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import chart
from benchmarks.cliffs import cli
from benchmarks.cliffs.op import make_inputs, make_steps
from benchmarks.cliffs.ops import OPS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", OPS)
def test_both_sides_of_an_op_compute_the_same_in_every_layout(name):
    for layout in OPS[name].layouts():
        inputs = make_inputs(OPS[name], 1000, torch.float64, layout)
        assert 900 <= inputs[0].numel() <= 1000
        ours, theirs = (step() for step in make_steps(OPS[name], inputs).values())
        assert [each.shape for each in ours] == [each.shape for each in theirs]
        if not OPS[name].draws:  # each side has a stream of its own
            torch.testing.assert_close(ours, theirs)


def test_the_sweep_reports_its_worst_point(tmp_path):
    path = tmp_path / "points.json"
    arguments = ["kl", "--power", "3", "--seconds", "0", "--json", path]
    command = [sys.executable, "-m", "benchmarks.cliffs", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    points = json.loads(path.read_text())["points"]
    assert {point["size"] for point in points} == {1, 10, 100, 1000}
    assert {point["dtype"] for point in points} == set(cli.DTYPES)
    assert {point["layout"] for point in points} == set(OPS["kl"].layouts())
    worst = min(point["times_us"]["torch"] / point["times_us"]["ours"] for point in points)
    (row,) = (line.split() for line in run.stdout.splitlines() if line.startswith("kl "))
    assert row[3] == f"{worst:.2f}x"


def test_a_bars_length_is_the_log_of_the_fastest_peers_time_over_ours():
    results = [
        {"workload": "kl", "ours_us": 10, "peers_us": {"eager": 80, "compile": 40, "jax": 20}},
        {"workload": "many", "ours_us": 10, "peers_us": {"eager": 5}},
    ]
    setup = {"machine": "<a & b>", "threads": "2", "torch": "2.13"}
    svg = ElementTree.fromstring(chart.draw({"setup": setup, "results": results}))
    bars = [each for each in svg if each.get("height") == str(chart.BAR - 1)]
    doubling = (chart.RIGHT - chart.LEFT) / 4
    starts, widths = ([float(bar.get(name)) for bar in bars] for name in ("x", "width"))
    assert widths == pytest.approx([3 * doubling, doubling, doubling], abs=0.1)
    assert starts == pytest.approx([chart.LEFT + doubling] * 2 + [chart.LEFT], abs=0.1)


def test_the_chart_and_the_table_in_the_docs_are_of_the_recorded_run():
    report = json.loads((ROOT / "docs/speed.json").read_text())
    assert (ROOT / "docs/speed.svg").read_text(encoding="utf-8") == chart.draw(report)
    lines = (ROOT / "docs/speed.md").read_text(encoding="utf-8").splitlines()
    for result in report["results"]:
        start = f"| `{result['workload']}` | {result['ours_us']:,.0f} |"
        (row,) = (line for line in lines if line.startswith(start))
        assert f"**{result['figure']:.2f}×**" in row


def test_results_with_no_peer_are_refused():
    with pytest.raises(ValueError, match="must time a peer"):
        chart.draw({"results": [{"workload": "kl", "ours_us": 10, "peers_us": {}}]})
