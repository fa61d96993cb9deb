"""The support between two bounds that may be infinite, in a form that `biject_to` gets right."""

from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from torchreparam._ops.engine import validate


class AtMost(constraints.less_than):
    """torch has only the open one."""

    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


class IntervalWithSomeInfiniteBounds(constraints.interval):
    """It has no transform, since an interval's would give NaN. torch's error shows its name."""


for _registry in td.biject_to, td.transform_to:
    _registry.register(AtMost, lambda own: td.biject_to(constraints.less_than(own.upper_bound)))


def between(low: Tensor, high: Tensor) -> constraints.Constraint:
    if not validate.has_values(low, high) or (low.isfinite().all() and high.isfinite().all()):
        return constraints.interval(low, high)
    if low.isinf().all() and high.isinf().all():
        return constraints.real
    if low.isfinite().all() and high.isinf().all():
        return constraints.greater_than_eq(low)
    if low.isinf().all() and high.isfinite().all():
        return AtMost(high)
    return IntervalWithSomeInfiniteBounds(low, high)
