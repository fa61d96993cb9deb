"""Student's t distribution."""

import math

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._ops.formulas.student_t import OPS


class StudentT(Elementwise, td.StudentT, Lacking, ops=OPS):
    """A drop-in for `torch.distributions.StudentT`, which is right for any `df` and in any tail.

    >>> StudentT(3e6).log_prob(torch.tensor(1.5)), StudentT(3.0).log_prob(torch.tensor(1e20))
    (tensor(-2.0439), tensor(-183.0105))
    """

    def __init__(
        self,
        df: Tensor | float | Formed,
        loc: Tensor | float = 0.0,
        scale: Tensor | float | Formed = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self._build((df, loc, scale), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        df = self.df
        is_finite = df > 2
        finite = self.scale.square() * (1 + 2 / (df.masked_fill(~is_finite, 3) - 2))
        return torch.where(is_finite, finite, math.inf).masked_fill(df <= 1, math.nan).to(df.dtype)


register_family(StudentT, td.StudentT)
