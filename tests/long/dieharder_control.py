"""`make dieharder` starts here: a slightly wrong sampler fails by the route that ours takes."""

import torch

from tools import dieharder


def test_a_mean_of_a_hundredth_fails():
    shifted = dieharder.Source(lambda: dieharder.bits_of_normals(torch.randn(2**20) + 0.01), ())
    assert dieharder.judge("shifted", shifted, [["-d", "100", "-p", "20"]]) == {"FAILED": 1}
