"""The benchmark of whole steps. Nothing here depends on how long anything takes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.models.cli import MODELS

ROOT = Path(__file__).parents[2]
TRAINED = [name for name in MODELS if name != "decoding"]  # tests/clients has that one


@pytest.mark.parametrize("name", TRAINED)
def test_every_side_trains_the_same_model(name):
    losses = []
    for draws in MODELS[name].sides.values():
        step = MODELS[name].on(draws)
        losses.append([step()[0].item() for _ in range(4)])
    assert losses[0][-1] < losses[0][0]
    for theirs in losses[1:]:  # each has noise of its own
        assert theirs == pytest.approx(losses[0], rel=0.25 if name == "ppo" else 0.03, abs=0.002)


@pytest.mark.parametrize("name", TRAINED)
def test_the_draws_alone_give_every_side_gradients_of_the_same_shapes(name):
    model = MODELS[name]
    ours, *others = ([x.shape for x in model.draws_alone(each)()] for each in model.sides.values())
    assert ours
    assert all(theirs == ours for theirs in others)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("bayesian_network", [(5, 3), (3,), (5, 3), (3,)]),
        ("gamma_poisson", [(5, 3), (5, 3)]),
        ("gumbel_autoencoder", [(5, 30)]),
        ("vae", [(5, 3), (5, 3)]),
        ("ppo", [(5, 6), (6,), (5, 6)]),
    ],
)
def test_every_side_has_the_same_penalty(name, arguments):
    given = [torch.randn(shape) for shape in arguments]
    ours, *others = (draws(*given)[-1] for draws in MODELS[name].sides.values())
    for theirs in others:
        torch.testing.assert_close(theirs.expand_as(ours), ours, rtol=1e-4, atol=1e-4)


def test_the_gain_and_the_share_reach_the_table(tmp_path):
    path = tmp_path / "models.json"
    command = [sys.executable, "-m", "benchmarks.models", "vae", "--seconds", "0", "--json", path]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    (result,) = json.loads(path.read_text())["results"]
    whole, part = result["step_ms"], result["draws_ms"]
    (row,) = (line.split() for line in run.stdout.splitlines() if line.startswith("vae"))
    assert row[2] == f"({part['ours'] / whole['ours']:.0%})"
    assert row[-2] == f"{whole['as written'] / whole['ours']:.2f}x"
