"""Each kernel of a device once, on small inputs, against plain torch in float64 on the CPU."""

from types import ModuleType

from torchreparam._ops.engine.fallback import differentiate
from torchreparam._self_check import maps, rows
from torchreparam._self_check.compare import Bench, Mismatch

__all__ = ["Mismatch", "check"]


def check(kernels: ModuleType, device: str) -> None:
    """Raises `Mismatch` at the first wrong result."""
    kernels.set_fallback(differentiate)
    bench = Bench(kernels, device)
    usual = kernels.limit_blocks(2)  # so that the kernels stride over the grid
    try:
        maps.check(bench)
        rows.check(bench)
    finally:
        kernels.limit_blocks(usual)
