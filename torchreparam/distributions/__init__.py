"""`torch.distributions`, with our classes where we have them.

Its submodules are here too, so an import of torch's moves by its first word.
"""

import sys as _sys
from types import ModuleType as _ModuleType
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from torch import distributions as _torch

from torchreparam._frame.kl import kl_divergence
from torchreparam.distributions._bernoulli import Bernoulli
from torchreparam.distributions._beta import Beta
from torchreparam.distributions._categorical import Categorical
from torchreparam.distributions._dirichlet import Dirichlet
from torchreparam.distributions._gamma import Gamma
from torchreparam.distributions._independent import Independent
from torchreparam.distributions._laplace import Laplace
from torchreparam.distributions._log_normal import LogNormal
from torchreparam.distributions._mixture_same_family import MixtureSameFamily
from torchreparam.distributions._multinomial import Multinomial
from torchreparam.distributions._multivariate_normal import MultivariateNormal
from torchreparam.distributions._normal import Normal
from torchreparam.distributions._one_hot_categorical import (
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
)
from torchreparam.distributions._relaxed_categorical import RelaxedOneHotCategorical
from torchreparam.distributions._student_t import StudentT
from torchreparam.distributions._tanh_normal import TanhNormal
from torchreparam.distributions._truncated_normal import TruncatedNormal

if _TYPE_CHECKING:  # which keeps the first meaning of a name
    from torch.distributions import *  # type: ignore[assignment]  # noqa: F403

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Dirichlet",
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
    "StudentT",
    "TanhNormal",
    "TruncatedNormal",
    "kl_divergence",
]
_ours = {_name: globals()[_name] for _name in __all__}
__all__ += [_name for _name in _torch.__all__ if _name not in _ours]
globals().update({_name: getattr(_torch, _name) for _name in __all__ if _name not in _ours})


def _mirror(module: _ModuleType, name: str) -> _ModuleType:
    """The module itself, unless it defines something that we have our own of."""
    own = {each: _ours[each] for each in getattr(module, "__all__", ()) if each in _ours}
    if not own:
        return module
    twin: _Any = _ModuleType(name, module.__doc__)
    public = {each: value for each, value in vars(module).items() if not each.startswith("__")}
    vars(twin).update({**public, **own}, __all__=module.__all__, __spec__=module.__spec__)
    return twin


for _name, _module in vars(_torch).items():
    if isinstance(_module, _ModuleType) and _module.__name__ == f"{_torch.__name__}.{_name}":
        _path = f"{__name__}.{_name}"
        globals()[_name] = _sys.modules[_path] = _mirror(_module, _path)
