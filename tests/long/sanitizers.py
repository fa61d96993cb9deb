"""`make sanitize` starts here: the kernels that it goes on to test really are watched."""

import subprocess
import sys
from pathlib import Path

from torchreparam._runtime import _backend

ONE_PAST_THE_END = """
import numpy as np, torch, torchreparam as tr
memory = torch.ones(1023).numpy()
too_long = torch.from_numpy(np.lib.stride_tricks.as_strided(memory, (1024,)))
with tr.use_backend("native"):
    tr.Normal(0.0, 1.0, validate_args=False).log_prob(too_long)
"""


def test_ubsan_is_compiled_in(native):
    assert b"__ubsan_handle_add_overflow_abort" in Path(_backend.extension().__file__).read_bytes()


def test_a_kernel_that_reads_one_element_too_many_is_stopped(native):
    result = subprocess.run(
        [sys.executable, "-c", ONE_PAST_THE_END], capture_output=True, text=True
    )
    assert "ERROR: AddressSanitizer" in result.stderr
    assert "0 bytes to the right of 4092-byte" in result.stderr.replace("after", "to the right of")
    assert "torchreparam::cpu" in result.stderr
