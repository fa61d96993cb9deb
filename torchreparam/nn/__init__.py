"""Modules that own a distribution's parameters: build once, train forever."""

from torchreparam.nn._baseline import MovingAverage
from torchreparam.nn._distribution import Distribution
from torchreparam.nn._families import Categorical, Normal
from torchreparam.nn._joint import Joint

__all__ = ["Categorical", "Distribution", "Joint", "MovingAverage", "Normal"]

# Pickles name a class by its module, and only this one is public.
for _name in __all__:
    globals()[_name].__module__ = __name__
