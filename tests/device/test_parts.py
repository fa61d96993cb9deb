"""Each part of a device's kernels has its own self-check, and falls back alone."""

import emulator
import pytest
import torch

import torchreparam as tr
from torchreparam import _self_check
from torchreparam._runtime import _backend
from torchreparam._runtime._build import parts

pytestmark = pytest.mark.usefixtures("native")


def check(device, part):
    with torch.device("cpu"):  # as in the self-check's own process
        _self_check.check(_backend.extension(device, part), part, device)


@pytest.mark.parametrize("part", parts.names())
def test_the_self_check_passes(device, part):
    check(device, part)


def test_the_self_check_launches_every_kernel(device):
    if device != emulator.DEVICE:
        pytest.skip("only the emulator lists its kernels")
    emulator.take_idle_kernels()
    every_kernel = emulator.take_idle_kernels()
    for part in parts.names():
        check(device, part)
    idle = emulator.take_idle_kernels()
    assert every_kernel and not idle, "\n".join(["it needs a case for each of", *idle])


def is_native(result):
    return "torchreparam" in result.grad_fn.name()


@pytest.mark.parametrize("broken", ["normal", "laplace", "rows"])
def test_only_the_ops_of_a_failed_part_go_to_plain_torch(device, monkeypatch, broken):
    x = torch.randn(3, 5, requires_grad=True)
    members = {"normal": tr.Normal(x, 2.0), "laplace": tr.Laplace(x, 2.0)}

    def step():
        torch.manual_seed(0)
        values, log_prob = tr.nn.Joint(members).rsample_and_log_prob()
        _, values["rows"] = tr.Categorical(logits=x).sample_and_log_prob()
        loss = log_prob.sum() + sum(each.square().sum() for each in values.values())
        return values, torch.autograd.grad(loss, x)[0]

    _, expected = step()
    name = _backend.library_name(device, broken)
    monkeypatch.delitem(_backend._modules, name)
    monkeypatch.setitem(_backend._failures, name, "It is broken.")
    monkeypatch.setattr(_backend, "_warned", set())
    with tr.use_backend("auto"), pytest.warns(RuntimeWarning, match=f"part '{broken}'") as told:
        (values, gradient), _ = step(), step()
    assert len(told) == 1
    assert {part for part, value in values.items() if not is_native(value)} == {broken}
    if broken != "rows":  # The core still makes the noise, while classes are then drawn by torch.
        torch.testing.assert_close(gradient, expected)


def test_a_call_on_the_device_does_not_ask_the_cpus_kernels(monkeypatch):
    here, there = torch.ones(2), torch.ones(2, device="cpu")
    for x in there, here:
        tr.Normal(x, x).rsample()
    monkeypatch.delattr(_backend.extension(), "serves")
    assert is_native(tr.Normal(here.requires_grad_(), here).rsample())
