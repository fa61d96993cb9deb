"""How a Gamma draw moves with its concentration. As csrc/math/special/gamma_slope.h."""

import torch
from torch import Tensor

from torchreparam._ops.formulas.elementary import horner
from torchreparam._ops.formulas.polynomials import SLOPE_SERIES
from torchreparam._ops.formulas.stirling import digamma_of_next


def slope(log_a: Tensor, t: Tensor) -> Tensor:
    """d t / d log(a). Each method runs on all the elements, made harmless where not its own."""
    is_double = t.dtype == torch.float64
    large, a, log_x = 8 if is_double else 4, log_a.exp(), log_a + t
    x, gap = log_x.clamp(min=-50.0).exp(), digamma_of_next(a) - log_x
    is_central, is_low = (a >= large) & (t.abs() <= 1), (x < large / 2) | (t < 0)
    central = _by_series(t.masked_fill(~is_central, 0), 1 / a.masked_fill(~is_central, large))
    low = _by_sum(a, x.masked_fill(~is_low, 0), gap, 30 if is_double else 16)
    is_other = is_low | is_central
    high = _by_fraction(
        a.masked_fill(is_other, 1), x.masked_fill(is_other, large), gap, 20 if is_double else 10
    )
    return torch.where(is_central, central, torch.where(is_low, low, high))


def _by_series(t: Tensor, inverse: Tensor) -> Tensor:
    first, *later = SLOPE_SERIES[int(t.dtype == torch.float64)]
    total = torch.zeros_like(t)
    for each in later[::-1]:
        total = (total + horner(t, each)) * inverse
    return total + t * horner(t, first)


def _by_sum(a: Tensor, x: Tensor, gap: Tensor, count: int) -> Tensor:
    one = torch.ones_like(x)
    terms, weighted = one, torch.zeros_like(x)
    for n in range(count, 0, -1):
        shifted = a + n
        ratio = x / shifted
        weighted = ratio * weighted.addcdiv(terms, shifted)
        terms = one.addcmul(ratio, terms)
    return gap * terms + weighted - 1


def _by_fraction(a: Tensor, x: Tensor, gap: Tensor, depth: int) -> Tensor:
    excess = x - a
    fraction, derivative = excess + (2 * depth + 1), -torch.ones_like(x)
    for n in range(depth, 0, -1):
        share = (a - n) / fraction
        derivative = (1 - share * derivative) * n / fraction - 1
        fraction = (excess + (2 * n - 1)).add(share, alpha=n)
    return (1 - a * (gap + derivative / fraction)) / fraction - 1
