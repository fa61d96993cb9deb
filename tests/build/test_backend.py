"""The modes, the fallback and `python -m torchreparam`. `test_build.py` has the build itself."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import torchreparam as tr
from torchreparam import __main__ as report
from torchreparam._runtime import _backend, _build

pytestmark = pytest.mark.filterwarnings("error:torchreparam")


class FakeLoader:
    def __init__(self):
        self.module = SimpleNamespace(instruction_set="generic", __file__="kernels.so")
        self.fails = False
        self.retries = []  # The `retry` of each call.
        self.meanwhile = lambda: None

    def __call__(self, recipe, *, retry):
        self.retries.append(retry)
        self.meanwhile()
        if self.fails:
            raise _build.BuildError("The cause. The fix.")
        return self.module


@pytest.fixture
def loader(monkeypatch):
    """The state of a new process in mode "auto", with a loader that builds nothing."""
    for name, value in {
        "_default": "auto",
        "_all_want_kernels": True,
        "_modules": {},
        "_failures": {},
        "_warned": set(),
    }.items():
        monkeypatch.setattr(_backend, name, value)
    monkeypatch.setattr(_backend._process, "mode", "auto")
    monkeypatch.setattr(_build, "load", fake := FakeLoader())
    monkeypatch.setattr(sys, "argv", ["torchreparam"])
    return fake


def run_python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(tr.__file__).parents[1],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("mode", ["auto", "native"])
def test_extension_is_loaded_once(loader, mode):
    with tr.use_backend(mode):
        assert _backend.extension() is loader.module
        assert tr.backend() == tr.backend(torch.device("cpu")) == "generic"
    assert loader.retries == [mode == "native"]


def test_mode_torch_builds_nothing_and_hides_a_loaded_extension(loader):
    with tr.use_backend("torch"):
        assert tr.backend() == "torch"
        assert _backend.extension() is None
    assert not loader.retries
    assert _backend.extension() is loader.module
    with tr.use_backend("torch"):
        assert _backend.extension() is None


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "meta", torch.device("mps")])
def test_other_devices_use_torch_and_build_nothing(loader, device):
    assert tr.backend(device) == "torch"
    assert not loader.retries


def test_failure_warns_once_in_auto_and_always_raises_in_native(loader):
    loader.fails = True
    with pytest.warns(RuntimeWarning, match=r"The cause\. The fix\.") as caught:
        assert [tr.backend() for _ in range(3)] == ["torch"] * 3
    assert len(caught) == 1
    for _ in range(2):
        with tr.use_backend("native"), pytest.raises(RuntimeError, match="The cause"):
            _backend.extension()
    assert len(loader.retries) == 1


def test_failure_in_native_still_warns_in_auto(loader):
    loader.fails = True
    with tr.use_backend("native"), pytest.raises(RuntimeError, match="The cause"):
        tr.backend()
    with pytest.warns(RuntimeWarning, match="The cause"):
        assert _backend.extension() is None


def test_interrupted_build_is_not_a_failure(loader):
    # What Ctrl-C runs. The signal itself is ignored in a job that a shell put in the background.
    loader.meanwhile = lambda: signal.default_int_handler(signal.SIGINT, None)
    with pytest.raises(KeyboardInterrupt):
        _backend.extension()
    loader.meanwhile = lambda: None
    assert _backend.extension() is loader.module


def test_threads_share_one_build(loader):
    loader.meanwhile = lambda: time.sleep(0.2)
    with ThreadPoolExecutor(4) as pool:
        modules = list(pool.map(lambda _: _backend.extension(), range(4)))
    assert modules == [loader.module] * 4
    assert len(loader.retries) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_during_a_build_does_not_deadlock(loader):
    building, forked = threading.Event(), threading.Event()
    loader.meanwhile = lambda: (building.set(), forked.wait())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_backend.extension)
        building.wait()
        child = os.fork()
        if child == 0:
            try:
                signal.alarm(10)
                loader.meanwhile = lambda: None
                os._exit(0 if _backend.extension() is loader.module else 1)
            finally:
                os._exit(2)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_use_backend_nests_is_process_wide_and_restores_after_an_error(loader):
    with tr.use_backend("torch"):
        with pytest.raises(KeyError), tr.use_backend("native"), ThreadPoolExecutor(1) as pool:
            assert pool.submit(_backend.mode).result() == "native"
            raise KeyError
        assert _backend.mode() == "torch"
    assert _backend.mode() == "auto"


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_overlapping_blocks_keep_their_own_modes_and_none_sticks(loader, first_to_end):
    modes = ["torch", "native"]
    blocks = [tr.use_backend(mode) for mode in modes]
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        threads = [one, other]

        def in_each(function):
            return [*(thread.submit(function).result() for thread in threads), function()]

        for thread, block in zip(threads, blocks, strict=True):
            thread.submit(block.__enter__).result()
        assert in_each(_backend.mode) == ["torch", "native", "native"]
        for _ in ("loading", "loaded"):
            assert in_each(_backend.extension) == [None, loader.module, loader.module]
        last = 1 - first_to_end
        threads[first_to_end].submit(blocks[first_to_end].__exit__, None, None, None).result()
        assert in_each(_backend.mode) == [modes[last]] * 3
        blocks[last].__exit__(None, None, None)  # in a thread that did not open it
        assert in_each(_backend.mode) == ["auto"] * 3


def test_blocks_of_one_thread_may_end_in_any_order_as_coroutines_end_them(loader):
    first, second = tr.use_backend("torch"), tr.use_backend("native")
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    assert _backend.mode() == "native"
    second.__exit__(None, None, None)
    assert _backend.mode() == "auto"


def sign_of_mode(x):
    return -x if _backend.mode() == "torch" else +x


def test_compiled_code_follows_its_threads_mode_and_compiles_once_for_each(loader):
    torch.compiler.reset()
    compiled, x = torch.compile(sign_of_mode, fullgraph=True, backend="eager"), torch.ones(())

    def in_block(mode):
        with tr.use_backend(mode):
            return compiled(x)

    assert [compiled(x), in_block("torch")] == [1, -1]
    with ThreadPoolExecutor(1) as pool, torch.compiler.set_stance("fail_on_recompile"):
        with tr.use_backend("torch"):
            assert pool.submit(compiled, x).result() == -1
            assert pool.submit(in_block, "auto").result() == 1
            pool.submit((other := tr.use_backend("auto")).__enter__).result()
            assert [compiled(x), pool.submit(compiled, x).result()] == [-1, 1]
            other.__exit__(None, None, None)
        assert compiled(x) == 1


@pytest.mark.parametrize("breaks", [False, True])
def test_a_block_inside_compiled_code_holds_there_and_ends(loader, breaks):
    def program(x):
        with tr.use_backend("torch"):
            if breaks:
                torch._dynamo.graph_break()
            inside = sign_of_mode(x)
        return inside, sign_of_mode(x)

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=not breaks, backend="eager")
    assert [compiled(torch.ones(())) for _ in range(2)] == [(-1, 1)] * 2
    with ThreadPoolExecutor(1) as pool:
        with tr.use_backend("native"):
            assert pool.submit(compiled, torch.ones(())).result() == (-1, 1)
        assert pool.submit(_backend.mode).result() == _backend.mode() == "auto"


@pytest.mark.parametrize(
    ("call", "argument", "error", "message"),
    [
        (tr.use_backend, "avx2", ValueError, "mode must be .* got 'avx2'"),
        (tr.use_backend, None, ValueError, "mode must be .* got None"),
        (tr.backend, "native", ValueError, "device must .* got 'native'"),
        (tr.backend, None, TypeError, "device must .* got None"),
    ],
)
def test_bad_argument_is_named(call, argument, error, message):
    with pytest.raises(error, match=message):
        call(argument)


def test_import_builds_nothing_and_a_bad_variable_fails_at_first_use():
    program = """
