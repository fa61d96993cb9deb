"""The kernels' random stream, which is a promise: a seed keeps its draws from release to release.

The first tests restate in NumPy what the docs define. The last holds known answers, so that the
kernels and their restatement can't drift together. If it fails, mend the kernels, not the answers.
"""

import hashlib

import numpy as np
import pytest
import torch

import torchreparam as tr
from torchreparam._ops.engine.noise import SIGNED_UNIFORM, _signed_uniform
from torchreparam._runtime import _backend

pytestmark = pytest.mark.usefixtures("native")
MASK = 2**32 - 1


def next_key():
    """The key that the next draw will take."""
    with torch.random.fork_rng(devices=[]):
        return torch.randint(2**32, (4,)).tolist()


def philox(key, count, first=0):
    """The four words of each counter."""
    counters = np.arange(first, first + count, dtype=np.uint64)
    x = [counters & MASK, counters >> 32, 0 * counters + key[2], 0 * counters + key[3]]
    k0, k1 = key[:2]
    for _ in range(10):
        a, b = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [(b >> 32) ^ x[1] ^ k0, b & MASK, (a >> 32) ^ x[3] ^ k1, a & MASK]
        k0, k1 = (k0 + 0x9E3779B9) & MASK, (k1 + 0xBB67AE85) & MASK
    return x


def in_blocks(of_each_counter):
    return np.stack(of_each_counter).reshape(len(of_each_counter), -1, 16).swapaxes(0, 1).flatten()


