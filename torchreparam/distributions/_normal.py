"""The Normal distribution, and `torch.normal` with gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td

from torchreparam._frame.arguments import (
    as_shape,
    as_tensors,
    check_same_device,
    common_shape,
    floating,
    result_dtype,
)
from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._frame.parameters import scale_or_log
from torchreparam._ops.engine import validate
from torchreparam._ops.engine.devices import working_dtype
from torchreparam._ops.formulas import normal as formulas


class Normal(Elementwise, td.Normal, Lacking, ops=formulas.OPS):
    """A drop-in for `torch.distributions.Normal`, on fused kernels.

    log p(value) = -((value - loc) / scale)² / 2 - log(scale) - log(2π) / 2

    Give exactly one of `scale` and `log_scale`. A Normal holds the tensors that it was given and
    caches nothing made from them, so one that is built outside a training loop sees every
    optimizer step. Built with gradients off, it copies the tensor behind `log_scale` or a form.

    >>> log_std = torch.zeros(3, requires_grad=True)
    >>> q = Normal(torch.zeros(3), log_scale=log_std)
    >>> value, log_prob = q.rsample_and_log_prob((5,))
    >>> log_prob.sum().backward()
    >>> log_std.grad
    tensor([-5., -5., -5.])
    """

    _takes_log_scale = _samples_as_first = _draws_for_namesake = True

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float | Formed | None = None,
        validate_args: bool | None = None,
        *,
        log_scale: Tensor | float | None = None,
    ) -> None:
        scale, forms = scale_or_log(scale, log_scale)
        self._build((loc, scale), validate_args, forms)

    def cdf(self, value: Tensor) -> Tensor:
        """P(X ≤ value), with all its digits far into the lower tail."""
        return self._tail(self._ops.cdf, value)

    def log_cdf(self, value: Tensor) -> Tensor:
        """log P(X ≤ value), which is finite long after `cdf` has underflowed."""
        return self._tail(self._ops.log_cdf, value)

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile, for probabilities down to the smallest that the dtype holds."""
        return self._tail(self._ops.icdf, value, validates=False)

    @classmethod
    def _as_kind_of(cls, own: Any, other: Any, shape: torch.Size) -> Any:
        """torch has no rule between a Normal and a multivariate one."""
        if not isinstance(other, td.MultivariateNormal | td.LowRankMultivariateNormal):
            return own
        own = own.expand(shape)
        return td.MultivariateNormal(own.loc, scale_tril=own.scale.diag_embed())


register_family(Normal, td.Normal)


def normal(
    mean: Tensor | float,
    std: Tensor | float,
    size: Sequence[int] | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """`torch.normal`, with gradients: `mean + std * noise`. `std` may be 0.

    The result has shape `size`, to which both must broadcast, or else their common shape.

    >>> mean = torch.tensor(12.0, requires_grad=True)
    >>> normal(mean, 42.0, (1000,)).sum().backward()
    >>> mean.grad
    tensor(1000.)
    """
    given = [each.dtype for each in (mean, std) if isinstance(each, Tensor)]
    dtype = result_dtype(*((each, position == 0) for position, each in enumerate(given)))
    mean, std = as_tensors(working_dtype(dtype, ()), mean=mean, std=std)
    check_same_device(mean=mean, std=std)
    shape = common_shape(mean=mean.shape, std=std.shape)
    if size is not None:
        own, shape = shape, as_shape("size", size)
        if common_shape(size=shape, **{"mean and std": own}) != shape:
            raise RuntimeError(f"mean and std {tuple(own)} don't broadcast to size {tuple(shape)}")
    mean, std = floating("mean", mean, dtype), floating("std", std, dtype)
    validate.require_inside(std, validate.NON_NEGATIVE, "normal expects all elements of std >= 0.0")
    return formulas.OPS.rsample((mean, std), (), shape, dtype, 0, generator)[0]
