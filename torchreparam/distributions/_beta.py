"""The Beta distribution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import EMPTY, result_dtype
from torchreparam._frame.elementwise import Arguments, Elementwise
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.parameters import attribute
from torchreparam._ops.formulas.beta import OPS


def _promoted(index: int) -> Any:
    """torch keeps the two concentrations in one tensor, and so in one dtype."""
    own: Any = attribute(index)
    return own.getter(lambda self: own.fget(self).to(self._draw_dtype(self._kept(), EMPTY, False)))


class Beta(Elementwise, td.Beta, Lacking, ops=OPS):
    """A drop-in for `torch.distributions.Beta`, which draws in log space.

    A draw is at least `finfo.tiny`, and below 1. The `*_and_log_prob` methods take the log-prob
    from its logit, so it is right where the draw has met either bound. So is `log_prob` of a draw
    that this distribution returned.

    >>> head = torch.zeros(2, 6)
    >>> policy = Independent(Beta(Softplus(head, floor=1), Softplus(head, floor=1)), 1)
    >>> action, log_prob = policy.rsample_and_log_prob()
    >>> action.shape, log_prob.shape
    (torch.Size([2, 6]), torch.Size([2]))
    """

    concentration1, concentration0 = _promoted(0), _promoted(1)

    def __init__(
        self,
        concentration1: Tensor | float | Formed,
        concentration0: Tensor | float | Formed,
        validate_args: bool | None = None,
    ) -> None:
        self._build((concentration1, concentration0), validate_args)

    @property
    def _dirichlet(self) -> td.Dirichlet:  # type: ignore[override]
        """torch's `mode` reads it."""
        both = torch.stack([self.concentration1, self.concentration0], -1)
        return td.Dirichlet(both, validate_args=False)

    def _kept(self) -> list[Tensor]:
        return [getattr(self, slot) for slot in self._slots if hasattr(self, slot)]

    def _draw_dtype(
        self, tensors: Sequence[Tensor], shape: torch.Size, is_constant: bool
    ) -> torch.dtype:
        return result_dtype(*((each.dtype, True) for each in tensors))

    def _with_value(self, value: Tensor | float) -> Arguments:
        """As in torch, a tensor with no dimensions counts in the result's dtype too."""
        arguments, forms, shape, _ = super()._with_value(value)
        typed = arguments if isinstance(value, Tensor) else arguments[1:]
        return arguments, forms, shape, self._draw_dtype(typed, shape, False)


register_family(Beta, td.Beta)