import sys, torchreparam
print([name for name in sys.modules if "reparam._build" in name or "cpp_extension" in name])
torchreparam.backend()
"""
    result = run_python("-c", program, TORCHREPARAM_BACKEND="fast")
    assert result.stdout == "[]\n"
    assert "ValueError: TORCHREPARAM_BACKEND must be" in result.stderr
    assert "'fast'" in result.stderr


def test_no_compiler_gives_one_warning_with_the_fix_and_then_plain_torch():
    program = "import torchreparam as tr; print(tr.backend(), tr.backend())"
    result = run_python(
        "-Walways", "-c", program, TORCHREPARAM_BACKEND="auto", CXX="", PATH="/nowhere"
    )
    assert result.stdout == "torch torch\n"
    assert result.stderr.count("No C++ compiler was found on PATH. Install one") == 1


def test_report_gives_the_reason_for_a_fallback_and_the_cache_folder(tmp_path):
    variables = {"TORCHREPARAM_BACKEND": "auto", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    result = run_python("-m", "torchreparam", CXX="/nowhere", **variables)
    rows = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert result.returncode == 0
    assert rows["torch"] == torch.__version__
    assert rows["cpu"].startswith("torch (No C++ compiler")
    assert rows["cache"] == str(tmp_path / "torchreparam")


@pytest.mark.parametrize(
    ("mode", "fails", "status", "cpu", "retries"),
    [
        ("auto", False, 0, "generic", [True]),
        ("auto", True, 0, "torch (The cause. The fix.)", [True]),
        ("native", True, 1, "torch (The cause. The fix.)", [True]),
        ("torch", False, 0, "torch (TORCHREPARAM_BACKEND=torch)", []),
    ],
)
def test_report_retries_the_build_and_fails_only_in_native(
    loader, capsys, mode, fails, status, cpu, retries
):
    loader.fails = fails
    with tr.use_backend(mode):
        assert report._main() == status
    assert f"cpu           {cpu}\n" in capsys.readouterr().out
    assert loader.retries == retries
