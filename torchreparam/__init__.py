"""Fast, differentiable random draws for PyTorch."""

from torchreparam import _categorical_kl  # noqa: F401 (registers its rules)
from torchreparam._backend import backend, use_backend
from torchreparam._categorical import Categorical, multinomial
from torchreparam._estimators import leave_one_out, reinforce
from torchreparam._multinomial import Multinomial
from torchreparam._normal import Normal, normal

__all__ = [
    "Categorical",
    "Multinomial",
    "Normal",
    "backend",
    "leave_one_out",
    "multinomial",
    "normal",
    "reinforce",
    "use_backend",
]

# Pickles name a class by its module, and only this one is public.
for _name in __all__:
    globals()[_name].__module__ = __name__
