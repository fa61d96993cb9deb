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

import torchreparam as tr
from torchreparam._runtime import _backend, _build
from torchreparam._runtime._build import cuda, verdict

CARDS = {"some card": ["cuda:0"]}
WRONG = f"print('It is wrong.'); sys.exit({verdict.WRONG})"


def fake_nvcc(folder, version, home=None):
    """With `home`, it is a wrapper for a toolkit that lies there."""
    (folder / "bin").mkdir(parents=True)
    program = folder / "bin" / "nvcc"
    program.write_text(
        f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n"
        f"echo '#$ _HERE_={(home or folder) / 'bin'}' >&2\n"
    )
    program.chmod(0o755)
    return folder


@pytest.fixture
def machine(monkeypatch):
    """A new process with two kinds of card, a torch for CUDA 99.1, and no toolkit that fits it."""
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6), (9, 0)].__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", "ABA".__getitem__)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 2)
    for name in "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    loaded = {"cpu": _backend.extension()}
    for name, value in {"_modules": loaded, "_failures": {}, "_warned": set()}.items():
        monkeypatch.setattr(_backend, name, value)
    return monkeypatch


def test_the_recipe_is_for_the_cards_present_and_looks_through_a_wrapper(machine, tmp_path):
    wrapper = fake_nvcc(tmp_path / "wrapper", "99.4.7", home=tmp_path / "real")
    machine.setenv("PATH", str(wrapper / "bin"))
    toolkit = cuda.cuda_recipe().toolkit
    assert (toolkit.home, toolkit.version) == (str(tmp_path / "real"), "99.4.7")
    assert [flag[-5:] for flag in toolkit.flags if "gencode" in flag] == ["sm_86", "sm_90"]


def test_another_toolkit_or_card_is_another_build(machine, tmp_path):
    keys = set()
    for version in "99.1.0", "99.2.0":
        machine.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / version, version)))
        keys |= {cuda.cuda_recipe([card]).key(tmp_path) for card in [(8, 0), (9, 0)]}
    assert len(keys) == 4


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
        cuda.cuda_recipe([(6, 1), (8, 0)])
    machine.setattr(torch.version, "cuda", None)
    with pytest.raises(_build.BuildError, match="an NVIDIA card"):
        cuda.cuda_recipe()


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Stands in for the self-check's process, which then ends as `check.ending` says."""
    state = SimpleNamespace(ending="", devices=[], library=tmp_path / "kernels.so")

    def command(name, library, device):
        state.devices.append(device)
        return [sys.executable, "-c", f"import os, sys; {state.ending}", device]

    monkeypatch.setattr(verdict, "command", command)
    return state


@pytest.mark.parametrize("ending", ["", WRONG])
def test_each_kind_of_card_is_checked_and_a_mismatch_is_a_failed_build(
    machine, check, tmp_path, ending
):
    machine.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "toolkit", "99.1.0")))
    module = SimpleNamespace(instruction_set="cuda", __file__=str(check.library))
    machine.setattr(cuda.loader, "load", lambda recipe, retry: module)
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
            verdict.require_pass("kernels", check.library, CARDS, retry=False)
    assert len(check.devices) == 1
    check.ending = ""
    for _ in range(2):
        verdict.require_pass("kernels", check.library, CARDS, retry=True)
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
        verdict.require_pass("kernels", check.library, CARDS, retry=False)
    check.ending = ""
    verdict.require_pass("kernels", check.library, CARDS, retry=False)


def test_the_check_finds_the_package_in_a_folder_with_a_colon(monkeypatch, tmp_path):
    (package := tmp_path / "a:b" / "torchreparam").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "_self_check.py").write_text(f"import sys; {WRONG}")
    monkeypatch.setattr(verdict, "CHECK", package / "_self_check")
    with pytest.raises(_build.BuildError, match="It is wrong"):
        verdict.require_pass("kernels", tmp_path / "kernels.so", CARDS, retry=False)


def test_a_free_card_stands_in_for_a_busy_one_of_its_kind(check):
    check.ending = "sys.exit(sys.argv[1] == 'cuda:0')"
    verdict.require_pass(
        "kernels", check.library, {"some card": ["cuda:0", "cuda:1", "cuda:2"]}, retry=False
    )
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
    cards = {"the emulator": [emulator.DEVICE]}
    if mutation is None:
        verdict.require_pass(MODULE, library, cards, retry=False)
        assert [path.read_text() for path in tmp_path.glob("*.verdict")] == ["passed\n"]
    else:
        with pytest.raises(_build.BuildError, match=f"self-check on the emulator: .*{message}"):
            verdict.require_pass(MODULE, library, cards, retry=False)
