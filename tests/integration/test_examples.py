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
    [
        ("vae.py", 20, -27.5, 0.4),
        ("bayesian_network.py", 20, -0.5, 0.1),
        ("gamma_poisson.py", 100, -150, 2),
    ],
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


def test_each_estimator_trains_the_discrete_vae(tmp_path, monkeypatch, capsys):
    def scores(*switches):
        arguments = ["--epochs", 20, "--plot", tmp_path / "plot.png", *switches]
        output = run("discrete_vae.py", *arguments, monkeypatch=monkeypatch, capsys=capsys)
        return {name: float(x) for name, x in re.findall(r"(\S+): held-out ELBO (\S+)", output)}

    ours, theirs = scores(), scores("--torch", "--estimator", "straight-through")
    # A decoder that ignores its codes scores -27.2.
    assert len(ours) == 3 and min(ours.values()) > -26.8
    assert theirs == {"straight-through": pytest.approx(ours["straight-through"], abs=0.5)}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_docs_give_the_discrete_estimators_bias_and_variance(monkeypatch, capsys):
    def table(text):
        rows = re.findall(r"^\| (.*?) \| (\d+\.\d\d) \| (\d+\.\d) \|$", text, re.MULTILINE)
        return {(name, at): float(x) for name, *figures in rows for at, x in enumerate(figures)}

    found = table(run("discrete_gradients.py", monkeypatch=monkeypatch, capsys=capsys))
    page = (EXAMPLES.parent / "docs" / "estimators.md").read_text().partition("## Choosing")[0]
    assert len(found) == 14 and table(page) == pytest.approx(found, rel=0.05, abs=0.02)
    assert found["REINFORCE", 0] < 0.03 < found["straight-through", 0]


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
