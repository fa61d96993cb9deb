"""The distributions for use in Pyro models: `import torchreparam.pyro as dist`.

Each subclasses both our class and Pyro's namesake. Pyro's plates pass over a class that lacks its
mixin, and its reparameterizers and guides look for its own classes.
"""

from typing import Any

from torch import Tensor
from torch import distributions as _td

import torchreparam as _tr
from torchreparam._frame import kl as _kl
from torchreparam._runtime._torch_private import kl_rule as _kl_rule
from torchreparam.distributions import _independent

try:
    from pyro import distributions as _pyro
    from pyro.distributions.torch_distribution import TorchDistributionMixin as _Mixin
except ModuleNotFoundError as error:
    if error.name != "pyro":
        raise
    raise ModuleNotFoundError(
        "torchreparam.pyro needs Pyro: pip install pyro-ppl", name="pyro"
    ) from None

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
]


class _Events:
    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Any:
        """As in Pyro, with the sum over the event inside the kernel."""
        found = _Mixin.to_event(self, reinterpreted_batch_ndims)
        if type(found) is not _pyro.Independent:
            return found
        return Independent(found.base_dist, found.reinterpreted_batch_ndims)


class Normal(_Events, _tr.Normal, _pyro.Normal):
    """`torchreparam.Normal`, as a Pyro distribution."""


class TanhNormal(_Events, _tr.TanhNormal, _Mixin):
    """`torchreparam.TanhNormal`, as a Pyro distribution."""


class TruncatedNormal(_Events, _tr.TruncatedNormal, _Mixin):
    """`torchreparam.TruncatedNormal`, as a Pyro distribution."""


class LogNormal(_Events, _tr.LogNormal, _pyro.LogNormal):
    """`torchreparam.LogNormal`, as a Pyro distribution."""

    _base_class = Normal  # which Pyro's reparameterizers draw from


class Laplace(_Events, _tr.Laplace, _pyro.Laplace):
    """`torchreparam.Laplace`, as a Pyro distribution."""


class Gamma(_Events, _tr.Gamma, _pyro.Gamma):
    """`torchreparam.Gamma`, as a Pyro distribution."""


class Beta(_Events, _tr.Beta, _pyro.Beta):
    """`torchreparam.Beta`, as a Pyro distribution."""


class Dirichlet(_Events, _tr.Dirichlet, _pyro.Dirichlet):
    """`torchreparam.Dirichlet`, as a Pyro distribution."""


class StudentT(_Events, _tr.StudentT, _pyro.StudentT):
    """`torchreparam.StudentT`, as a Pyro distribution."""


class MultivariateNormal(_Events, _tr.MultivariateNormal, _pyro.MultivariateNormal):
    """`torchreparam.MultivariateNormal`, as a Pyro distribution."""


class MixtureSameFamily(_Events, _tr.MixtureSameFamily, _pyro.MixtureSameFamily):
    """`torchreparam.MixtureSameFamily`, as a Pyro distribution."""


class Categorical(_Events, _tr.Categorical, _pyro.Categorical):
    """`torchreparam.Categorical`, as a Pyro distribution."""

    # Pyro's equal these. As constraints of its own, they would be checked on normalised copies.
    arg_constraints = _tr.Categorical.arg_constraints


class Multinomial(_Events, _tr.Multinomial, _pyro.Multinomial):
    """`torchreparam.Multinomial`, as a Pyro distribution."""


class Bernoulli(_Events, _tr.Bernoulli, _pyro.Bernoulli):
    """`torchreparam.Bernoulli`, as a Pyro distribution."""


class OneHotCategorical(_Events, _tr.OneHotCategorical, _pyro.OneHotCategorical):
    """`torchreparam.OneHotCategorical`, as a Pyro distribution."""


class OneHotCategoricalStraightThrough(
    _Events, _tr.OneHotCategoricalStraightThrough, _pyro.OneHotCategoricalStraightThrough
):
    """`torchreparam.OneHotCategoricalStraightThrough`, as a Pyro distribution."""


class RelaxedOneHotCategorical(
    _Events, _tr.RelaxedOneHotCategorical, _pyro.RelaxedOneHotCategorical
):
    """`torchreparam.RelaxedOneHotCategorical`, as a Pyro distribution."""


class Independent(_Events, _tr.Independent, _pyro.Independent):
    """`torchreparam.Independent`, as a Pyro distribution."""


def _independent_kl(p: _td.Independent, q: _td.Independent) -> Tensor:
    """Pyro's rule, unlike torch's, takes two that sum different numbers of dimensions."""
    if _independent.unwrapped(p)[1] == _independent.unwrapped(q)[1]:
        return _independent.independent_kl(p, q)
    return _kl_rule(_td.Independent, _td.Independent)(p, q)


for _family in set(_kl.FAMILY_OF.values()):
    _ours = globals()[_family.__name__]
    _kl.FAMILY_OF[_ours] = _kl.FAMILY_OF[getattr(_pyro, _family.__name__, _ours)] = _family
_kl.register(Independent, _td.Independent, _independent_kl)
_kl.register(Independent, _tr.Independent, _independent_kl)
