"""The CUDA kernels come in parts: each is built at its first use, or ahead of time."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fake_cuda import WRONG, fake_nvcc, recipe_for

import torchreparam as tr
from torchreparam import __main__ as report
from torchreparam._ops.engine.elementwise import OPS
from torchreparam._runtime import _backend, _build
from torchreparam._runtime._build import ahead, cards, cuda, loader, parts, prebuilt, units
from torchreparam._runtime._build.recipe import digest

pytestmark = pytest.mark.filterwarnings("error:torchreparam")


@pytest.fixture
def builds(machine, check, private_folders, tmp_path):
    """A machine with a toolkit. Lists the recipes that are built, each into a file of its name."""
    machine.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "toolkit", "99.1.0")))
    machine.setattr(prebuilt, "FOLDER", tmp_path / "_prebuilt")
    recipes = []

    def module(name, library):
        return SimpleNamespace(instruction_set="cuda", __file__=str(library))

    def build(recipe, retry):
        recipes.append(recipe)
        (library := tmp_path / f"{digest(recipe.part.encode())}.so").write_text(recipe.part)
        return module(recipe.name, library)

    machine.setattr(loader, "load_or_build", build)
    machine.setattr(loader, "import_library", module)
    return recipes


def test_there_is_a_part_for_each_family():
    assert {*parts.families()} == {op.family for op in OPS}


def test_a_part_compiles_only_what_the_core_has_not(builds):
    own = {
        part: {unit.key: unit.source for unit in units.of(recipe_for(part=part).plan(None))}
        for part in parts.names()
    }
    core = own.pop("core")
    assert not any("rows/" in source for source in core.values())
    added = {part: each.keys() - core.keys() for part, each in own.items()}
    assert all(core.keys() < each.keys() for each in own.values())
    assert all(own["rows"][key].startswith("cuda/rows/") for key in added["rows"])
    assert len(set().union(*added.values())) == sum(map(len, added.values()))


def test_parts_share_objects_and_load_side_by_side(recipe, private_folders):
    modules = []
    for number in 1, 2:
        generated = (("own.cpp", f"long count_threads() {{ return {number}; }}".encode()),)
        part = recipe._replace(
            sources=("ops/tiny.cpp", "own.cpp"), generated=generated, part=f"part{number}"
        )
        modules.append(_build.load(part))
    assert [each.team_size() for each in modules] == [1, 2]
    first, second = ({o.name for o in Path(m.__file__).parent.glob("*.o")} for m in modules)
    assert len(first & second) == 1


def test_a_first_use_builds_and_checks_the_core_and_that_part_alone(builds, check):
    with tr.use_backend("auto"):
        for _ in range(2):
            assert _backend.extension("cuda", "laplace") is not _backend.extension("cuda")
    assert [each.part for each in builds] == ["core", "laplace"]
    assert len(check.devices) == 4  # on two kinds of card


def test_a_part_that_fails_falls_back_alone(builds, check):
    check.ending = f"exec({WRONG!r} * (sys.argv[2] == 'laplace'))"
    with tr.use_backend("auto"):
        with pytest.warns(RuntimeWarning, match="on the GPU for its part 'laplace'.*wrong") as told:
            assert [_backend.extension("cuda", "laplace") for _ in range(2)] == [None, None]
        assert len(told) == 1
        assert tr.backend("cuda") == _backend.extension("cuda", "normal").instruction_set == "cuda"
    with tr.use_backend("native"), pytest.raises(RuntimeError, match=r"part 'laplace'.*wrong"):
        _backend.extension("cuda", "laplace")


def test_without_the_core_no_part_is_tried_and_there_is_one_warning(builds, check):
    check.ending = WRONG
    with tr.use_backend("auto"), pytest.warns(RuntimeWarning) as told:
        assert {_backend.extension("cuda", part) for part in reversed(parts.names())} == {None}
    assert (len(told), [each.part for each in builds]) == (1, ["core"])


def test_the_report_builds_every_part_and_names_one_that_fails(builds, check, machine, capsys):
    check.ending = f"exec({WRONG!r} * (sys.argv[2] == 'normal'))"
    machine.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    machine.setattr(torch.cuda, "get_device_name", lambda _: "A")
    machine.setattr(sys, "argv", ["torchreparam"])
    with tr.use_backend("native"):
        assert report._main() == 1
    assert [each.part for each in builds] == parts.names()
    output = capsys.readouterr().out
    assert "cuda normal   torch (The kernels failed" in output
    assert "cuda rows     cuda\n" in output


@pytest.mark.parametrize(
    ("listed", "served", "not_served"),
    [
        ("8.0;9.0", [(8, 0), (8, 9), (9, 0)], [(7, 5), (10, 0)]),
        ("6.1+PTX 8.6+PTX", [(8, 6), (12, 0)], [(6, 1), (8, 0)]),
        ("10.0a", [(10, 0)], [(10, 3)]),
        ("7.0;8.0;12.0", [(8, 0)], [(7, 0), (12, 0)]),  # which this nvcc does not know
        ("Hopper", [(9, 0), (10, 0)], [(8, 9)]),
    ],
)
def test_the_cards_that_torchs_list_serves(monkeypatch, listed, served, not_served):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    targets = cards.listed_targets([(6, 1), (8, 0), (8, 6), (9, 0), (10, 0)])
    found = [card for card in served + not_served if any(cards.runs_on(t, card) for t in targets)]
    assert found == served


def test_kernels_built_ahead_need_no_toolkit_and_leave_the_package_alone(builds, machine, tmp_path):
    machine.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0")
    ahead.prebuild()
    assert [each.part for each in builds] == ["", *parts.names()]
    shutil.rmtree(tmp_path / "toolkit")
    shipped = [*prebuilt.FOLDER.rglob("*")]
    assert Path(cuda.load_checked("rows", retry=False).__file__) in shipped
    assert [*prebuilt.FOLDER.rglob("*")] == shipped
    assert len([*_build.cache_folder().glob("*/*.verdict")]) == 2
    with pytest.raises(_build.BuildError, match=r"don't fit these cards.*No nvcc fits"):
        cuda.load(parts.recipe("rows"), [(9, 0), (10, 0)], retry=False)


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TORCH_CUDA_ARCH_LIST", "", ""),
        ("TORCH_CUDA_ARCH_LIST", "6.0", "7.0 or later"),
        ("TORCH_CUDA_ARCH_LIST", "7.0", "that nvcc builds for"),
        ("TORCH_CUDA_ARCH_LIST", "ninety", "ninety"),
        ("CUDA_HOME", "/nowhere", "No nvcc fits"),
    ],
)
def test_without_cards_or_nvcc_only_the_cpus_kernels_are_built_ahead(
    builds, machine, capsys, variable, value, cause
):
    machine.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    machine.setenv(variable, value)
    ahead.prebuild()
    assert [each.toolkit for each in builds] == [None]
    assert cause in capsys.readouterr().err
