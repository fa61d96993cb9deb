"""Inputs for the self-check, and the comparison of a kernel with its formula."""

from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

Function = Callable[..., Sequence[Tensor]]


class Mismatch(Exception):
    """A kernel gave a wrong result."""


class Bench:
    """The inputs are made on the CPU from a fixed seed, so they are the same for every card."""

    def __init__(self, kernels: ModuleType, device: str) -> None:
        self.kernels = kernels
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def uniform(self, shape: Sequence[int], low: float, high: float, dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, dtype=torch.float64)
        return values.uniform_(low, high, generator=self._generator).to(dtype)

    def integers(self, shape: Sequence[int], end: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator)

    def seeded(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(1)

    def seeded_key(self) -> Tensor:
        """The key that a kernel draws from `seeded()`."""
        return torch.randint(2**32, (4,), device=self.device, generator=self.seeded())

    def compare(self, name: str, kernel: Function, formula: Function, *arguments: Tensor) -> None:
        """The outputs, and the gradient of each argument."""
        given = [each.to(self.device, copy=True).requires_grad_() for each in arguments]
        wide = [each.to(torch.float64, copy=True).requires_grad_() for each in arguments]
        found, right = kernel(*given), formula(*wide)
        upstream = [self.uniform(each.shape, -1, 1, each.dtype) for each in found]
        working = torch.promote_types(arguments[0].dtype, torch.float32)
        for ours, exact in zip(found, right, strict=True):
            require_close(name, ours, exact, working)
        for ours, exact in zip(
            _gradients(found, upstream, given), _gradients(right, upstream, wide), strict=True
        ):
            require_close(f"the gradient of {name}", ours, exact, working)


def _gradients(
    outputs: Sequence[Tensor], upstream: Sequence[Tensor], arguments: Sequence[Tensor]
) -> Sequence[Tensor]:
    used = [(y, g.to(y)) for y, g in zip(outputs, upstream, strict=True) if y.requires_grad]
    if not used:  # a discrete draw
        return [torch.zeros_like(each) for each in arguments]
    return torch.autograd.grad(
        [y for y, _ in used], arguments, [g for _, g in used], materialize_grads=True
    )


def require_close(name: str, found: Tensor, right: Tensor, working: torch.dtype) -> None:
    """One rounding to the result's dtype, and many in the working one on terms of usual size."""
    right = right.detach()
    usual = right.abs().mean() + right.abs() + 1
    limits = torch.finfo(found.dtype)
    allowed = limits.eps * right.abs() + 256 * torch.finfo(working).eps * usual
    require(name, (found.detach().cpu().double() - right).abs() <= allowed)


def require(name: str, is_right: Tensor) -> None:
    if not is_right.all():
        wrong = int((~is_right).sum())
        raise Mismatch(f"{name} is wrong in {wrong} of {is_right.numel()} elements.")
