"""A Gamma draw that follows its quantile to every order, in float64, if it is moderate."""

import math
import warnings

import numpy as np
import torch

# torch's trigamma has nine digits, and is in the gradient of its Gamma's entropy and KL. The
# Hurwitz zeta function has them all. The package itself calls neither.
_ATEN = torch.library.Library("aten", "IMPL")


def _polygamma(order, x):
    if order == 0:
        return x.digamma()
    return (-1) ** (order + 1) * math.factorial(order) * torch.special.zeta(order + 1, x)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # of the override
    for _key in "CPU", "CUDA", "PrivateUse1":
        _ATEN.impl("polygamma", _polygamma, _key)

_NODES, _WEIGHTS = np.polynomial.laguerre.laggauss(24)


def slope(a, x):
    """dx / da at a fixed quantile: from the lower tail's series, or the upper one's integral."""
    is_high = x > 5
    low, term = x.masked_fill(is_high, 1), torch.ones_like(x)
    gap = total = (a + 1).digamma() - low.log()
    for n in range(1, 34):
        term, gap = term * low / (a + n), gap + 1 / (a + n)
        total = total + term * gap
    high, own = x[is_high].unsqueeze(-1), a[is_high].unsqueeze(-1)
    beyond = high + x.new_tensor(_NODES)
    integrand = (beyond.log() - own.digamma()) * (beyond / high) ** (own - 1)
    return (total * low / a).masked_scatter(is_high, integrand @ x.new_tensor(_WEIGHTS))


class _Quantile(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, t):
        x = a * t.exp()
        ctx.save_for_backward(a, x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * slope(*ctx.saved_tensors), None


def gamma_draw(t, a):
    """Of rate 1, from its relative log."""
    return _Quantile.apply(*torch.broadcast_tensors(a, t))
