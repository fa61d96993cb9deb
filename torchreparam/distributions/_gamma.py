"""The Gamma distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import EMPTY, result_dtype
from torchreparam._frame.elementwise import Arguments, Elementwise
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._ops.engine.devices import working_dtype
from torchreparam._ops.formulas.gamma import OPS


class Gamma(Elementwise, td.Gamma, Lacking, ops=OPS):
    """A drop-in for `torch.distributions.Gamma`, which draws in log space.

    A draw is at least `finfo.tiny`. The `*_and_log_prob` methods take the log-prob from its log, so
    it is right where the draw underflows. So is `log_prob` of a draw that this distribution
    returned.

    >>> q = Gamma(1e-6, 1.0)
    >>> value = q.rsample()
    >>> value, q.log_prob(value) > 1000
    (tensor(1.1755e-38), tensor(True))
    """

    def __init__(
        self,
        concentration: Tensor | float | Formed,
        rate: Tensor | float | Formed,
        validate_args: bool | None = None,
    ) -> None:
        self._build((concentration, rate), validate_args)

    def log_rsample(
        self, sample_shape: Sequence[int] = EMPTY, *, generator: torch.Generator | None = None
    ) -> Tensor:
        """The log of a draw, which does not underflow. A seed gives that of `rsample`'s."""
        return OPS.log_rsample(*self._to_draw(sample_shape, False), 0, generator)[0]

    def _draw_dtype(
        self, tensors: Sequence[Tensor], shape: torch.Size, is_constant: bool
    ) -> torch.dtype:
        return result_dtype(*((each.dtype, True) for each in tensors))

    def _to_score(self, value: Tensor) -> Arguments:
        """As in torch, a value may be a number or a list, and counts as of the rate's dtype."""
        _, rate = tensors = self._held()[0]
        dtype = self._draw_dtype(tensors, EMPTY, False)
        if not isinstance(value, Tensor):
            value = torch.as_tensor(value, dtype=working_dtype(dtype, ()), device=rate.device)
        if dtype != rate.dtype and value.dim() and not self._batch_shape:
            dtype = result_dtype((rate.dtype, True), (dtype, False))
        return *super()._to_score(value)[:3], dtype


register_family(Gamma, td.Gamma)
