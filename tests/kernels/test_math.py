"""csrc/math/ on each lane type, as C++17 and with no torch in it."""

import functools

import mpmath
import numpy as np
import pytest
import torch
from lane_types import LANE_TYPES, OWN
from scipy import special

# The exact function, its domain, and the bound in ulp that csrc/math/ states.
FUNCTIONS = {
    "exp": (mpmath.exp, (-np.inf, np.inf), 1.5),
    "exp_of_non_positive": (mpmath.exp, (-np.inf, 0), 1.5),
    "expm1": (mpmath.expm1, (-np.inf, np.inf), 4.5),
    "log": (mpmath.log, (0, np.inf), 1.5),
    "log1p": (mpmath.log1p, (-1, 1e30), 3),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)), (-np.inf, np.inf), 4.5),
    "sine": (lambda t: mpmath.sinpi(t / 2), (-1, 1), 3.5),
    "cosine": (lambda t: mpmath.cospi(t / 2), (-1, 1), 3.5),
    "tanh": (mpmath.tanh, (-np.inf, np.inf), 4.5),
    "atanh": (mpmath.atanh, (-1, 1), 5),
}
# What csrc/math/special/gamma.h has, and from where each keeps its digits however small it is.
SPECIALS = {
    "rest": (
        lambda a: (
            mpmath.loggamma(a) - (a - 0.5) * mpmath.log(a) + a - mpmath.log(2 * mpmath.pi) / 2
        ),
        1,
    ),
    "slope": (lambda a: a * (mpmath.psi(0, a) - mpmath.log(a)) + 0.5, 1),
    "bend": (lambda a: a * a * mpmath.psi(1, a) - a - 0.5, 1),
    "digamma_of_next": (lambda a: mpmath.psi(0, a + 1), np.inf),
}


def _mills(x):
    ratio = mpmath.ncdf(-x) / mpmath.npdf(x)
    return ratio, 1 / ratio - x, 1 / (1 / ratio - x) - x


def _log_cdf(z):
    return mpmath.log(mpmath.ncdf(z)) if z < 0 else mpmath.log1p(-mpmath.ncdf(-z))


def _quantile(p):
    return mpmath.findroot(lambda z: _log_cdf(z) - mpmath.log(p), special.ndtri(float(p)))


# What csrc/math/special/normal.h has: the function, its arguments from uniform ones and the log of
# the smallest normal number, and whether its bound grows with their square.
TAILS = {
    **{
        f"mills_{name}": (lambda x, at=at: _mills(x)[at], lambda u, _: np.sinh(50 * u**4), False)
        for at, name in enumerate(["ratio", "excess", "next"])
    },
    "normal_cdf": (mpmath.ncdf, lambda u, low: (2 * u - 1) ** 3 * np.sqrt(-1.9 * low), True),
    "normal_log_cdf": (_log_cdf, lambda u, low: (2 * u - 1) ** 3 * np.sqrt(-1.9 * low), True),
    "normal_quantile": (
        _quantile,
        lambda u, low: np.exp(low * (u + 0.02) ** 6 / 1.13 - 1e-7),
        False,
    ),
}
# These need no tool but the C++ compiler. tests/long/lanes.py has the others.
USUAL = ["own", "scalar", "generic", "generic-16"]

both_widths = pytest.mark.parametrize("dtype", [np.float32, np.float64])
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def ask(lanes, command, dtype, *arguments, data=b""):
    return lanes.run("math_probe", command, np.finfo(dtype).bits, *arguments, data=data)


