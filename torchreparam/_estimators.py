"""The score-function (REINFORCE) estimator, and a baseline for it."""

import numbers
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from torchreparam._ops.engine.distributed import gathered
from torchreparam._ops.formulas.elementary import displacement
from torchreparam._runtime._torch_private import is_in_transform

Baseline = float | Tensor | Callable[[Tensor], Tensor]


def reinforce(cost: Tensor, *log_probs: Tensor, baseline: Baseline | None = None) -> Tensor:
    """`cost`, with the gradient of its expectation over the draws that `log_probs` belong to.

    The result has the shape and the values of `cost`. Its gradient is the cost's own plus
    `(cost - baseline) * grad(sum of log_probs)`, and its higher derivatives are unbiased too (DiCE,
    Foerster et al. 2018). One `backward()` trains what lies upstream and downstream of each draw.

    Of a log-prob's shape and the cost's, one must be a prefix of the other. A log-prob's extra
    trailing dimensions are summed, and missing ones are broadcast.

    `baseline` is a number, a tensor whose shape is a prefix of the cost's, or a callable from the
    detached cost to either. It gets no gradient, and must not depend on the draw that it
    multiplies.

    >>> log_prob = torch.tensor([-1.0, -2.0], requires_grad=True)
    >>> reinforce(torch.tensor([3.0, 5.0]), log_prob, baseline=4).sum().backward()
    >>> log_prob.grad
    tensor([-1.,  1.])
    """
    if not isinstance(cost, Tensor) or cost.is_complex():
        raise TypeError(f"cost must be a real Tensor, not {_describe(cost)}")
    if not log_probs:
        raise TypeError("reinforce needs the log_prob of at least one draw after the cost")
    for position, log_prob in enumerate(log_probs):
        _check_log_prob(f"log_probs[{position}]", log_prob, cost)
    if not cost.is_floating_point():
        cost = cost.to(torch.promote_types(log_probs[0].dtype, torch.float32))
    working = torch.promote_types(cost.dtype, torch.float32)

    # The ratio of the draws' probability to its present value, less 1: zero, with every derivative.
    shifts = [_aligned(displacement(log_prob.to(working)), cost) for log_prob in log_probs]
    excess = sum(shifts[1:], shifts[0]).exp() - 1
    advantage = cost.to(working)
    if baseline is not None:
        level = _baseline_for(cost, baseline, working)
        # Infinite costs make an infinite baseline for each other, and inf - inf is NaN.
        advantage = torch.where(advantage.isinf() & (advantage == level), 0.0, advantage - level)
    # 0 * inf is NaN. An infinite cost keeps its value, and its gradient is as large as can be.
    return cost + (excess * torch.nan_to_num(advantage, nan=torch.nan)).to(cost.dtype)


def leave_one_out(cost: Tensor, dim: int = 0) -> Tensor:
    """For each cost, the mean of the others along `dim`: a baseline for `reinforce`.

    The costs along `dim` must come from independent draws. Along time steps, or along draws without
    replacement, the others depend on the one that is left out, and the gradient is biased.

    >>> leave_one_out(torch.tensor([1.0, 2.0, 6.0]))
    tensor([4.0000, 3.5000, 1.5000])
    """
    if not isinstance(cost, Tensor) or cost.is_complex():
        raise TypeError(f"cost must be a real Tensor, not {_describe(cost)}")
    if not isinstance(dim, numbers.Integral):
        raise TypeError(f"dim must be an integer, not {_describe(dim)}")
    if not -cost.dim() <= dim < cost.dim():
        raise IndexError(f"dim {dim} is out of range for a cost of shape {tuple(cost.shape)}")
    count = cost.shape[dim]
    if count < 2:
        raise ValueError(
            f"leave_one_out needs at least 2 draws along dim {dim}, "
            f"but cost has shape {tuple(cost.shape)}"
        )
    dtype = cost.dtype if cost.is_floating_point() else torch.get_default_dtype()
    share = cost.detach().to(torch.promote_types(dtype, torch.float32)) / (count - 1)
    return gathered(lambda share: _sum_of_others(share, dim), share).to(dtype)


def _sum_of_others(share: Tensor, dim: int) -> Tensor:
    """The sum before plus the sum after. `total - own` would lose the others beside a huge one."""
    count = share.shape[dim]
    zero = torch.zeros_like(share.narrow(dim, 0, 1))
    before = share.narrow(dim, 0, count - 1).cumsum(dim)
    after = share.narrow(dim, 1, count - 1).flip(dim).cumsum(dim).flip(dim)
    return torch.cat([zero, before], dim) + torch.cat([after, zero], dim)


def _describe(value: object) -> str:
    return f"a Tensor of {value.dtype}" if isinstance(value, Tensor) else type(value).__name__


def _check_log_prob(name: str, log_prob: Tensor, cost: Tensor) -> None:
    if not isinstance(log_prob, Tensor) or not log_prob.is_floating_point():
        raise TypeError(f"{name} must be a floating-point Tensor, not {_describe(log_prob)}")
    shared = min(log_prob.dim(), cost.dim())
    if log_prob.shape[:shared] != cost.shape[:shared]:
        raise ValueError(
            f"of the shapes of {name} {tuple(log_prob.shape)} and cost {tuple(cost.shape)}, one "
            "must be a prefix of the other; dimensions of size 1 don't stretch"
        )
    # A compiler, or a transform such as jvp, may differentiate a tensor that does not say so.
    if (
        torch.is_grad_enabled()
        and not log_prob.requires_grad
        and not torch.compiler.is_compiling()
        and not is_in_transform()
        and torch.autograd.forward_ad.unpack_dual(log_prob).tangent is None
    ):
        warnings.warn(
            f"{name} has no gradient, so nothing upstream of its draw will be learned. Was it "
            "detached, computed under no_grad, or made from parameters that are frozen?",
            stacklevel=3,
        )


def _aligned(tensor: Tensor, cost: Tensor) -> Tensor:
    """With as many dimensions as the cost: extra ones summed, and missing ones of size 1."""
    if tensor.dim() > cost.dim():
        return tensor.sum(tuple(range(cost.dim(), tensor.dim())))
    return tensor.reshape(tensor.shape + (1,) * (cost.dim() - tensor.dim()))


def _baseline_for(cost: Tensor, baseline: Baseline, dtype: torch.dtype) -> Tensor | float:
    if callable(baseline):
        baseline = baseline(cost.detach())
    if isinstance(baseline, numbers.Real):
        return float(baseline)
    if not isinstance(baseline, Tensor) or baseline.is_complex():
        raise TypeError(
            "baseline must be a number, a real Tensor or a callable that returns one, "
            f"not {_describe(baseline)}"
        )
    if baseline.shape != cost.shape[: baseline.dim()]:
        raise ValueError(
            f"the shape of baseline {tuple(baseline.shape)} must be a prefix of the shape of "
            f"cost {tuple(cost.shape)}"
        )
    return _aligned(baseline.detach().to(dtype), cost)
