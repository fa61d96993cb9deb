"""Exported and traced programs are torch's ops alone, and run without this package."""

import subprocess
import sys

import pytest
import torch
from programs import PROGRAMS, example, results, seeded, traceable
from torch.testing import assert_close

import torchreparam as tr

pytestmark = [
    pytest.mark.usefixtures("native"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit"),
]

# An import of a name that is None in `sys.modules` raises, as if it were not installed.
RUN_WITHOUT_US = """
import pathlib, sys, torch
sys.modules["torchreparam"] = None
folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.expected"):
    x, expected = torch.load(path)
    saved = path.with_suffix("")
    call = torch.jit.load(saved) if saved.suffix == ".jit" else torch.export.load(saved).module()
    for seed, outputs in enumerate(expected):
        torch.manual_seed(seed)
        torch.testing.assert_close(tuple(call(x)), outputs, msg=lambda text: f"{saved}: {text}")
    print(saved.name)
"""


def in_plain_torch(program, x, seed):
    with tr.use_backend("torch"):
        torch.manual_seed(seed)
        return tuple(each.detach() for each in program(x))


def test_saved_programs_run_and_draw_afresh_where_the_package_is_missing(tmp_path):
    for name, make in PROGRAMS.items():
        program, x, other = make().double(), example().detach(), example().detach()
        torch.export.save(torch.export.export(program, (x,)), tmp_path / f"{name}.pt2")
        torch.jit.trace(program, x).save(tmp_path / f"{name}.jit")
        expected = [in_plain_torch(program, other, seed) for seed in range(2)]
        for kind in ("pt2", "jit"):
            torch.save((other, expected), tmp_path / f"{name}.{kind}.expected")
    run = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_US, tmp_path], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert len(run.stdout.split()) == 2 * len(PROGRAMS)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_trace_that_was_made_with_gradients_off_can_be_trained(name):
    program, x = PROGRAMS[name]().double(), example()
    with torch.no_grad():
        traced = torch.jit.trace(program, example())
    with tr.use_backend("torch"):
        assert_close(results(traced, program, x), results(program, program, x))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "counts"])  # see `_binomial`
def test_an_exported_batch_size_is_dynamic(name, strict):
    program, x = traceable(name), example(7).detach()
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(
        program, (example(5).detach(),), dynamic_shapes=shapes, strict=strict
    )
    assert "torchreparam" not in exported.graph_module.code
    assert_close(seeded(exported.module(), x), in_plain_torch(program, x, seed=1))


def test_an_exported_program_still_validates():
    class Score(torch.nn.Module):
        def forward(self, scale, index):
            return tr.Normal(0.0, scale).entropy() + tr.Categorical(scale).log_prob(index)

    scale, index = torch.ones(3), torch.tensor(2)
    call = torch.export.export(Score(), (scale, index)).module()
    with pytest.raises(RuntimeError, match="scale must be positive"):
        call(-scale, index)
    with pytest.raises(RuntimeError, match="support"):
        call(scale, index + 1)
