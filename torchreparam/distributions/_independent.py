"""Independent, with the sum over the event inside the kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchreparam._frame.elementwise import fuses
from torchreparam._frame.kl import FAMILY_OF, divergence, fused_kl, register
from torchreparam._frame.lacking import Lacking, advising, attribute_of
from torchreparam._frame.protocol import blank, draw, draw_then_score, overrides, sum_events
from torchreparam._frame.sampling import DrawRequest, Sampling

_TorchIndependent = torch.distributions.Independent


def _of_base(name: str) -> Any:
    return property(lambda self: attribute_of(self.base_dist, name))


class Independent(Sampling, _TorchIndependent, Lacking):
    """A drop-in for `torch.distributions.Independent`.

    Over an elementwise family of ours, log-probs, entropies and KLs are summed inside the kernel,
    so the unsummed tensor never exists. It forwards `generator=`, `noise=` and the
    `*_and_log_prob` methods.

    >>> q = Independent(Normal(torch.zeros(8, 3), 1.0), 1)
    >>> value, log_prob = q.rsample_and_log_prob((5,))
    >>> value.shape, log_prob.shape
    (torch.Size([5, 8, 3]), torch.Size([5, 8]))
    """

    _instead = dict.fromkeys(("cdf", "icdf"), "use that of `base_dist`, which is elementwise")
    mean, mode, variance = map(_of_base, ("mean", "mode", "variance"))

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        if not hasattr(base_distribution, "batch_shape") or (
            isinstance(base_distribution, torch.nn.Module)
            and not isinstance(base_distribution, Distribution)
        ):
            raise TypeError(
                f"base_distribution must be a distribution, not {type(base_distribution).__name__}"
                " (call a module to get its distribution)"
            )
        if not isinstance(reinterpreted_batch_ndims, int) or reinterpreted_batch_ndims < 0:
            raise ValueError(
                "reinterpreted_batch_ndims must be an integer of at least 0, "
                f"not {reinterpreted_batch_ndims!r}"
            )
        super().__init__(base_distribution, reinterpreted_batch_ndims, validate_args)

    @property
    def deterministic_sample(self) -> Tensor:
        """The base distribution's, if it has one."""
        return self.base_dist.deterministic_sample  # type: ignore[attr-defined]

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "Independent":
        return super().expand(batch_shape, blank(self, Independent, _instance))

    def log_prob(self, value: Tensor) -> Tensor:
        base, dims = unwrapped(self, "log_prob")
        if fuses(base, "log_prob"):
            return base._log_prob(value, dims)
        return sum_events(base.log_prob(value), dims)

    def entropy(self) -> Tensor:
        base, dims = unwrapped(self, "entropy")
        if fuses(base, "entropy") and base._ops.entropy is not None:
            return base._entropy(dims)
        return sum_events(advising(base, "entropy", base.entropy), dims)

    def _drawn(self, asked: DrawRequest) -> tuple[Tensor, Any]:
        if not asked.is_scored:
            return draw(self.base_dist, asked)
        if overrides(self, Independent, asked.method, "log_prob"):
            return draw_then_score(self, asked)
        base, dims = unwrapped(self, asked.method, "log_prob")
        op = fuses(base, asked.name) and base._op_for(asked)
        if op:
            return base._draw(op, asked, dims)
        value, log_prob = draw(base, asked)
        return value, sum_events(log_prob, dims)


def unwrapped(independent: Any, *methods: str) -> tuple[Any, int]:
    """The distribution inside any plain Independents, and how many of its dimensions they sum."""
    base, dims = independent.base_dist, independent.reinterpreted_batch_ndims
    while type(base) in (Independent, _TorchIndependent) and not overrides(
        base, type(base), *methods
    ):
        base, dims = base.base_dist, dims + base.reinterpreted_batch_ndims
    return base, dims


def without_independents(distribution: Any, *methods: str) -> tuple[Any, int]:
    """The same, of any distribution. A subclass is plain if it has none of the methods its own."""
    kind = Independent if isinstance(distribution, Independent) else _TorchIndependent
    if not isinstance(distribution, kind) or overrides(distribution, kind, *methods):
        return distribution, 0
    return unwrapped(distribution, *methods)


def independent_kl(p: _TorchIndependent, q: _TorchIndependent) -> Tensor:
    (p_base, dims), (q_base, q_dims) = unwrapped(p), unwrapped(q)
    if dims != q_dims:
        raise NotImplementedError(
            f"p and q must sum as many event dimensions, but they sum {dims} and {q_dims}"
        )
    family: Any = FAMILY_OF.get(type(p_base))
    is_shared = family is not None and family is FAMILY_OF.get(type(q_base))
    if is_shared and family._ops.kl:
        return fused_kl(family, p_base, q_base, dims)
    return sum_events(divergence(p_base, q_base), dims)


register(Independent, _TorchIndependent, independent_kl)
