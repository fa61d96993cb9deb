"""Modules that hand their raw parameters straight to the kernels."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchreparam.distributions import _categorical, _normal
from torchreparam.nn._distribution import Distribution
from torchreparam.nn._snapshot import would_copy
from torchreparam.nn._stored import LEARNED


class Normal(Distribution):
    """A learnable `torchreparam.Normal`. The arguments are as for `Distribution`.

    A scale is stored as its log, which the kernels take as it is. Nothing is validated after the
    initial values.

    >>> q = tr.nn.Normal(torch.zeros(3), 2.0)
    >>> q, q.rsample((5,)).shape
    (Normal(loc: (3,) learned, scale: () learned), torch.Size([5, 3]))
    """

    _is_guarded = False

    def __init__(
        self, loc: Any, scale: Any = None, *, log_scale: Any = None, fixed: Iterable[str] = ()
    ) -> None:
        super().__init__(_normal.Normal, fixed=fixed, loc=loc, scale=scale, log_scale=log_scale)


class Categorical(Distribution):
    """A learnable `torchreparam.Categorical`. The arguments are as for `Distribution`.

    Probabilities are stored as their logs, which the kernels take as logits. A class that starts
    with probability 0 stays masked. Nothing is validated after the initial values.

    >>> tr.nn.Categorical(torch.tensor([1.0, 3.0])).probs.detach()
    tensor([0.2500, 0.7500])
    """

    def __init__(self, probs: Any = None, logits: Any = None, *, fixed: Iterable[str] = ()) -> None:
        super().__init__(_categorical.Categorical, fixed=fixed, probs=probs, logits=logits)

    def forward(self) -> _categorical.Categorical:
        (name,) = self._sources
        if name == "probs" and self._sources[name] == LEARNED:
            name, held = "logits", self._raw(name)
        else:
            held = self._value(name)
        if not (would_copy() and isinstance(held, Tensor)):
            return _unvalidated(name, held)
        held = held.detach() if held.requires_grad else held
        with torch.enable_grad():
            return _unvalidated(name, held)


def _unvalidated(name: str, held: Any) -> _categorical.Categorical:
    return _categorical.Categorical(**{name: held}, validate_args=False)
