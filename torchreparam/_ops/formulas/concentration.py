"""The terms that the densities of the Gamma and its kin share. As in csrc/math/families/gamma.h."""

import torch
from torch import Tensor

from torchreparam._ops.engine.forms import Positive
from torchreparam._ops.formulas.elementary import above_tangent, displacement, exp_remainder
from torchreparam._ops.formulas.stirling import Stirling


class Concentration(Stirling):
    def cost(self, t: Tensor, excess: Tensor) -> Tensor:
        """a D(t) + t, given the excess a (exp(t) - 1). D is `above_tangent`."""
        is_near = t.abs() < 0.34
        near = t.masked_fill(~is_near, 0)
        # With a concentration of 1, a value of 0 has a density. With any other that is 0 or
        # infinite, so its slope is infinite, as two factors of the largest number make it.
        is_flat, largest = (self.a == 1) & (t == -torch.inf), torch.finfo(t.dtype).max
        excess = excess + torch.where(is_flat, displacement(self.a), 0.0) * largest * largest
        far = t.clamp(max=4000.0).masked_fill(is_flat, 0)
        return torch.where(
            is_near, self.a * near * near * exp_remainder(near) + near, excess - (self.a - 1) * far
        )

    def cost_at(self, t: Tensor) -> Tensor:
        return self.a * above_tangent(t) + t

    def entropy_rest(self) -> Tensor:
        """The entropy of a Gamma of rate 1, less log(2 pi e a) / 2."""
        slope = self.slope()
        return self.rest() - slope + (slope - 0.5) / self.a


def concentration_of(given: Positive) -> Concentration:
    return Concentration(given.value(), given.log())


def log_of_quotient(excess: Tensor, quotient: Tensor, rough: Tensor) -> Tensor:
    """log(quotient) with all its digits, given `quotient - 1` and a difference of logs, whose
    derivatives it has."""
    excess, quotient = excess.detach(), quotient.detach()
    fine = torch.where(excess.abs() < 0.5, excess.log1p(), quotient.log())
    is_usual = (quotient > 2.0**-40) & (quotient < 2.0**40)
    return torch.where(is_usual, fine + displacement(rough), rough)


def log_of_value(value: Tensor, a: Tensor) -> Tensor:
    """For a density with the term `(a - 1) * log(value)`, which is level in it where a is 1."""
    is_flat = (value == 0) & (a == 1)
    return torch.where(is_flat, -torch.inf, torch.where(is_flat, 1.0, value).log())


def shape_kl(p: Concentration, q: Concentration, difference: Tensor) -> tuple[Tensor, Tensor]:
    """The KL between two Gammas of one mean, and the log of q's concentration over p's."""
    log = log_of_quotient(difference / p.a, q.a / p.a, q.log - p.log)
    above = above_tangent(log)
    return above / 2 + (q.rest() - p.rest() - (above + log) * p.slope()), log
