"""The benchmarks run and report. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torchreparam as tr
from benchmarks import cli
from benchmarks.report import Result
from benchmarks.workload import check_agreement

ROOT = Path(__file__).parents[2]


def test_every_workload_reaches_the_table_and_the_json(tmp_path):
    path = tmp_path / "results.json"
    arguments = ["--peers", "eager", "--seconds", "0", "--json", path]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr

    report = json.loads(path.read_text())
    assert report["setup"]["backend"] == tr.backend()
    assert [result["workload"] for result in report["results"]] == list(cli.WORKLOADS)
    table = {line.split()[0]: line.split() for line in run.stdout.splitlines() if line}
    for result in report["results"]:
        assert list(result["peers_us"]) == ["eager"]
        assert f"{result['figure']:.2f}x" in table[result["workload"]]


def test_the_table_says_when_jax_is_missing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jax", None)
    monkeypatch.setattr(cli, "THREADS", torch.get_num_threads())
    monkeypatch.setattr(sys, "argv", ["benchmarks", "rsample", "--peers=jax", "--seconds=0"])
    cli.main()
    assert "JAX is not installed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ours_us", "figure", "reached"), [(300, 2, "neither"), (200, 3, "floor"), (100, 6, "target")]
)
def test_the_figure_is_the_fastest_peer_over_ours(ours_us, figure, reached):
    peers_us = {"eager": 900, "compile": 600, "jax": 700}
    result = Result("rsample", ours_us, peers_us, "plain add", limit_us=50, floor=3, target=5)
    assert (result.figure, result.reached) == (figure, reached)


@pytest.mark.parametrize(
    ("results", "draws_noise", "message"),
    [
        ([torch.ones(3), torch.full((3,), 1.01)], False, "result 1 of peer differs"),
        ([torch.ones(3)], True, r"peer returns float32\[3\], but"),
        ([torch.ones(3), torch.ones(1)], True, r"float32\[1\]"),
        ([torch.ones(3), torch.ones(3).double()], True, r"float64\[3\]"),
        ([torch.ones(3), torch.full((3,), torch.nan)], True, "not finite"),
    ],
)
def test_a_peer_that_computes_something_else_is_refused(results, draws_noise, message):
    with pytest.raises(ValueError, match=message):
        check_agreement(
            lambda: [torch.ones(3)] * 2, {"peer": lambda: results}, draws_noise=draws_noise
        )
