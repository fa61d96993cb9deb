"""Fit the polynomials of csrc/math/, and write them for the kernels and for plain torch.

Each is the Chebyshev interpolant of a smooth remainder, which is within a small factor of the
best polynomial of its degree. Run `python tools/fit_polynomials.py`, then `make format`.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import mpmath
from mpmath import mpf

ROOT = Path(__file__).parent.parent
HEADER = ROOT / "csrc" / "math" / "special" / "polynomials.h"
MODULE = ROOT / "torchreparam" / "_ops" / "formulas" / "polynomials.py"
NOTICE = "Written by tools/fit_polynomials.py: change that script, not this file."
# For floats and then doubles: the digits to write, and C++'s suffix.
WIDTHS = (9, "f"), (17, "")
#: A polynomial's coefficients from the lowest, and its error.
Terms = tuple[list[float], float]


@dataclass(frozen=True)
class Fit:
    name: str
    meaning: str
    function: Callable[[mpf], mpf]
    domain: tuple[float, float]
    float_terms: int
    double_terms: int


FITS = (
    Fit(
        "exp_remainder",
        "(exp(x) - 1 - x) / x^2",
        lambda x: mpmath.hyp1f1(1, 3, x) / 2,
        (-0.347, 0.347),
        5,
        11,
    ),
    Fit(
        "atanh_remainder",
        "2 (atanh(s) - s) / s^3 with x = s^2",
        lambda x: 2 * mpmath.hyp2f1(1, 1.5, 2.5, x) / 3,
        (0, 0.0295),
        3,
        7,
    ),
    Fit(
        "log1p_remainder",
        "(log(1 + x) - x) / x^2",
        lambda x: -mpmath.hyp2f1(1, 2, 3, -x) / 2,
        (0, 1),
        9,
        21,
    ),
    Fit(
        "kl_quotient",
        "(x + x^2 / 2 - log(1 + x)) / x^2",
        lambda x: (1 + mpmath.hyp2f1(1, 2, 3, -x)) / 2,
        (-0.125, 0.125),
        6,
        13,
    ),
    Fit(
        "sine_quotient",
        "sin(t pi/2) / t with x = t^2",
        lambda x: mpmath.sinc(mpmath.sqrt(x) * mpmath.pi / 2) * mpmath.pi / 2,
        (0, 1),
        5,
        9,
    ),
    Fit(
        "cosine_quotient",
        "cos(t pi/2) / (1 - t^2) with x = t^2",
        lambda x: (
            mpmath.sinc((1 - mpmath.sqrt(x)) * mpmath.pi / 2) * mpmath.pi / 2 / (1 + mpmath.sqrt(x))
        ),
        (0, 1),
        5,
        9,
    ),
)


def mills_quotient(v: mpf) -> mpf:
    with mpmath.workdps(200):  # for both differences cancel
        x = 8 / max(1 - v, mpf(10) ** -20) - 4
        excess = mpmath.npdf(x) / mpmath.ncdf(-x) - x
        return (1 / excess - x) * (x + 4)


def quantile_quotient(name: str, inverse_root: str, of_x: Callable[[mpf], mpf], *terms: int) -> Fit:
    def quotient(x: mpf) -> mpf:
        root = 1 / of_x(x)
        product = mpmath.exp(4 - root**2) * (1 - mpf(10) ** -30)
        size = mpmath.sqrt(1 - product)  # of 2 p - 1
        log_p = mpmath.log(product / 2 / (1 + size))
        z = mpmath.findroot(lambda z: mpmath.log(mpmath.ncdf(-z)) - log_p, size * root)
        return z / size / root

    meaning = f"quantile(p) / (2 p - 1) / r with r^2 = 4 - log(4 p (1 - p)) = ({inverse_root})^-2"
    return Fit(name, meaning, quotient, (-1, 1), *terms)


# For csrc/math/special/normal.h.
NORMAL_FITS = (
    Fit(
        "mills_quotient",
        "Mills::next times 8 / (1 - x), at 8 / (1 - x) - 4",
        mills_quotient,
        (-1, 1),
        15,
        31,
    ),
    quantile_quotient("central_quantile_quotient", "(x + 3) / 8", lambda x: (x + 3) / 8, 14, 30),
    quantile_quotient(
        "far_quantile_quotient", "(3 x + 4) / 28", lambda x: (3 * x + 4) / 28, 10, 31
    ),
)
# How many nodes Gauss-Legendre quadrature has, for floats and then doubles.
LEGENDRE_NODES = 5, 10


def in_inverse(name: str, meaning: str, function: Callable[[mpf], mpf]) -> Fit:
    def quotient(x: mpf) -> mpf:
        a = 1 / max(x, mpf(10) ** -20) - 1
        return (a + 1) * function(a)

    return Fit(name, f"({meaning}) / x with x = 1 / (a + 1)", quotient, (0, 0.5), 10, 22)


# Plain torch has these too.
STIRLING_FITS = (
    in_inverse(
        "stirling_quotient",
        "lgamma(a) - (a - 1/2) log(a) + a - log(2 pi) / 2",
        lambda a: (
            mpmath.loggamma(a) - (a - 0.5) * mpmath.log(a) + a - mpmath.log(2 * mpmath.pi) / 2
        ),
    ),
    in_inverse(
        "digamma_quotient",
        "a (digamma(a) - log(a)) + 1/2",
        lambda a: a * (mpmath.psi(0, a) - mpmath.log(a)) + 0.5,
    ),
    in_inverse(
        "trigamma_quotient",
        "a^2 trigamma(a) - a - 1/2",
        lambda a: a * a * mpmath.psi(1, a) - a - 0.5,
    ),
)
# For floats and then doubles: the least concentration, the highest power of its inverse, and the
# error that each power may add.
SLOPE_SERIES = (4, 5, 5e-8), (8, 10, 2e-13)


def interpolant(function: Callable[[mpf], mpf], domain: tuple[float, float], terms: int) -> Terms:
    coefficients, error = mpmath.chebyfit(function, domain, terms, error=True)
    return [float(mpmath.chop(each, 1e-40)) for each in reversed(coefficients)], float(error)


def slope_series(least: int, highest: int, tolerance: float) -> list[list[float]]:
    """(G₀ - 1) / t and each later Gₖ, on [-1, 1]. See csrc/math/special/gamma_slope.h."""
    first = [mpmath.bernoulli(n) / mpmath.factorial(n) for n in range(70)]  # t / (exp(t) - 1)
    taylor, found = first, []
    for power in range(highest + 1):
        own = (taylor if power else taylor[1:])[::-1]
        fits = (interpolant(partial(mpmath.polyval, own), (-1, 1), n) for n in count(1))
        found.append(next(each for each, error in fits if error < tolerance * least**power))
        over_t = [n * each for n, each in enumerate(taylor)][2:]
        taylor = [mpmath.fdot(over_t[: n + 1], first[n::-1]) for n in range(len(over_t))]
    return found


def legendre(count: int) -> list[list[float]]:
    """Each node, and its weight."""
    nodes, weights = mpmath.mp.gauss_quadrature(count, "legendre")
    return [[float(mpmath.chop(x)), float(w)] for x, w in zip(nodes, weights, strict=True)]


def horner(x: str, coefficients: list[float], digits: int, suffix: str) -> str:
    return f"horner({x}, {', '.join(f'{each:.{digits - 1}e}{suffix}' for each in coefficients)})"


def function(comment: str, signature: str, branches: list[str], types: str = "class V") -> str:
    return (
        f"// {comment}\ntemplate <{types}>\nTR_INLINE {signature} {{\n"
        f"  if constexpr (kSingle<V>) {{\n{branches[0]}  }} else {{\n{branches[1]}  }}\n}}\n"
    )


def fitted(fit: Fit) -> list[Terms]:
    return [interpolant(fit.function, fit.domain, n) for n in (fit.float_terms, fit.double_terms)]


def render(fit: Fit) -> str:
    branches = [
        f"    // Fitted to {error:.1e}.\n    return {horner('x', coefficients, *width)};\n"
        for (coefficients, error), width in zip(fitted(fit), WIDTHS, strict=True)
    ]
    comment = f"{fit.meaning}, for x in [{fit.domain[0]}, {fit.domain[1]}]."
    return function(comment, f"V {fit.name}(V x)", branches)


def render_slope(series: list[list[list[float]]]) -> str:
    branches = []
    for (first, *middle, last), width in zip(series, WIDTHS, strict=True):
        lines = [f"V sum = {horner('t', last, *width)};"]
        lines += [f"sum = fma(sum, inverse, {horner('t', each, *width)});" for each in middle[::-1]]
        lines += [f"return fma(sum, inverse, t * {horner('t', first, *width)});"]
        branches.append("".join(f"    {line}\n" for line in lines))
    comment = "The series of gamma_slope.h in the inverse of the concentration, for t in [-1, 1]."
    return function(comment, "V slope_series(V t, V inverse)", branches)


def render_legendre() -> str:
    branches = [
        "".join(
            f"    sum.add({x:.{digits - 1}e}{suffix}, {weight:.{digits - 1}e}{suffix});\n"
            for x, weight in legendre(count)
        )
        for count, (digits, suffix) in zip(LEGENDRE_NODES, WIDTHS, strict=True)
    ]
    comment = "Gives `sum` each node of Gauss-Legendre quadrature on [-1, 1], with its weight."
    return function(comment, "void add_legendre_nodes(Sum& sum)", branches, "class V, class Sum")


def render_module(series: list[list[list[float]]]) -> str:
    tables: dict[str, object] = {
        fit.name.upper(): [each for each, _ in fitted(fit)]
        for fit in (*STIRLING_FITS, NORMAL_FITS[0])
    }
    tables |= {"SLOPE_SERIES": series, "LEGENDRE": [*map(legendre, LEGENDRE_NODES)]}
    lines = [f"{name} = {table}" for name, table in tables.items()]
    rows = [textwrap.fill(line, 100, subsequent_indent="    ") for line in lines]
    return (
        f'"""{NOTICE}\n\nEach is as in csrc/math/special/polynomials.h: for float32, and then for '
        'float64.\n"""\n\n# fmt: off\n' + "\n".join(rows) + "\n"
    )


def main() -> None:
    mpmath.mp.dps = 80
    series = [slope_series(*each) for each in SLOPE_SERIES]
    MODULE.write_text(render_module(series))
    HEADER.write_text(
        f"// {NOTICE}\n"
        '#pragma once\n\n#include "math/lanes.h"\n\nnamespace torchreparam::math {\n\n'
        + "\n".join(
            [
                *map(render, FITS + STIRLING_FITS + NORMAL_FITS),
                render_slope(series),
                render_legendre(),
            ]
        )
        + "\n}  // namespace torchreparam::math\n"
    )


if __name__ == "__main__":
    main()
