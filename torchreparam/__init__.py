"""Fast, differentiable random draws for PyTorch."""

from torchreparam import distributions, nn
from torchreparam._categorical import multinomial
from torchreparam._estimators import leave_one_out, reinforce
from torchreparam._frame.forms import Exp, Softplus
from torchreparam._gumbel_softmax import gumbel_softmax
from torchreparam._linear import linear_log_prob_and_entropy
from torchreparam._runtime._backend import backend, use_backend
from torchreparam.distributions import (
    Bernoulli,
    Beta,
    Categorical,
    Dirichlet,
    Gamma,
    Independent,
    Laplace,
    LogNormal,
    MixtureSameFamily,
    Multinomial,
    MultivariateNormal,
    Normal,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    RelaxedOneHotCategorical,
    StudentT,
    TanhNormal,
    TruncatedNormal,
    kl_divergence,
)
from torchreparam.distributions._normal import normal

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Dirichlet",
    "Exp",
    "Gamma",
    "Independent",
    "Laplace",
    "LogNormal",
    "MixtureSameFamily",
    "Multinomial",
    "MultivariateNormal",
    "Normal",
    "OneHotCategorical",
    "OneHotCategoricalStraightThrough",
    "RelaxedOneHotCategorical",
    "Softplus",
    "StudentT",
    "TanhNormal",
    "TruncatedNormal",
    "backend",
    "distributions",
    "gumbel_softmax",
    "kl_divergence",
    "leave_one_out",
    "linear_log_prob_and_entropy",
    "multinomial",
    "nn",
    "normal",
    "reinforce",
    "use_backend",
]

# Pickles name a class by its module, and only this one is public.
for _name in __all__:
    if _name not in ("distributions", "nn"):
        globals()[_name].__module__ = __name__
