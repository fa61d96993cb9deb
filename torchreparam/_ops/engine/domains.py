"""What an op says of each of its arguments."""

from typing import NamedTuple

from torchreparam._ops.engine import validate


class Domain(NamedTuple):
    #: What validation asks of it.
    check: int
    #: A range of ordinary values, from which checks of the op take their inputs. Any values from
    #: the ranges of an op's arguments go together, and no draw from them saturates in float16.
    usual: tuple[float, float]
    #: It may have a form, and a formula takes it as a `Positive`.
    is_positive: bool = False
    #: It takes the dtype of the result, so that rounding never leaves a draw outside it. Its family
    #: validates it, beside the other bound.
    is_bound: bool = False
    #: It may come as a logit, and a formula takes it as a `Chance`.
    is_chance: bool = False


REAL = Domain(validate.REAL, (-0.5, 0.5))
SCALE = Domain(validate.POSITIVE, (0.25, 0.35), is_positive=True)
ABOVE_ZERO = Domain(validate.POSITIVE, (0.5, 2.0))
#: A Gamma's, or what stands for one. A latent's gradient comes back to it.
CONCENTRATION = Domain(validate.POSITIVE, (0.5, 6.0), is_positive=True)
FROM_ZERO = Domain(validate.NON_NEGATIVE, (0.5, 2.0))
FRACTION = Domain(validate.PROBABILITY, (0.1, 0.9))
CHANCE = Domain(validate.PROBABILITY, (0.1, 0.9), is_chance=True)
BOOLEAN = Domain(validate.BOOLEAN, (0.0, 1.0))
LOW = Domain(validate.REAL, (-2.0, -1.0), is_bound=True)
HIGH = Domain(validate.REAL, (1.0, 2.0), is_bound=True)
