"""The sweep's ops of the families beyond the Normal and the Categorical."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torchreparam as tr
from benchmarks import densities
from benchmarks.cliffs.op import Op, of_both


def _drawn_and_scored(distribution: Any) -> tuple[Tensor, Tensor]:
    if hasattr(distribution, "rsample_and_log_prob"):
        return distribution.rsample_and_log_prob()
    value = distribution.rsample()
    return value, distribution.log_prob(value)


def _family(name: str, inputs: str) -> Op:
    def forward(library: Any, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        return _drawn_and_scored(getattr(library, name)(*parameters, validate_args=False))

    return of_both(inputs, forward)


def _widened(op: Op) -> Op:
    """torch has no such op in half precision, so there it goes by way of float32."""

    def in_torch(*held: Tensor) -> tuple[Tensor, ...]:
        if held[0].itemsize > 2:
            return op.torch(*held)
        return tuple(each.to(held[0].dtype) for each in op.torch(*(x.float() for x in held)))

    return op._replace(torch=in_torch)


def _resolved(op: Op) -> Op:
    """torch's Laplace can't draw from a negated view."""
    return op._replace(torch=lambda *held: op.torch(*(each.resolve_neg() for each in held)))


def _our_truncated(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    return tr.TruncatedNormal(loc, scale, False, low=-1.0, high=1.0).rsample_and_log_prob()


def _bernoulli(library: Any, logits: Tensor, value: Tensor) -> Tensor:
    return library.Bernoulli(None, logits, False).log_prob(value)


def _gumbel(library: Any, logits: Tensor) -> Tensor:
    return (tr if library is tr else functional).gumbel_softmax(logits, 0.5)


def _straight_through(library: Any, logits: Tensor) -> Tensor:
    return library.OneHotCategoricalStraightThrough(None, logits, False).rsample()


def _mixture(library: Any, logits: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    weights, components = (
        library.Categorical(None, logits, False),
        library.Normal(loc, scale, False),
    )
    value = logits.new_zeros(logits.shape[:-1])
    return library.MixtureSameFamily(weights, components, False).log_prob(value)


@cache
def _factor(size: int, dtype: torch.dtype) -> Tensor:
    return (torch.ones(size, size).tril() / size + torch.eye(size)).to(dtype)


def _full_covariance(library: Any, loc: Tensor) -> tuple[Tensor, Tensor]:
    """A row of over 1,000 is cut into rows of 100, for its factor's sake."""
    loc = loc.view(-1, 100) if loc.shape[-1] > 1000 else loc
    factor = _factor(loc.shape[-1], loc.dtype)
    return _drawn_and_scored(library.MultivariateNormal(loc, None, None, factor, False))


_OPS = {
    "log_normal": _family("LogNormal", "fp"),
    "laplace": _resolved(_family("Laplace", "fp")),
    "truncated": _widened(Op("fp", _our_truncated, densities.torch_truncated)),
    "gamma": _widened(_family("Gamma", "qp")),
    "beta": _widened(_family("Beta", "qp")),
    "dirichlet": _widened(_family("Dirichlet", "q")),
    "student_t": _widened(_family("StudentT", "qfp")),
    "bernoulli": of_both("ff", _bernoulli, draws=False),
    "gumbel": of_both("f", _gumbel),
    "straight_through": of_both("f", _straight_through),
    "mixture": of_both("ffp", _mixture, draws=False),
    "full_covariance": _widened(of_both("f", _full_covariance)),
}
OPS = {name: op._replace(largest=10**7) for name, op in _OPS.items()}
