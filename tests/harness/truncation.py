"""A truncated Normal by the textbook's formulas: in torch if `loc` is inside bounds that are
not close, and in mpmath for any."""

import math

import mpmath
import torch
from torch import distributions as td


def normal_cdf(z):
    """torch's `ndtr` loses the lower tail."""
    return (z * -math.sqrt(0.5)).erfc() / 2


class Textbook(td.Distribution):
    arg_constraints, has_rsample = {}, True

    def __init__(self, *parameters):
        self.loc, self.scale, self.low, self.high = td.utils.broadcast_all(*parameters)
        self.ends = [(each - self.loc) / self.scale for each in (self.low, self.high)]
        self.mass = 1 - normal_cdf(self.ends[0]) - normal_cdf(-self.ends[1])
        super().__init__(self.loc.shape, validate_args=False)

    def expand(self, shape):
        return Textbook(self.loc.expand(shape), self.scale, self.low, self.high)

    def draw(self, noise):
        start = torch.where(noise > 0, self.ends[0], -self.ends[1])
        z = torch.special.ndtri(normal_cdf(start) + noise.abs() / 2 * self.mass)
        return self.loc + self.scale * z * noise.sign()

    def rsample(self, sample_shape=()):
        return self.draw(
            torch.rand(self._extended_shape(sample_shape), dtype=self.loc.dtype) * 2 - 1
        )

    def log_prob(self, value):
        return td.Normal(self.loc, self.scale, False).log_prob(value) - self.mass.log()

    def entropy(self):
        a, b = (z * (-z * z / 2).exp() / math.sqrt(2 * math.pi) for z in self.ends)
        return (
            td.Normal(self.loc, self.scale, False).entropy()
            + self.mass.log()
            + (a - b) / 2 / self.mass
        )


class Exact:
    """It needs many digits."""

    def __init__(self, loc, scale, low, high):
        self.loc, self.scale, self.low, self.high = map(mpmath.mpf, (loc, scale, low, high))
        self.ends = [self.z(self.low), self.z(self.high)]
        self.mass = self.between(*self.ends)

    @staticmethod
    def between(a, b):
        return mpmath.ncdf(-a) - mpmath.ncdf(-b) if a > 0 else mpmath.ncdf(b) - mpmath.ncdf(a)

    def z(self, value):
        return (value - self.loc) / self.scale

    def edge(self, power):
        a, b = (0 if mpmath.isinf(z) else z**power * mpmath.npdf(z) for z in self.ends)
        return (a - b) / self.mass

    def log_prob(self, value):
        return mpmath.log(mpmath.npdf(self.z(value)) / self.mass / self.scale)

    def cdf(self, value):
        return self.between(self.ends[0], self.z(value)) / self.mass

    def entropy(self):
        spread = mpmath.sqrt(2 * mpmath.pi * mpmath.e) * self.scale * self.mass
        return mpmath.log(spread) + self.edge(1) / 2

    def mean(self):
        return self.loc + self.scale * self.edge(0)

    def variance(self):
        return self.scale**2 * (1 + self.edge(1) - self.edge(0) ** 2)

    def quantile(self, share, guess):
        """By Newton's method on the log of the smaller share, from a guess that is kept inside."""
        is_upper, unit = share > 0.5, mpmath.sqrt(self.variance())
        goal, margin = min(share, 1 - share), unit * min(share, 1 - share) / 100
        value = min(max(mpmath.mpf(guess), self.low + margin), self.high - margin)
        for _ in range(200):
            has = 1 - self.cdf(value) if is_upper else self.cdf(value)
            step = mpmath.log(goal / has) * has / mpmath.exp(self.log_prob(value))
            moved = value - step if is_upper else value + step
            value = min(max(moved, self.low + margin), self.high - margin)
            if abs(step) < unit * mpmath.mpf(10) ** -60:
                return value
        raise AssertionError("no quantile was found")
