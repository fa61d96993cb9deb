"""Each kernel of a device once, on small inputs, against plain torch in float64 on the CPU."""

from types import ModuleType

from torchreparam._ops.engine.fallback import differentiate
from torchreparam._runtime._backend import CORE, ROWS
from torchreparam._self_check import maps, rows
from torchreparam._self_check.compare import Bench, Mismatch

__all__ = ["Mismatch", "check"]


def check(kernels: ModuleType, part: str, device: str) -> None:
    """Raises `Mismatch` at the first wrong result of this part."""
    kernels.set_fallback(differentiate)
    bench = Bench(kernels, device)
    usual = kernels.limit_blocks(2)  # so that the kernels stride over the grid
    try:
        if part == CORE:
            maps.check_core(bench)
        elif part == ROWS:
            rows.check(bench)
        else:
            maps.check_family(bench, part)
    finally:
        kernels.limit_blocks(usual)