def documented_noise(key, count, wide, first=0):
    def signed(word):
        return word.astype(np.uint32).view(np.int32).astype(np.float64)

    def pair(uniform, t, side):
        radius = np.sqrt(-2 * np.log(uniform)) * np.where(side >> 31, -1, 1)
        return [radius * np.cos(t * np.pi / 2), radius * np.sin(t * np.pi / 2)]

    per_counter = 2 if wide else 4
    x = philox(key, count // per_counter, first // per_counter)
    if wide:
        t = (signed(x[2]) + 0.5 + signed(x[3] << 1) / 2**32) / 2**31
        return in_blocks(pair((x[0] + (x[1] + 0.5) / 2**32) / 2**32, t, x[3]))
    uniforms = [((x[j] + 0.5) / 2**32).astype(np.float32).astype(np.float64) for j in (0, 2)]
    draws = pair(uniforms[0], signed(x[1] << 1) / 2**31, x[1])
    return in_blocks(draws + pair(uniforms[1], signed(x[3] << 1) / 2**31, x[3]))


def documented_signed_uniforms(key, count, wide):
    def draw(first, fraction):
        size = ((first & MASK >> 1) + fraction) / 2**31
        return np.where(first >> 31, -size, size).astype(np.float64 if wide else np.float32)

    x = philox(key, count // (2 if wide else 4))
    if wide:
        return in_blocks([draw(x[j], (x[j + 1] + 0.5) / 2**32) for j in (0, 2)])
    return in_blocks([draw(word, 0.5) for word in x])


def signed_uniforms(dtype, count):
    key = torch.randint(2**32, (4,))
    return torch.ops.torchreparam.noise(key, (count,), dtype == torch.float64, SIGNED_UNIFORM)


def documented_uniforms(key, shape, first=0):
    x = philox(key, np.prod(shape), first)
    return (((x[0] << 20 | x[1] >> 12) + 0.5) / 2**52).reshape(shape)


def test_the_words_are_philox_in_blocks():
    key = next_key()
    found = _backend.extension().philox_words(torch.tensor(key), 2**17)
    np.testing.assert_equal(found.numpy().view(np.uint32), in_blocks(philox(key, 2**15)))


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_normal_draws_are_box_muller_of_the_words(dtype, error):
    exact = documented_noise(next_key(), 2**17, dtype == torch.float64)
    noise = tr.Normal(torch.zeros((), dtype=dtype), 1.0).sample((2**17,))
    assert np.abs(noise.numpy() - exact).max() < error


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_signed_uniform_is_a_words_top_bit_and_the_rest_rounded_once(dtype):
    exact = documented_signed_uniforms(next_key(), 2**17, dtype == torch.float64)
    np.testing.assert_array_equal(signed_uniforms(dtype, 2**17).numpy(), exact, strict=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_plain_signed_uniforms_are_evenly_spaced_and_never_zero(dtype, monkeypatch):
    """At the ends and the middle of what `rand` gives, which no test could wait for."""
    step = torch.finfo(dtype).eps / 2
    edges = torch.tensor([0, step, 0.5 - step, 0.5, 1 - 2 * step, 1 - step], dtype=dtype)
    monkeypatch.setattr(torch, "rand", lambda *_, **__: edges)
    found = _signed_uniform(edges.shape, dtype=dtype).tolist()
    assert found == [-step, -3 * step, step - 1, 1, 4 * step, 2 * step]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_the_draws_of_float32(dtype):
    half = tr.Normal(torch.zeros(1000, dtype=dtype), 1.0).sample()
    torch.manual_seed(0)
    assert torch.equal(half, tr.Normal(torch.zeros(1000), 1.0).sample().to(dtype))


def test_a_joints_member_adds_its_position_to_the_key():
    key = next_key()
    values = tr.nn.Joint([tr.Normal(torch.zeros(128), 1.0) for _ in range(3)]).sample()
    for position, value in enumerate(values):
        exact = documented_noise([*key[:3], (key[3] + position) & MASK], 128, wide=False)
        assert np.abs(value.numpy() - exact).max() < 2e-6


@pytest.mark.parametrize("classes", [5, 50, 300, 2000])
@pytest.mark.parametrize("draws", [1, 40])
def test_a_class_inverts_the_running_sum_at_its_positions_uniform(classes, draws):
    weights = torch.rand(37, classes, dtype=torch.float64)
    uniforms = documented_uniforms(next_key(), (draws, 37))
    sums = weights.numpy().cumsum(-1)
    exact = (sums <= uniforms[..., None] * sums[:, -1:]).sum(-1)
    np.testing.assert_equal(tr.Categorical(weights).sample((draws,)).numpy(), exact)


def test_distinct_classes_are_the_best_after_gumbel_noise():
    logits = torch.randn(7, 700, dtype=torch.float64)
    scores = logits.numpy() - np.log(-np.log(documented_uniforms(next_key(), logits.shape)))
    found = tr.multinomial(logits=logits, num_samples=9).indices
    np.testing.assert_equal(found.numpy(), np.argsort(-scores)[:, :9])


def ramp(classes):
    return torch.arange(1, classes + 1, dtype=torch.float64)


def standard(dtype, count):
    return tr.Normal(torch.zeros(count, dtype=dtype), 1.0)


# After torch.manual_seed(0). Elements 0, 16, 32 and 48 are the four draws of one float32 counter.
KNOWN_ELEMENTS = [0, 1, 16, 32, 48, 64, 99_999]
KNOWN_NORMALS = {
    torch.float32: [
        -1.0259539,
        0.0055054063,
        0.028037736,
        -0.051477373,
        -0.33533406,
        2.1601076,
        -1.646097,
    ],
    torch.float64: [
        -1.0105371786359976,
        -0.7110408165205999,
        0.1793937639103018,
        -2.461250749805652,
        0.5623193781030862,
        0.47589681169039844,
        -1.6963721861022665,
    ],
}
KNOWN_SIGNED_UNIFORMS = {
    torch.float32: [
        -0.18112034,
        0.9175063,
        -0.99130327,
        -0.8881505,
        -0.4515145,
        0.08259287,
        -0.48353463,
    ],
    torch.float64: [
        -0.18112033512240816,
        0.9175062683647042,
        -0.888150484639107,
        0.08259286456117138,
        -0.8570064281697649,
        -0.02680863750122186,
        -0.13537633799514961,
    ],
}
# A draw, its first elements, and the start of the SHA-256 of all of them as little-endian int64.
KNOWN_INTEGERS = {
    "key": (
        lambda: torch.tensor(next_key()),
        [2546248239, 3626093760, 3684848379, 3638918503],
        "3213ac1749c86fd4",
    ),
    "few classes": (
        lambda: tr.Categorical(ramp(10).expand(10_000, 10)).sample(),
        [7, 6, 8, 6],
        "1ccb9278a304621c",
    ),
    "many classes": (
        lambda: tr.Categorical(ramp(5000)).sample((10_000,)),
        [3842, 3386, 4438, 3140],
        "899d7bea6fef842d",
    ),
    "with replacement": (
        lambda: tr.multinomial(ramp(100).expand(9, 100), 500, True)[0],
        [76, 67, 88, 62],
        "468dfbf95310dff9",
    ),
    "without replacement": (
        lambda: tr.multinomial(ramp(1000).expand(9, 1000), 50)[0],
        [300, 425, 967, 757],
        "6da7e90a5473a2f8",
    ),
    "counts by inversion": (
        lambda: tr.Multinomial(20, ramp(6)).sample((1000,)),
        [1, 2, 4, 3],
        "1cc12217782e0062",
    ),
    "counts by rejection": (
        lambda: tr.Multinomial(10**6, ramp(6)).sample((1000,)),
        [47674, 95199, 143165, 190278],
        "3443be84a5121b79",
    ),
}


@pytest.mark.parametrize("dtype", KNOWN_NORMALS, ids=str)
def test_a_seed_gives_the_known_normals(dtype):
    found = standard(dtype, 100_000).sample()[KNOWN_ELEMENTS]
    known = torch.tensor(KNOWN_NORMALS[dtype], dtype=dtype)
    # The generic kernels round a multiply-add twice on x86-64, and the others once.
    allowed = 4 * torch.finfo(dtype).eps if tr.backend() == "generic" else 0
    torch.testing.assert_close(found, known, rtol=allowed, atol=0)


@pytest.mark.parametrize("dtype", KNOWN_SIGNED_UNIFORMS, ids=str)
def test_a_seed_gives_the_known_signed_uniforms(dtype):
    found = signed_uniforms(dtype, 100_000)[KNOWN_ELEMENTS]
    assert torch.equal(found, torch.tensor(KNOWN_SIGNED_UNIFORMS[dtype], dtype=dtype))


@pytest.mark.parametrize("name", KNOWN_INTEGERS)
def test_a_seed_gives_the_known_integers(name):
    draw, first, digest = KNOWN_INTEGERS[name]
    found = draw().flatten().numpy().astype("<i8")
    assert (found[:4].tolist(), hashlib.sha256(found).hexdigest()[:16]) == (first, digest)
