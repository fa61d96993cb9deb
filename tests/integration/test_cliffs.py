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
        {"workload": "small_step", "ours_us": 10, "peers_us": {"eager": 5}},
    ]
    setup = {"machine": "<a & b>", "threads": "2", "torch": "2.13"}
    models = [{"model": "vae", "step_ms": {"ours": 3, "careful": 6, "as written": 12}}]
    svg = ElementTree.fromstring(
        chart.draw({"results": models}, {"setup": setup, "results": results})
    )
    bars = [each for each in svg if each.get("height") == str(chart.BAR - 1)]
    doubling = (chart.RIGHT - chart.LEFT) / 4
    starts, widths = ([float(bar.get(name)) for bar in bars] for name in ("x", "width"))
    assert widths == pytest.approx([doubling * n for n in (2, 1, 3, 1, 1)], abs=0.1)
    assert starts == pytest.approx([chart.LEFT + doubling] * 4 + [chart.LEFT], abs=0.1)


def test_the_chart_and_the_table_in_the_docs_are_of_the_recorded_run():
    models, report = (
        json.loads((ROOT / f"docs/{x}.json").read_text()) for x in ("models", "speed")
    )
    assert models["setup"]["machine"] == report["setup"]["machine"]
    assert (ROOT / "docs/speed.svg").read_text(encoding="utf-8") == chart.draw(models, report)
    lines = (ROOT / "docs/speed.md").read_text(encoding="utf-8").splitlines()
    for result in report["results"]:
        start = f"| `{result['workload']}` | {result['ours_us']:,.0f} |"
        (row,) = (line for line in lines if line.startswith(start))
        assert f"**{result['figure']:.2f}×**" in row
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    for result in models["results"]:
        ours, careful, written = result["step_ms"].values()
        (row,) = (line for line in lines if line.startswith(f"| `{result['model']}` | {ours:.1f} "))
        assert f"| {written / ours:.2f}× | **{careful / ours:.2f}×** |" in row
        assert (
            f"| {chart.MODELS[result['model']]} | {written / ours:.1f}× | {careful / ours:.1f}× |"
            in readme
        )


def test_results_with_no_peer_are_refused():
    with pytest.raises(ValueError, match="must time a peer"):
        chart.draw(
            {"results": []}, {"results": [{"workload": "kl", "ours_us": 10, "peers_us": {}}]}
        )
