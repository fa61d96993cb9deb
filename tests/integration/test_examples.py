import re
import runpy
from pathlib import Path

import pytest

import torchreparam as tr

EXAMPLES = Path(__file__).parents[2] / "examples"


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


def run(name, *arguments, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "epochs", "at_least", "gap"),
    [("vae.py", 20, -27.5, 0.4), ("bayesian_network.py", 20, -0.5, 0.1)],
)
def test_a_model_scores_as_it_does_on_torch(
    name, epochs, at_least, gap, tmp_path, monkeypatch, capsys
):
    scores = []
    for switch in ([], ["--torch"]):
        plot = tmp_path / f"plot{len(switch)}.png"
        arguments = ["--epochs", epochs, "--plot", plot, *switch]
        output = run(name, *arguments, monkeypatch=monkeypatch, capsys=capsys)
        scores.append(float(re.search(r"held-out \D+ (-[\d.]+)", output)[1]))
        assert plot.read_bytes().startswith(b"\x89PNG")
    assert min(scores) > at_least
    assert abs(scores[0] - scores[1]) < gap


@pytest.mark.parametrize("switch", [[], ["--torch"]])
def test_the_estimators_variances_are_in_order(switch, tmp_path, monkeypatch, capsys):
    plot = tmp_path / "plot.png"
    output = run(
        "gradient_variance.py", "--plot", plot, *switch, monkeypatch=monkeypatch, capsys=capsys
    )
    near, far = zip(*re.findall(r"variance (\S+) near the target, (\S+)", output), strict=True)
    assert float(far[0]) > 3 * float(far[1])
    assert float(near[1]) > 100 * float(near[2]) > 0
    by_noise = re.findall(r"noise: variance (\S+) for loc, (\S+) for log_scale", output)
    plain, antithetic, sobol = ([*map(float, each)] for each in by_noise)
    assert plain[0] > 30 * max(antithetic[0], sobol[0]) > 0
    assert antithetic[1] > plain[1] > 8 * sobol[1] > 0
    assert plot.read_bytes().startswith(b"\x89PNG")
