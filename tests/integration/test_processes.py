"""DataLoader workers, and two ranks of `torch.distributed` on the loopback interface."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import torchreparam as tr
from torchreparam._runtime import _backend

ROOT = Path(__file__).parents[2]


class Noisy(Dataset):
    """Large enough for the kernels to share between threads."""

    def __init__(self):
        self.normal = tr.Normal(torch.zeros(200_000), log_scale=0.0)
        self.choice = tr.Categorical(logits=torch.zeros(2_000, 100))

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return self.normal.sample()[:8], self.choice.sample()[:8], tr.backend()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_draw_their_own_noise_and_a_seed_repeats_it(native, start):
    torch.set_num_threads(2)
    dataset = Noisy()
    dataset[0]  # so a fork comes after the thread pool has started

    def epoch():
        torch.manual_seed(3)
        loader = DataLoader(
            dataset, None, num_workers=2, multiprocessing_context=start, timeout=200
        )
        return list(zip(*loader, strict=True))

    *draws, backends = epoch()
    assert set(backends) == {tr.backend()}
    assert all(len(torch.stack(each).unique(dim=0)) == len(dataset) for each in draws)
    if start == "fork":
        torch.testing.assert_close(epoch()[:2], draws, rtol=0, atol=0)


def on_two_ranks(script, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    run = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, ROOT / script],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback, **variables},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert run.returncode == 0, run.stderr
    return run


def test_one_rank_builds_and_replicas_stay_equal_on_their_own_noise(native, tmp_path):
    # With the objects of the usual build, the rank that builds has only to link them.
    built = Path(_backend.extension().__file__).parent
    shutil.copytree(
        built, tmp_path / "torchreparam" / built.name, ignore=shutil.ignore_patterns("*.so")
    )
    run = on_two_ranks("examples/data_parallel.py", TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert run.stderr.count("building the kernels") == 1
    lines = re.findall(r"on (\w+): first draw (\S+), parameters (\w+), (\S+) from", run.stdout)
    backends, draws, parameters, errors = zip(*lines, strict=True)
    assert backends == (tr.backend(),) * 2
    assert draws[0] != draws[1]
    assert parameters[0] == parameters[1]
    assert float(errors[0]) < 0.01  # half of the posterior's standard deviation


def test_dtensor_parameters_give_what_ordinary_tensors_do():
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests/harness")])
    run = on_two_ranks("tests/integration/dtensor_ranks.py", PYTHONPATH=path)
    assert run.stdout.count("all agree") == 2
