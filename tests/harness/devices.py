"""`--device cuda` and `--device emulated`: the tests of the ops, with that default device.

They are the tests in tests/families/ that choose a back end, and all those in tests/device/.
"""

from pathlib import Path

import emulator
import pytest
import torch
from emulator.build import build

import torchreparam as tr
from torchreparam._runtime import _backend
from torchreparam._runtime._build import parts

PARTS = parts.names()
MARKERS = [
    "cpu_only: it is about the CPU's threads or tensors",
    "device_assert: on a GPU its bad input is a device-side assert, which no process survives",
    "not_emulated: it needs streams, graphs or a compiler, or is too large for the emulator",
]


def seeded_generator(seed):
    return torch.Generator(torch.get_default_device()).manual_seed(seed)


def generators():
    """The module with the default device's `get_rng_state` and `set_rng_state`."""
    name = torch.get_default_device().type
    return torch if name == "cpu" else torch.get_device_module(name)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda", emulator.DEVICE])
    parser.addoption("--order", default="shuffled", choices=emulator.ORDERS, help="of the emulator")
    parser.addoption("--shard", default="0/1", help="I/N: every Nth test of a device, from the Ith")
    parser.addoption("--library", type=Path, help="a build of the emulator, in place of the usual")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    option = config.option
    if option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda: torch finds no GPU")
    if option.device == emulator.DEVICE:
        emulator.install(option.library or build())
    if option.device != "cpu":
        torch.set_default_device(option.device)  # for the tensors that test modules make


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "device" or collection_path.parent.name == "device":
        return config.option.device == "cpu" or None
    if collection_path.match("test_*.py") and config.option.device != "cpu":
        return collection_path.parent.name != "families" or None
    return None


def pytest_collection_modifyitems(config, items):
    device = config.option.device
    if device == "cpu":
        return
    unfit = {"cpu_only", "device_assert" if device == "cuda" else "not_emulated"}

    def fits(item):
        chosen = item.path.parent.name == "device" or {"backend", "native"} & {*item.fixturenames}
        return chosen and not unfit & {marker.name for marker in item.iter_markers()}

    first, step = map(int, config.option.shard.split("/"))
    kept = dict.fromkeys([*filter(fits, items)][first::step])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.fixture(autouse=True)
def device(request):
    name = request.config.option.device
    if name == "cpu":
        yield name
        return
    if name == emulator.DEVICE:
        emulator.set_order(request.config.option.order)
        emulator.take_asserts()
    torch.set_default_device(name)
    # So few blocks that every kernel has to stride. A GPU's other tests have all that it takes.
    few = name == emulator.DEVICE or (
        request.path.name.endswith("_edges.py") and request.path.parent.name == "device"
    )
    with tr.use_backend("native"):
        for part in PARTS:
            _backend.extension(name, part).limit_blocks(3 if few else 2**31 - 1)
    yield name
    if name == emulator.DEVICE and emulator.take_asserts():
        assert request.node.get_closest_marker("device_assert"), "this would end a run on a GPU"
