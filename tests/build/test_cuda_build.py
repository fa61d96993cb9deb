"""From the first CUDA tensor to its kernels: the toolkit, the verdict, the fallback.

`make cuda-build` runs the real compiler.
"""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import emulator
import pytest
import torch
from emulator.build import MODULE, build
from fake_cuda import WRONG, fake_nvcc, recipe_for

import torchreparam as tr
from torchreparam._runtime import _build
from torchreparam._runtime._build import loader, verdict

CARDS = {"some card": ["cuda:0"]}


def require_pass(library, kinds=CARDS, *, retry=False, name="kernels", part="core"):
    verdict.require_pass(verdict.Subject(name, library, part), kinds, library.parent, retry=retry)


def test_the_recipe_is_for_the_cards_present_and_looks_through_a_wrapper(machine, tmp_path):
    wrapper = fake_nvcc(tmp_path / "wrapper", "99.4.7", home=tmp_path / "real")
    machine.setenv("PATH", str(wrapper / "bin"))
    toolkit = recipe_for().toolkit
    assert (toolkit.home, toolkit.version) == (str(tmp_path / "real"), "99.4.7")
    assert [flag[-5:] for flag in toolkit.flags if "gencode" in flag] == ["sm_86", "sm_90"]


def test_another_toolkit_or_card_is_another_build(machine, tmp_path):
    keys = set()
    for version in "99.1.0", "99.2.0":
        machine.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / version, version)))
        keys |= {recipe_for([card]).key(tmp_path) for card in [(8, 0), (9, 0)]}
    assert len(keys) == 4


@pytest.mark.parametrize(
    ("wheel", "variable", "version", "taken"),
    [
        ("99.1.5", "PATH", "99.4.0", "wheel"),
        ("99.2.5", "PATH", "99.0.0", "system"),
        ("99.1.5", "CUDA_HOME", "99.0.0", "system"),
        ("99.1.5", "CUDA_HOME", "98.0.0", "wheel"),
    ],
)
def test_a_wheel_of_torchs_release_comes_after_cuda_home_and_before_path(
    machine, tmp_path, wheel, variable, version, taken
):
    homes = {
        "wheel": fake_nvcc(tmp_path / "site/nvidia/cu99", wheel),
        "system": fake_nvcc(tmp_path / "system", version),
    }
    machine.syspath_prepend(tmp_path / "site")
    machine.setenv(variable, str(homes["system"] / ("bin" if variable == "PATH" else "")))
    assert recipe_for().toolkit.home == str(homes[taken])


@pytest.mark.parametrize(("release", "has_wheels"), [("99.1", True), ("12.8", False)])
def test_the_extra_is_advised_where_it_has_an_nvcc(machine, tmp_path, release, has_wheels):
    machine.setattr(torch.version, "cuda", release)
    machine.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(_build.BuildError, match="toolkit") as caught:
        recipe_for()
    assert ('`pip install ".[cuda]"`' in str(caught.value)) == has_wheels


@pytest.mark.parametrize(
    ("version", "cause"), [(None, "nvcc does not run"), ("98.9.1", "nvcc is for CUDA 98.9.1")]
)
def test_without_a_fitting_nvcc_there_is_one_warning_and_the_cpu_is_untouched(
    machine, tmp_path, version, cause
):
    machine.setenv("CUDA_HOME", str(fake_nvcc(tmp_path, version) if version else tmp_path))
    with (
        tr.use_backend("auto"),
        pytest.warns(RuntimeWarning, match=f"GPU.*{cause}.*CUDA 99") as caught,
    ):
        assert [tr.backend("cuda"), tr.backend("cuda:1")] == ["torch"] * 2
    assert len(caught) == 1
    with tr.use_backend("native"):
        assert tr.backend("cpu") != "torch"
        with pytest.raises(RuntimeError, match=cause):
            tr.backend("cuda")


def test_the_advice_silences_the_gpus_warning_and_leaves_the_mode_alone(machine, tmp_path):
    machine.setenv("CUDA_HOME", str(tmp_path))
    with tr.use_backend("auto"), pytest.warns(RuntimeWarning) as caught:
        tr.backend("cuda")
    message = str(caught[0].message)
    assert message.startswith(re.search("PYTHONWARNINGS='ignore:([^:,']+)'", message)[1])
    assert "TORCHREPARAM_BACKEND" not in message


@pytest.mark.parametrize("mode", ["auto", "native"])
def test_a_rocm_torch_quietly_uses_plain_torch_on_the_gpu(machine, mode):
    machine.setattr(torch.version, "cuda", None)
    machine.setattr(torch.version, "hip", "7.0")
    with tr.use_backend(mode), warnings.catch_warnings():
        warnings.simplefilter("error")
        assert tr.backend("cuda") == "torch" != tr.backend("cpu")


ON_WINDOWS = """
import os, shutil, signal, subprocess, sys, tempfile, uuid, torch, torchreparam as tr
sys.platform, sys.modules["fcntl"] = "win32", None
del signal.SIGBUS, signal.SIGKILL, os.getuid, os.statvfs
torch.version.cuda, torch.cuda.is_available = "99.1", lambda: True
print(*(tr.backend(device) for device in ("cuda", "cpu", "cuda")))
"""


