"""Whether tensors lie in their domains: one native pass over each, with no mask."""

import math
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Parameter

from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.distributed import is_distributed, whole
from torchreparam._ops.engine.saving import is_recorded
from torchreparam._ops.engine.shards import Shards, runs_on_shards
from torchreparam._runtime._torch_private import all_true, assert_later, is_in_transform

# As `Domain` in csrc/math/formulas.h. None holds NaN, and the first four hold +inf.
REAL, NON_NEGATIVE, POSITIVE, LOG_OF_POSITIVE, PROBABILITY, BOOLEAN = range(6)


def all_inside(tensors: Sequence[Tensor], domains: Sequence[int], message: str) -> bool:
    """Whether each floating-point tensor lies in its domain.

    Under a compiler or a tracer there are no values to look at. The answer is then True, and the
    program gets an assertion that raises RuntimeError with `message` when it runs.
    """
    kernels = kernels_for(*tensors)
    if kernels is not None:
        return kernels.all_inside(tensors, domains)
    for tensor, domain in zip(tensors, domains, strict=True):
        if not holds(inside(tensor, domain), message):
            return False
    return True


def inside(tensor: Tensor, domain: int) -> Tensor:
    if domain == PROBABILITY:
        return (tensor >= 0) & (tensor <= 1)
    if domain == BOOLEAN:
        return (tensor == 0) | (tensor == 1)
    bound = 0 if domain in (NON_NEGATIVE, POSITIVE) else -math.inf
    return tensor > bound if domain in (POSITIVE, LOG_OF_POSITIVE) else tensor >= bound


def require_inside(tensor: Tensor, domain: int, message: str) -> None:
    """Raises RuntimeError unless the tensor lies in its domain, with no wait for a device."""
    if not (tensor.is_cpu and all_inside((tensor,), (domain,), message)):
        require(inside(tensor, domain), message)


def require(condition: Tensor, message: str) -> None:
    """The same, unless all of `condition` is true."""
    if not condition.is_cpu:
        assert_later(_all(condition), message)
    elif not holds(condition, message):
        raise RuntimeError(message)


def holds(condition: Tensor, message: str) -> bool:
    """Whether all of `condition` is true. With no values to look at, as `all_inside`."""
    verdict = _all(condition)
    if not is_abstract(condition):
        return bool(verdict)
    assert_later(verdict, message)
    return True


def is_abstract(tensor: Tensor) -> bool:
    """Whether there are no values to look at, or none that a recorded program may depend on."""
    return is_recorded() or tensor.is_meta


def has_values(*tensors: Tensor) -> bool:
    """Whether a formula may branch on these tensors' values, and with no wait for a device."""
    if is_abstract(tensors[0]) or is_in_transform():
        return False
    return all(type(each) in (Tensor, Parameter) and each.is_cpu for each in tensors)


def lies_within(tensor: Tensor, low: float, high: float) -> bool:
    """False for NaN, and for an empty tensor."""
    if tensor.numel() == 0:
        return False
    least, most = tensor.detach().aminmax()
    return low <= least.item() and most.item() <= high


def _all(condition: Tensor) -> Tensor:
    """Over every shard of a DTensor, so that all ranks raise or none does."""
    if runs_on_shards(condition):
        shards = Shards.following([condition], condition.shape)
        return shards.all(shards.local(condition))
    return whole((~condition).sum()) == 0 if is_distributed(condition) else all_true(condition)
