"""Each kernel of a device once, on small inputs, against plain torch in float64 on the CPU."""

from types import ModuleType

from torchreparam._ops.fallback import differentiate
from torchreparam._self_check import maps, rows
from torchreparam._self_check.compare import Bench, Mismatch

__all__ = ["Mismatch", "check"]


def check(kernels: ModuleType, device: str) -> None:
    """Raises `Mismatch` at the first wrong result."""
    kernels.set_fallback(differentiate)
    bench = Bench(kernels, device)
    maps.check(bench)
    rows.check(bench)
