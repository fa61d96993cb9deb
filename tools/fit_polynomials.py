"""Fit the polynomials of csrc/math/ and write them to csrc/math/special/polynomials.h.

Each is the Chebyshev interpolant of a smooth remainder, which is within a small factor of the
best polynomial of its degree. Run `python tools/fit_polynomials.py`, then `make format`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath
from mpmath import mpf

HEADER = Path(__file__).parent.parent / "csrc" / "math" / "special" / "polynomials.h"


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


def render(fit: Fit) -> str:
    branches = []
    for terms, digits, suffix in ((fit.float_terms, 9, "f"), (fit.double_terms, 17, "")):
        coefficients, error = mpmath.chebyfit(fit.function, fit.domain, terms, error=True)
        listed = ", ".join(f"{float(c):.{digits - 1}e}{suffix}" for c in reversed(coefficients))
        branches.append(f"    // Fitted to {float(error):.1e}.\n    return horner(x, {listed});\n")
    return (
        f"// {fit.meaning}, for x in [{fit.domain[0]}, {fit.domain[1]}].\n"
        f"template <class V>\nTR_INLINE V {fit.name}(V x) {{\n"
        f"  if constexpr (kSingle<V>) {{\n{branches[0]}  }} else {{\n{branches[1]}  }}\n}}\n"
    )


def main() -> None:
    mpmath.mp.dps = 60
    HEADER.write_text(
        "// Written by tools/fit_polynomials.py: change that script, not this file.\n"
        '#pragma once\n\n#include "math/lanes.h"\n\nnamespace torchreparam::math {\n\n'
        + "\n".join(map(render, FITS))
        + "\n}  // namespace torchreparam::math\n"
    )


if __name__ == "__main__":
    main()