def test_windows_with_a_cuda_torch_gives_one_warning():
    done = subprocess.run(
        [sys.executable, "-Walways", "-c", ON_WINDOWS],
        cwd=Path(tr.__file__).parents[1],
        env={**os.environ, "TORCHREPARAM_BACKEND": "auto"},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "torch torch torch\n", done.stderr
    assert done.stderr.count("Warning: torchreparam") == done.stderr.count("use WSL") == 1


def test_an_old_card_and_a_torch_without_cuda_are_named(machine):
    with pytest.raises(_build.BuildError, match=r"a card here has 6\.1"):
        recipe_for([(6, 1), (8, 0)])
    machine.setattr(torch.version, "cuda", None)
    with pytest.raises(_build.BuildError, match="an NVIDIA card"):
        recipe_for()


@pytest.mark.parametrize("ending", ["", WRONG])
def test_each_kind_of_card_is_checked_and_a_mismatch_is_a_failed_build(
    machine, check, tmp_path, ending
):
    machine.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "toolkit", "99.1.0")))
    module = SimpleNamespace(instruction_set="cuda", __file__=str(check.library))
    machine.setattr(loader, "load_or_build", lambda recipe, retry: module)
    check.ending = ending
    with tr.use_backend("auto"):
        if ending:
            with pytest.warns(RuntimeWarning, match="failed their self-check on A: It is wrong"):
                assert tr.backend("cuda") == "torch"
        else:
            assert tr.backend("cuda") == "cuda"
            assert sorted(check.devices) == ["cuda:1", "cuda:2"]


@pytest.mark.parametrize(
    ("ending", "message"),
    [(WRONG, "It is wrong"), ("os.abort()", "status -6")],
)
def test_a_verdict_is_kept_until_a_failure_is_retried(check, ending, message):
    check.ending = ending
    for _ in range(2):
        with pytest.raises(_build.BuildError, match=message):
            require_pass(check.library)
    assert len(check.devices) == 1
    check.ending = ""
    for _ in range(2):
        require_pass(check.library, retry=True)
    assert len(check.devices) == 2


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit('it is busy')",
        "os.kill(os.getpid(), 15)",
        "import nothing",
        "print('what():  std::bad_alloc', flush=True); os.abort()",
    ],
)
def test_a_check_that_does_not_finish_gives_no_verdict(check, ending):
    check.ending = ending
    with pytest.raises(_build.BuildError, match="could not run on cuda:0"):
        require_pass(check.library)
    check.ending = ""
    require_pass(check.library)


def test_a_check_that_hangs_is_waited_for_once(check, monkeypatch):
    monkeypatch.setattr(verdict, "_SECONDS", 0.2)
    check.ending = "import time; time.sleep(60)"
    for _ in range(2):
        with pytest.raises(_build.BuildError, match=r"failed their self-check.*did not end"):
            require_pass(check.library, {"some card": ["cuda:0", "cuda:1"]})
    assert check.devices == ["cuda:0"]


def test_the_check_finds_the_package_in_a_folder_with_a_colon(monkeypatch, tmp_path):
    (package := tmp_path / "a:b" / "torchreparam").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "_self_check.py").write_text(f"import sys; {WRONG}")
    monkeypatch.setattr(verdict, "CHECK", package / "_self_check")
    with pytest.raises(_build.BuildError, match="It is wrong"):
        require_pass(tmp_path / "kernels.so")


def test_a_free_card_stands_in_for_a_busy_one_of_its_kind(check):
    check.ending = "sys.exit(sys.argv[1] == 'cuda:0')"
    require_pass(check.library, {"some card": ["cuda:0", "cuda:1", "cuda:2"]})
    assert check.devices == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("mutation", "message"),
    [
        (None, None),
        (
            ("inclusive", "rows/counts.cu", "= {weight, rest};", "= {weight, rest + weight};"),
            "draw of counts",
        ),
    ],
    ids=["right", "wrong"],
)
def test_the_real_self_check_tells_right_kernels_from_wrong(
    monkeypatch, tmp_path, mutation, message
):
    library = tmp_path / "kernels.so"
    library.symlink_to(build(mutation=mutation))
    real = verdict.command

    def on_the_emulator(*given):
        python, flag, program, *arguments = real(*given)
        start = "import emulator; emulator.install(sys.argv[2]); runpy.run_module"
        return [python, flag, program.replace("runpy.run_module", start), *arguments]

    monkeypatch.setattr(verdict, "command", on_the_emulator)
    kinds = {"the emulator": [emulator.DEVICE]}
    if mutation is None:
        require_pass(library, kinds, name=MODULE, part="rows")
        assert [path.read_text() for path in tmp_path.glob("*.verdict")] == ["passed\n"]
    else:
        with pytest.raises(_build.BuildError, match=f"self-check on the emulator: .*{message}"):
            require_pass(library, kinds, name=MODULE, part="rows")
