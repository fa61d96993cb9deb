import re
import runpy
from pathlib import Path

import pytest

import torchreparam as tr

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_demo_fits_its_target_and_reports_both_times(capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    output = capsys.readouterr().out

    loc, scale = re.search(r"loc (\S+), scale (\S+)", output).groups()
    assert float(loc) == pytest.approx(5, abs=0.1)
    assert float(scale) == pytest.approx(5, abs=0.1)
    assert f"Back end: {tr.backend()}\n" in output
    assert re.findall(r"(\S+) +[\d.]+ ms", output) == ["torch.distributions", "torchreparam"]


def final_figure(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return float(re.search(r"^final \D+([\d.]+)", capsys.readouterr().out, re.MULTILINE)[1])


def test_a_router_learns_through_a_supervised_loss(capsys):
    assert final_figure("upstream_draw.py", capsys) < 0.1


def test_reinforce_solves_cartpole(capsys):
    assert final_figure("cartpole.py", capsys) >= 475
