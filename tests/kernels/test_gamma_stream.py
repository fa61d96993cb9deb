"""The Gamma sampler's stream, which is a promise as that of test_stream.py is."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchreparam as tr
from torchreparam._self_check import stream

pytestmark = pytest.mark.usefixtures("native")
both_widths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
KEY = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0xFFFFFFFF]


def relative_logs(concentration):
    return torch.ops.torchreparam.relative_logs(torch.tensor(KEY), concentration)


@both_widths
def test_the_draws_are_marsaglia_and_tsangs_from_the_documented_words(dtype):
    concentration = (torch.rand(5000) * 12 - 6).exp().to(dtype)
    exact = stream.relative_logs(torch.tensor(KEY), concentration.cpu())
    allowed = 512 * torch.finfo(dtype).eps  # The proposal's root cancels in the lower tail.
    assert_close(relative_logs(concentration).double().cpu(), exact, rtol=allowed, atol=allowed)


@both_widths
def test_an_element_depends_on_the_key_its_place_and_its_concentration_alone(dtype):
    first, other = ((torch.rand(3000) * 8 - 4).exp().to(dtype) for _ in range(2))
    is_kept = torch.rand(3000) < 0.5
    mixed = relative_logs(torch.where(is_kept, first, other))
    assert torch.equal(mixed, torch.where(is_kept, relative_logs(first), relative_logs(other)))
    assert torch.equal(relative_logs(first[:777]), relative_logs(first)[:777])


@both_widths
def test_the_sampler_ends_on_any_input(dtype):
    limits = torch.finfo(dtype)
    drawable = [0.0, limits.tiny / 4, limits.tiny, limits.max, math.inf]
    found = relative_logs(
        torch.tensor([*drawable, math.nan, -1, -math.inf], dtype=dtype).repeat(99, 1)
    )
    assert found[:, :5].isfinite().all() and found[:, 5:].isnan().all()


FAMILIES = {
    "gamma": lambda a: tr.Gamma(a, 1.0),
    "beta": lambda a: tr.Beta(a, 2.0),
    "dirichlet": tr.Dirichlet,
    "student_t": tr.StudentT,
}
# The last of 1,000 draws at concentrations 0.5 and 3, and the mean log of their sizes.
KNOWN = {
    ("gamma", torch.float32): [0.0193381663, 7.05221891, -1.87286282, 0.942250667],
    ("gamma", torch.float64): [
        0.3696282905520676,
        3.362476320844419,
        -1.882673071457291,
        0.9084314488316734,
    ],
    ("beta", torch.float32): [0.0230344627, 0.884545028, -2.57841831, -0.580700714],
    ("beta", torch.float64): [
        0.2870978131325628,
        0.8378938049924632,
        -2.586251187218781,
        -0.5902910501580709,
    ],
    ("dirichlet", torch.float32): [0.00273464038, 0.997265279, -2.99858573, -0.183472295],
    ("dirichlet", torch.float64): [
        0.09904017412142131,
        0.9009598258785787,
        -2.982963924957717,
        -0.1918594046687532,
    ],
    ("student_t", torch.float32): [-4.33204794, -0.245499775, 0.694595625, -0.441301222],
    ("student_t", torch.float64): [
        2.999076783682545,
        -1.4569791728629158,
        0.7517546229083675,
        -0.4479258709632547,
    ],
}


@both_widths
@pytest.mark.parametrize("name", FAMILIES)
def test_a_seed_gives_the_known_draws(name, dtype):
    draws = FAMILIES[name](torch.tensor([0.5, 3.0], dtype=dtype)).sample((1000,)).double()
    found = torch.cat([draws[-1], draws.abs().log().mean(0)])
    allowed = 64 * torch.finfo(dtype).eps
    assert_close(found, torch.tensor(KNOWN[name, dtype], dtype=torch.float64), rtol=allowed, atol=0)
