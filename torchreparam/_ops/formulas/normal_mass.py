"""The standard Normal between two points, in plain torch. As csrc/math/special/normal_mass.h.

Autograd differentiates all of it as it stands. So a branch that is not taken gets harmless inputs,
and the formulas run in float64 wherever that exists.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchreparam._ops.formulas.elementary import horner
from torchreparam._ops.formulas.polynomials import LEGENDRE, MILLS_QUOTIENT

#: The density is 0 from this offset on.
FARTHEST_OFFSET = 64.0
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


#: As in csrc/math/special/normal.h: the ratio, the mean excess, and the mean of its square.
Mills = tuple[Tensor, Tensor, Tensor]


def _mills_by_polynomial(x: Tensor) -> Mills:
    y = (x + 4).reciprocal()
    following = y * horner(1 - 8 * y, MILLS_QUOTIENT[int(x.dtype == torch.float64)])
    excess = (x + following).reciprocal()
    return (x + excess).reciprocal(), excess, excess * following


def _mills_by_erfcx(x: Tensor) -> Mills:
    """It cancels as x grows, and so do its derivatives, until the continued fraction takes over."""
    is_far = x > 32
    near, far = x.masked_fill(is_far, 0), x.masked_fill(~is_far, 32)
    ratio = torch.special.erfcx(near * math.sqrt(0.5)) * (_ROOT_TWO_PI / 2)
    following = 2 / (far + 3 / (far + 4 / far))
    excess = torch.where(is_far, (far + following).reciprocal(), ratio.reciprocal() - near)
    square = torch.where(is_far, excess * following, 1 - near * excess)
    return (x + excess).reciprocal(), excess, square


class Effort(NamedTuple):
    mills: Callable[[Tensor], Mills]
    #: A piece over which the energy changes by less is summed over the nodes of a quadrature.
    flat: float
    nodes: list[list[float]]


# For results with as many digits as are worked in, and in fewer steps for those with far fewer.
FULL = Effort(_mills_by_polynomial, 0.69, LEGENDRE[1])
SPARE = Effort(_mills_by_erfcx, 0.125, LEGENDRE[0])


def energy_at(shift: Tensor, offset: Tensor) -> Tensor:
    return offset * (offset * 0.5 + shift)


class Point:
    """`outward` is -1 or 1, away from z = 0, and `tail` is the mass from here on that way."""

    def __init__(self, shift: Tensor, offset: Tensor, effort: Effort) -> None:
        self.offset, self.z = offset, shift + offset
        self.density = energy_at(shift, offset).neg().exp()
        self.outward = torch.ones_like(self.z).masked_fill(self.z < 0, -1)
        ratio, self._excess, self._square = effort.mills(self.outward * self.z)
        self.tail = self.density * ratio

    def means_of_tail(self) -> tuple[Tensor, Tensor]:
        """Those of the offset and of its square."""
        excess = self.outward * self._excess
        return self.offset + excess, self.offset * (self.offset + 2 * excess) + self._square


class Piece:
    """What lies between two points. The width may have more digits than their offsets."""

    def __init__(self, start: Point, end: Point, width: Tensor, effort: Effort) -> None:
        self._start, self._end = start, end
        self.is_flat = width * torch.maximum((start.z + width / 2).abs(), width / 2) <= effort.flat
        self._radius = radius = width.masked_fill(~self.is_flat, 0) / 2
        tilt, bend = radius * start.z, radius * radius / 2
        self._nodes = [
            (node + 1, (tilt * -(node + 1) - bend * (node + 1) ** 2).exp() * weight)
            for node, weight in effort.nodes
        ]
        self._total = sum(share for _, share in self._nodes)
        # A piece that holds 0 is the whole line less two tails.
        holds_zero = (start.z < 0) & (end.z >= 0)
        self._shift = (start.z - start.offset).masked_fill(~holds_zero, 0)
        self._line = (self._shift.square() / 2).exp() * holds_zero * _ROOT_TWO_PI
        self._first, self._last = start.outward * start.tail, -end.outward * end.tail
        self._by_tails = (self._line + self._first) + self._last
        self.mass = torch.where(self.is_flat, start.density * self._total * radius, self._by_tails)

    def means(self) -> tuple[Tensor, Tensor]:
        """Those of the offset and of its square."""
        offsets = [(self._start.offset + self._radius * at, share) for at, share in self._nodes]
        flat = [sum(each**power * share for each, share in offsets) for power in (1, 2)]
        mass = self._by_tails.masked_fill(self.is_flat, 1)
        of_line = -self._shift, self._shift.square() + 1
        parts = zip(of_line, self._start.means_of_tail(), self._end.means_of_tail(), strict=True)
        shares = self._line / mass, self._first / mass, self._last / mass
        steep = [a * shares[0] + b * shares[1] + c * shares[2] for a, b, c in parts]
        first, second = (torch.where(self.is_flat, flat[n] / self._total, steep[n]) for n in (0, 1))
        return first, second


class Interval:
    def __init__(self, shift: Tensor, start: Tensor, end: Tensor, effort: Effort) -> None:
        self.shift, self._effort = shift, effort
        self.low, self.high = Point(shift, start, effort), Point(shift, end, effort)
        self.whole = Piece(self.low, self.high, end - start, effort)

    def up_to(self, offset: Tensor, distance: Tensor) -> tuple[Point, Piece]:
        """A point, which is this far past the start, and what lies below it."""
        point = Point(self.shift, offset, self._effort)
        return point, Piece(self.low, point, distance, self._effort)

    def quantile(self, share: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The offset of the place with this share below it, its distance from the start, and
        whether that is close enough to have the more digits."""
        low, wanted = self.low, share * self.whole.mass
        nearness = 2.0**-19 if wanted.dtype == torch.float64 else 2.0**-9
        is_near = wanted * (low.z.abs() + 1) < nearness * low.density
        level = wanted / torch.where(is_near, low.density, 1.0)
        offset = torch.where(is_near, low.offset + level, self._rough_quantile(wanted, is_near))
        distance = torch.where(is_near, level, offset - low.offset)
        guess, below = self.up_to(offset, distance)
        newton = (wanted - below.mass) / guess.density
        step = newton * (newton * guess.z / 2 + 1)
        return offset + step, distance + step, below.is_flat

    def _rough_quantile(self, wanted: Tensor, is_unused: Tensor) -> Tensor:
        low, high = self.low, self.high
        below, above = low.tail + wanted, high.tail + (self.whole.mass - wanted)
        is_lower = (high.z < 0) | ((low.z < 0) & (below < above))
        beyond = torch.where(is_lower, below, above).masked_fill(is_unused, 1)
        start = torch.where(is_lower, -self.shift, self.shift)
        log_p = (beyond / _ROOT_TWO_PI).log() - start * (start / 2)
        is_far = log_p < (-115 if wanted.dtype == torch.float64 else -34)
        near = -torch.special.ndtri(log_p.masked_fill(is_far, -1).exp()) - start
        far = _far_offset(start.masked_fill(~is_far, 16), beyond.masked_fill(~is_far, 1 / 16))
        outward = torch.where(is_far, far, near)
        return torch.where(is_lower, -outward, outward)


def _far_offset(start: Tensor, beyond: Tensor) -> Tensor:
    z, capped = start.clamp(min=8), start.clamp(max=2.0**40)
    for _ in range(3):
        energy = -(beyond * (z + (z + 2 / z).reciprocal())).log()
        z = (capped * capped + energy * 2).sqrt() + (start - capped)
    return energy * 2 / (start + z)
