"""The Laplace distribution."""

from torch import Tensor
from torch import distributions as td

from torchreparam._frame.elementwise import Elementwise
from torchreparam._frame.forms import Formed
from torchreparam._frame.kl import register_family
from torchreparam._frame.lacking import Lacking
from torchreparam._ops.formulas import laplace


class Laplace(Elementwise, td.Laplace, Lacking, ops=laplace.OPS):
    """A drop-in for `torch.distributions.Laplace`, on fused kernels.

    log p(value) = -|value - loc| / scale - log(2 scale)

    >>> rho = torch.zeros(3, requires_grad=True)
    >>> value, log_prob = Laplace(0.0, Softplus(rho)).rsample_and_log_prob((5,))
    >>> log_prob.sum().backward()
    >>> rho.grad
    tensor([-3.6067, -3.6067, -3.6067])
    """

    def __init__(
        self, loc: Tensor | float, scale: Tensor | float | Formed, validate_args: bool | None = None
    ) -> None:
        self._build((loc, scale), validate_args)

    def cdf(self, value: Tensor) -> Tensor:
        """P(X ≤ value), with all its digits far into the lower tail."""
        return self._tail(laplace.cdf, value)

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile, for probabilities down to the smallest that the dtype holds."""
        return self._tail(laplace.icdf, value, validates=False)


register_family(Laplace, td.Laplace)
