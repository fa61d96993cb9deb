"""csrc/math/ on each lane type, as C++17 and with no torch in it."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import mpmath
import numpy as np
import pytest
import torch

import torchreparam as tr
from torchreparam import _backend

HERE = Path(__file__).parent
CSRC = HERE.parent / "csrc"
LANES = {
    "scalar": ["-DSCALAR"],
    "generic": ["-DTR_VECTOR_BYTES=16"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
}
both_widths = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(scope="module", params=LANES)
def probe(request, tmp_path_factory):
    if request.param == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("this CPU has no AVX2")
    library = tmp_path_factory.mktemp("probe") / "probe.so"
    flags = [
        "-std=c++17",
        "-O2",
        "-ffp-contract=off",
        "-Wall",
        "-Werror",
        "-Wno-psabi",
        "-shared",
        "-fPIC",
    ]
    sources = [HERE / "native" / "math_probe.cpp", CSRC / "cpu" / "tile.cpp"]
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, *flags, *LANES[request.param], f"-I{CSRC}", *sources, "-o", library]
    subprocess.run(command, check=True)
    return ctypes.CDLL(str(library))


def words_of(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


@pytest.mark.parametrize("wide", [0, 1])
@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [  # Random123's known answers for Philox4x32-10
        ("0 0 0 0", "0 0", "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ("ffffffff " * 4, "ffffffff " * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0",
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_known_answers(probe, wide, counter, key, answer):
    words = words_of(counter)
    probe.probe_philox(wide, words.ctypes, words_of(key).ctypes)
    assert words.tolist() == words_of(answer).tolist()


def evaluate(probe, name, x):
    y = np.resize(x, -(-len(x) // 16) * 16)
    wide = int(x.dtype == np.float64)
    probe.probe_function(wide, list(FUNCTIONS).index(name), y.ctypes, ctypes.c_int64(len(y)))
    return y[: len(x)]


# In the order of math_probe.cpp: the exact function, its domain, and the stated bound in ulp.
FUNCTIONS = {
    "exp": (mpmath.exp, (-np.inf, np.inf), 1.5),
    "log": (mpmath.log, (0, np.inf), 1.5),
    "cosine": (lambda t: mpmath.cospi(t / 2), (-1, 1), 3.5),
    "sine": (lambda t: mpmath.sinpi(t / 2), (-1, 1), 3.5),
    "exp_of_non_positive": (mpmath.exp, (-np.inf, 0), 1.5),
}


@both_widths
@pytest.mark.parametrize("name", FUNCTIONS)
def test_elementary_functions_keep_their_bounds(probe, name, dtype):
    exact, (low, high), bound = FUNCTIONS[name]
    info, random = np.finfo(dtype), np.random.default_rng(0)
    reach = np.log(info.max) - 0.01
    magnitudes = np.exp(random.uniform(np.log(info.smallest_subnormal), reach, 2000))
    parts = [magnitudes, random.uniform(-1, 2, 4000), random.uniform(-1.15 * reach, reach, 2000)]
    x = np.concatenate(parts).astype(dtype)
    x = x[(x > low) & (x < (reach if name == "exp" else high))]
    with mpmath.workdps(40):
        for argument, found in zip(x.tolist(), evaluate(probe, name, x).tolist(), strict=True):
            right = exact(mpmath.mpf(argument))
            assert abs(found - right) / float(np.spacing(dtype(abs(right)))) <= bound, argument


@both_widths
def test_special_values(probe, dtype):
    x = np.array([-np.inf, -1e4, -0.0, 0, np.inf, np.nan], dtype)
    np.testing.assert_equal(evaluate(probe, "exp", x), [0, 0, 1, 1, np.inf, np.nan])
    np.testing.assert_equal(evaluate(probe, "exp", -x)[1], np.inf)
    np.testing.assert_equal(
        evaluate(probe, "exp_of_non_positive", x[x != np.inf]), [0, 0, 1, 1, np.nan]
    )
    nan, inf = np.nan, np.inf
    np.testing.assert_equal(evaluate(probe, "log", x), [nan, nan, -inf, -inf, inf, nan])


@pytest.mark.parametrize(("wide", "reach"), [(0, 6.7637), (1, 9.4926)])
def test_the_extreme_words_give_finite_draws(probe, wide, reach):
    for word, radius in (("0", reach), ("ffffffff", 0)):
        draws = np.zeros(4)
        probe.probe_draws(wide, words_of(f"{word} " * 4).ctypes, draws.ctypes)
        assert np.hypot(*draws[:2]) == pytest.approx(radius, abs=1e-4)


@pytest.mark.parametrize(("code", "dtype"), [(0, torch.float16), (1, torch.bfloat16)])
def test_half_precision_converts_as_torch_does(probe, code, dtype):
    def convert(source, from_code, to_dtype, to_code):
        result = torch.empty(len(source), dtype=to_dtype)
        pointers = [ctypes.c_void_p(each.data_ptr()) for each in (source, result)]
        probe.probe_convert(
            pointers[0], from_code, pointers[1], to_code, ctypes.c_int64(len(source))
        )
        torch.testing.assert_close(result, source.to(to_dtype), rtol=0, atol=0, equal_nan=True)
        return result

    every = convert(torch.arange(2**16).to(torch.int16).view(dtype), code, torch.float32, 2)
    ties = every / 2 + every.roll(1) / 2
    any_bits = torch.randint(-(2**31), 2**31, (2**18,)).int().view(torch.float32)
    convert(torch.cat([every, ties, ties.nextafter(every), any_bits]), 2, dtype, code)


def documented_noise(key, count, wide):
    """The stream as docs/architecture.md defines it, in NumPy."""
    per_counter = 2 if wide else 4
    counters = np.arange(count // per_counter, dtype=np.uint64)
    x = [counters, 0 * counters, 0 * counters + key[2], 0 * counters + key[3]]
    k0, k1, mask = key[0], key[1], 2**32 - 1
    for _ in range(10):
        a, b = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [(b >> 32) ^ x[1] ^ k0, b & mask, (a >> 32) ^ x[3] ^ k1, a & mask]
        k0, k1 = (k0 + 0x9E3779B9) & mask, (k1 + 0xBB67AE85) & mask

    def signed(word):
        return word.astype(np.uint32).view(np.int32).astype(np.float64)

    def pair(uniform, t, side):
        radius = np.sqrt(-2 * np.log(uniform)) * np.where(side >> 31, -1, 1)
        return [radius * np.cos(t * np.pi / 2), radius * np.sin(t * np.pi / 2)]

    if wide:
        t = (signed(x[2]) + 0.5 + signed(x[3] << 1) / 2**32) / 2**31
        draws = pair((x[0] + (x[1] + 0.5) / 2**32) / 2**32, t, x[3])
    else:
        uniforms = [((x[j] + 0.5) / 2**32).astype(np.float32).astype(np.float64) for j in (0, 2)]
        draws = pair(uniforms[0], signed(x[1] << 1) / 2**31, x[1])
        draws += pair(uniforms[1], signed(x[3] << 1) / 2**31, x[3])
    blocks = [np.stack(each).reshape(len(each), -1, 16).swapaxes(0, 1) for each in (x, draws)]
    return [each.flatten() for each in blocks]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_the_kernels_draw_the_documented_stream(native, dtype, error):
    count = 2**17
    key = torch.randint(2**32, (4,))
    torch.manual_seed(0)
    noise = tr.Normal(torch.zeros((), dtype=dtype), 1.0).sample((count,))
    words, exact = documented_noise(key.tolist(), count, dtype == torch.float64)
    assert np.abs(noise.numpy() - exact).max() < error
    found = _backend.extension().philox_words(key, len(words))
    assert np.array_equal(found.numpy().view(np.uint32), words)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="there is no nvcc on PATH")
def test_the_formulas_compile_as_device_code(tmp_path):
    source, ptx = HERE / "native" / "device_probe.cu", tmp_path / "probe.ptx"
    flags = ["-std=c++17", "-arch=sm_80", "-ptx", "-Werror", "all-warnings", f"-I{CSRC}"]
    subprocess.run(["nvcc", *flags, source, "-o", ptx], check=True)
    assert "NormalLogProb" in ptx.read_text()
