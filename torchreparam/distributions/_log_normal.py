"""The LogNormal distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import held_as, register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.parameters import Forms, Held
from torchreparam._frame.transforms import is_exp_alone
from torchreparam._ops.formulas.log_normal import OPS
from torchreparam.distributions._normal import Normal


class LogNormal(Elementwise, td.LogNormal, Lacking, ops=OPS):
    """A drop-in for `torch.distributions.LogNormal`: `exp(u)` with `u` Normal.

    A draw is at least `finfo.tiny`. The `*_and_log_prob` methods take the log-prob from `u`, so it
    is right where the draw underflows. So is `log_prob` of a draw that this distribution returned.

    >>> q = LogNormal(-200.0, 1.0)
    >>> value = q.rsample()
    >>> value, q.log_prob(value) > 190
    (tensor(1.1755e-38), tensor(True))
    """

    _samples_as_first = True
    _base_class = Normal

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float | Formed, validate_args: bool | None = None
    ) -> None:
        self._build((loc, scale), validate_args)

    def _hold(
        self, tensors: Sequence[Tensor], forms: Forms, shape: torch.Size, validate_args: bool | None
    ) -> None:
        """As in torch, the parameters are those of `base_dist`."""
        base = object.__new__(self._base_class)
        base._hold(tensors, forms, shape, validate_args)
        td.Distribution.__init__(base, shape, validate_args=False)
        base._validate_args = self._validate_args if validate_args is None else validate_args
        self.base_dist, self.transforms = base, [td.ExpTransform()]
        self._renew_maker()

    def _shape(self) -> torch.Size:
        """As in torch, an assignment to `base_dist` may have widened the draws."""
        return self.base_dist.batch_shape

    def _held(self) -> Held:
        base, transforms = self.base_dist, self.transforms
        if not (isinstance(base, td.Normal) and is_exp_alone(transforms)):
            raise TypeError(
                "a LogNormal's base_dist must stay a Normal, and its transforms one ExpTransform: "
                "use a TransformedDistribution for any other"
            )
        return held_as(Normal, base)


register_family(LogNormal, td.LogNormal)
