"""Bad input that only the device can see: an assert on a GPU, and an exception in the emulator."""

import subprocess
import sys

import pytest
import torch

import torchreparam as tr

CASES = {
    "tr.multinomial(t([1.0, -0.5, 1.0]), 1)": "negative weight",
    "tr.multinomial(t([0.0, 0.0, 0.0]), 1)": "no mass",
    "tr.multinomial(t([1.0, 0.0, 0.0]), 2)": "num_samples is more than",
    "tr.Categorical(t([0.5, 0.5]), None, False).log_prob(t([2]))": "class indices",
    "tr.Multinomial(t([-1]), t([[0.5, 0.5]]), None, False).sample()": "total_count",
}


@pytest.mark.not_emulated
def test_it_is_a_device_side_assert_that_says_what_was_wrong():
    start = "import torch, torchreparam as tr\nt = lambda x: torch.tensor(x, device='cuda')\n"
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", f"{start}{call}\ntorch.cuda.synchronize()"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for call in CASES
    ]
    for run, message in zip(runs, CASES.values(), strict=True):
        output, _ = run.communicate()
        assert run.returncode != 0
        assert message in output


@pytest.mark.device_assert
@pytest.mark.parametrize(("call", "message"), CASES.items())
def test_the_kernel_reports_it_and_runs_safely_to_its_end(native, call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        eval(call, {"tr": tr, "t": torch.tensor})
