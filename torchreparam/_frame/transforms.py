"""For the families that torch makes as a TransformedDistribution."""

from collections.abc import Sequence

from torch import distributions as td


def is_exp_alone(transforms: Sequence[td.Transform]) -> bool:
    return len(transforms) == 1 and type(transforms[0]) is td.ExpTransform
