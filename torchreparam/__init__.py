"""Fast, differentiable random draws for PyTorch."""

from torchreparam import nn
from torchreparam._estimators import leave_one_out, reinforce
from torchreparam._runtime._backend import backend, use_backend
from torchreparam.distributions import _categorical_kl  # noqa: F401 (registers its rules)
from torchreparam.distributions._categorical import Categorical, multinomial
from torchreparam.distributions._independent import Independent
from torchreparam.distributions._multinomial import Multinomial
from torchreparam.distributions._normal import Normal, normal
from torchreparam.distributions._tanh_normal import TanhNormal
from torchreparam.nn._kl import kl_divergence

__all__ = [
    "Categorical",
    "Independent",
    "Multinomial",
    "Normal",
    "TanhNormal",
    "backend",
    "kl_divergence",
    "leave_one_out",
    "multinomial",
    "nn",
    "normal",
    "reinforce",
    "use_backend",
]

# Pickles name a class by its module, and only this one is public.
for _name in __all__:
    if _name != "nn":
        globals()[_name].__module__ = __name__