def evaluate(lanes, name, x):
    padded = np.resize(x, -(-len(x) // 16) * 16)
    return np.frombuffer(ask(lanes, name, x.dtype, data=padded.tobytes()), x.dtype)[: len(x)]


def sweep(lanes, name, dtype, count):
    """The worst error in ulp against the C library, its argument, and how many were tried."""
    return np.frombuffer(ask(lanes, name, dtype, count)).tolist()


def error_in_ulp(name, argument, found, dtype):
    with mpmath.workdps(40):
        right = FUNCTIONS[name][0](mpmath.mpf(argument))
        return float(abs(found - right) / float(np.spacing(dtype(abs(right)))))


def arguments_for(name, dtype):
    low, high = FUNCTIONS[name][1]
    info, random = np.finfo(dtype), np.random.default_rng(0)
    reach = np.log(info.max) - 0.01
    magnitudes = np.exp(random.uniform(np.log(info.smallest_subnormal), reach, 1000))
    parts = [magnitudes, random.uniform(-1, 2, 2000), random.uniform(-1.15 * reach, reach, 1000)]
    x = np.concatenate(parts).astype(dtype)
    return x[(x > low) & (x < (reach if name in ("exp", "expm1") else high))]


def words_of(text):
    return np.array([int(word, 16) for word in text.split()], np.uint32)


@both_widths
@every_function
def test_elementary_functions_keep_their_bounds_against_mpmath(name, dtype):
    x = arguments_for(name, dtype)
    for argument, found in zip(x.tolist(), evaluate(OWN, name, x).tolist(), strict=True):
        assert error_in_ulp(name, argument, found, dtype) <= FUNCTIONS[name][2], argument


@both_widths
@every_function
def test_the_sweep_finds_an_error_that_mpmath_confirms(name, dtype):
    worst, argument, _ = sweep(OWN, name, dtype, 2**16)
    (found,) = evaluate(OWN, name, np.array([argument], dtype)).tolist()
    assert worst > 0.5
    assert error_in_ulp(name, argument, found, dtype) == pytest.approx(worst, abs=0.01)


@functools.cache
def special_values(name, dtype):
    random = np.random.default_rng(0)
    logs = np.concatenate([random.uniform(-70, 40, 150), random.uniform(-3, 3, 250), [0]])
    x = np.exp(logs).astype(dtype)
    with mpmath.workdps(70):
        return x, np.array([float(SPECIALS[name][0](mpmath.mpf(each))) for each in x.tolist()])


@functools.cache
def tail_values(name, dtype):
    function, arguments, _ = TAILS[name]
    x = arguments(np.random.default_rng(0).random(600), np.log(np.finfo(dtype).tiny)).astype(dtype)
    with mpmath.workdps(160 if "mills" in name else 30):
        return x, np.array([float(function(mpmath.mpf(each))) for each in x.tolist()])


class OnEachLaneType:
    """A subclass says which ones, by parametrizing `lanes`."""

    def test_the_flags_choose_the_lane_type(self, lanes):
        assert ask(lanes, "name", np.float32).decode() == lanes.identity

    @both_widths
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
    def test_philox_gives_the_known_answers(self, lanes, dtype, counter, key, answer):
        output = ask(lanes, "philox", dtype, data=words_of(f"{counter} {key}").tobytes())
        words = np.frombuffer(output, f"u{dtype().itemsize}").reshape(4, -1)
        assert (words_of(answer) == words.T).all()

    @both_widths
    @every_function
    def test_each_lane_type_keeps_the_bounds(self, lanes, name, dtype):
        worst, argument, tried = sweep(lanes, name, dtype, 2**14 if lanes.emulator else 2**18)
        assert worst <= FUNCTIONS[name][2], argument
        assert tried > 4000

    @both_widths
    @every_function
    def test_lane_types_that_fuse_give_the_same_bits(self, lanes, name, dtype):
        if not (lanes.fused and OWN.fused):
            pytest.skip("a multiply-add rounds twice here")
        x = arguments_for(name, dtype)
        np.testing.assert_equal(evaluate(lanes, name, x), evaluate(OWN, name, x))

    @both_widths
    @pytest.mark.parametrize("name", SPECIALS)
    def test_the_gamma_functions_keep_their_bounds(self, lanes, name, dtype):
        x, right = special_values(name, dtype)
        size = np.abs(right) + (x < SPECIALS[name][1])
        assert (np.abs(evaluate(lanes, name, x) - right) <= 3 * np.finfo(dtype).eps * size).all()

    @both_widths
    @pytest.mark.parametrize("name", TAILS)
    def test_the_normals_tails_keep_their_bounds(self, lanes, name, dtype):
        x, right = tail_values(name, dtype)
        bound = (4 + TAILS[name][2] * x.astype(float) ** 2) * np.finfo(dtype).eps
        assert (np.abs(evaluate(lanes, name, x) - right) <= bound * np.abs(right)).all()

    @both_widths
    def test_special_values(self, lanes, dtype):
        nan, inf = np.nan, np.inf
        x = np.array([-inf, -1e4, -0.0, 0, inf, nan], dtype)
        np.testing.assert_equal(evaluate(lanes, "exp", x), [0, 0, 1, 1, inf, nan])
        np.testing.assert_equal(evaluate(lanes, "exp", -x)[1], inf)
        np.testing.assert_equal(
            evaluate(lanes, "exp_of_non_positive", x[x != inf]), [0, 0, 1, 1, nan]
        )
        np.testing.assert_equal(evaluate(lanes, "log", x), [nan, nan, -inf, -inf, inf, nan])

    @both_widths
    def test_a_rare_value_is_noticed_in_any_one_lane(self, lanes, dtype):
        x = (1 - np.eye(16, dtype=dtype)).flatten()
        np.testing.assert_equal(evaluate(lanes, "log", x), np.where(x == 0, -np.inf, 0))

    @pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 6.7637), (np.float64, 9.4926)])
    def test_the_extreme_words_give_finite_draws(self, lanes, dtype, reach):
        for word, radius in (("0", reach), ("ffffffff", 0)):
            output = ask(lanes, "draws", dtype, data=words_of(f"{word} " * 4).tobytes())
            draws = np.frombuffer(output, dtype).reshape(16 // dtype().itemsize, -1)
            assert np.hypot(*draws[:2]) == pytest.approx(radius, abs=1e-4)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_converts_as_torch_does(self, lanes, dtype):
        codes = [torch.float16, torch.bfloat16, torch.float32]

        def convert(source, to):
            data = source.view(torch.uint8).numpy().tobytes()
            output = ask(
                lanes, "convert", np.float32, *map(codes.index, (source.dtype, to)), data=data
            )
            result = torch.frombuffer(bytearray(output), dtype=to)
            torch.testing.assert_close(result, source.to(to), rtol=0, atol=0, equal_nan=True)
            return result

        every = convert(torch.arange(2**16).to(torch.int16).view(dtype), torch.float32)
        ties = every / 2 + every.roll(1) / 2
        any_bits = torch.randint(-(2**31), 2**31, (2**18,)).int().view(torch.float32)
        convert(torch.cat([every, ties, ties.nextafter(every), any_bits]), dtype)


@pytest.mark.parametrize("lanes", [LANE_TYPES[name] for name in USUAL], ids=USUAL)
class TestUsualLaneTypes(OnEachLaneType):
    pass
