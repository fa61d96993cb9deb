"""The kernels' draws as registered ops, each a pure function of a key.

Through them `torch.compile`, `torch.func` and forward AD get the kernels' own stream, while the
arithmetic around a draw stays plain torch. Programs that must run without this package (exported
or traced) draw with torch's own ops. So does compiled code for noise on a GPU, where the compiler
fuses a Philox of its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchreparam._ops.engine.generator import source
from torchreparam._ops.engine.library import can_call_kernels, define_op, library
from torchreparam._runtime import _backend

# As `Request` in csrc/ops/rows/categorical.h: the classes have shape (*batch, draws).
DRAWS_LAST = 8
_KERNELS: dict[str, Callable[..., Tensor]] = {
    "noise": lambda kernels, *given: kernels.noise(*given),
    "relative_logs": lambda kernels, *given: kernels.relative_logs(*given),
    "classes": lambda kernels, *given: kernels.classes_of_key(*given, None),
    "counts": lambda kernels, *given: kernels.counts_of_key(*given),
}


def key_for(
    like: Tensor, generator: torch.Generator | None, dims: int | None = None
) -> Tensor | None:
    """A new key, if these ops can serve a draw from the parameter `like`. A discrete draw gives
    `dims`, the most that its parameter or its result has."""
    if dims is None and not like.is_cpu and torch.compiler.is_compiling():
        return None
    if not can_call_kernels(like, _backend.CORE if dims is None else _backend.ROWS, dims or 0):
        return None
    return torch.randint(2**32, (4,), device=like.device, **source(generator))


def _op(schema: str, meta: Callable[..., Tensor]) -> Callable[..., Any]:
    """Registers a draw. The function that this decorates is its vmap rule."""
    name = schema.partition("(")[0]
    part = _backend.CORE if name in ("noise", "relative_logs") else _backend.ROWS
    define_op(f"{schema} -> Tensor", part, _KERNELS[name], meta)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # a draw is a constant
    return torch.library.register_vmap(f"torchreparam::{name}", lib=library)


def _meta_noise(key: Tensor, shape: Sequence[int], in_double: bool, kind: int) -> Tensor:
    return key.new_empty(shape, dtype=torch.float64 if in_double else torch.float32)


def _meta_logs(key: Tensor, concentration: Tensor) -> Tensor:
    return concentration.new_empty(concentration.shape)


def _meta_classes(key: Tensor, rows: Tensor, request: int, shape: Sequence[int]) -> Tensor:
    return key.new_empty(shape)


def _meta_counts(key: Tensor, rows: Tensor, is_logits: bool, totals: Tensor) -> Tensor:
    return key.new_empty((*totals.shape, rows.shape[-1]), dtype=torch.float64)


# Under vmap, randomness="different" gives each example a key, and "same" gives them all one. Any
# one key draws independent elements, so in the first case one draw serves the whole batch.


@_op("noise(Tensor key, SymInt[] shape, bool in_double, int kind)", _meta_noise)
def _batched_noise(
    _info: Any, dims: Sequence[Any], keys: Tensor, shape: Sequence[int], *rest: Any
) -> tuple[Tensor, int]:
    wider = (keys.shape[dims[0]], *shape)
    return torch.ops.torchreparam.noise(_one_of(keys, dims[0]), wider, *rest), 0


@_op("relative_logs(Tensor key, Tensor concentration)", _meta_logs)
def _batched_logs(
    info: Any, dims: Sequence[Any], key: Tensor, concentration: Tensor
) -> tuple[Tensor, int]:
    logs = torch.ops.torchreparam.relative_logs
    concentration = _batch_first(concentration, dims[1], info.batch_size)
    if dims[0] is None and len(concentration) > 0:
        return torch.stack([logs(key, each) for each in concentration]), 0
    return logs(_one_of(key, dims[0]), concentration), 0


@_op("classes(Tensor key, Tensor rows, int request, SymInt[] shape)", _meta_classes)
def _batched_classes(
    info: Any, dims: Sequence[Any], key: Tensor, rows: Tensor, request: int, shape: Sequence[int]
) -> tuple[Tensor, int]:
    classes, rows = torch.ops.torchreparam.classes, _batch_first(rows, dims[1], info.batch_size)
    if dims[0] is None and len(rows) > 0:
        return torch.stack([classes(key, each, request, shape) for each in rows]), 0
    at = 0 if request & DRAWS_LAST else len(shape) - (rows.dim() - 2)
    return classes(_one_of(key, dims[0]), rows, request, (*shape[:at], len(rows), *shape[at:])), at


@_op("counts(Tensor key, Tensor rows, bool is_logits, Tensor totals)", _meta_counts)
def _batched_counts(
    info: Any, dims: Sequence[Any], key: Tensor, rows: Tensor, is_logits: bool, totals: Tensor
) -> tuple[Tensor, int]:
    counts, rows = torch.ops.torchreparam.counts, _batch_first(rows, dims[1], info.batch_size)
    totals = _batch_first(totals, dims[3], info.batch_size)
    if dims[0] is None and len(rows) > 0:
        pairs = zip(rows, totals, strict=True)
        return torch.stack([counts(key, each, is_logits, total) for each, total in pairs]), 0
    at = totals.dim() - (rows.dim() - 1)
    return counts(_one_of(key, dims[0]), rows, is_logits, totals.movedim(0, at)), at


def _one_of(keys: Tensor, dim: int | None) -> Tensor:
    # The sum is zeros where the batch is empty.
    return keys if dim is None else keys.movedim(dim, 0)[:1].sum(0)


def _batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
