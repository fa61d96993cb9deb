"""The short way through a Joint whose members are all `nn.Normal`s that learn both parameters.

It makes the native call that the general way would, with a fraction of the Python for each member.
A function gives None for anything else, bad input included, and leaves that to the general way.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torchreparam._frame.arguments import FLOATS
from torchreparam._ops.engine.dispatch import kernels_for
from torchreparam._ops.engine.elementwise import Op
from torchreparam._ops.engine.generator import check_generator
from torchreparam._ops.formulas import normal as ops
from torchreparam.nn._families import Normal
from torchreparam.nn._stored import LEARNED

_SOURCES = {name: {"loc": LEARNED, name: LEARNED} for name in ("scale", "log_scale")}


def log_prob(members: Iterable[Any], values: Sequence[Any]) -> Tensor | None:
    """The total over the members."""
    found = _parameters(members)
    if found is None or set(map(type, values)) != {Tensor}:
        return None
    locs, log_scales, shapes = found
    sample_shape = values[0].shape[: max(values[0].dim() - len(shapes[0]), 0)]
    if [value.shape for value in values] != [(*sample_shape, *shape) for shape in shapes]:
        return None
    calls = [(1 << 2, (), len(shape)) for shape in shapes]
    outputs = _run(ops.log_prob, (values, locs, log_scales), calls, 0, None)
    return None if outputs is None else outputs[0]


def draw(
    members: Iterable[Any], op: Op, sample_shape: torch.Size, generator: torch.Generator | None
) -> Sequence[Tensor] | None:
    """Each member's draw, then their total log-prob if the op has one."""
    found = _parameters(members)
    if found is None:
        return None
    check_generator(generator)
    locs, log_scales, shapes = found
    calls = [(1 << 1, (*sample_shape, *shape), len(shape)) for shape in shapes]
    dims = len(sample_shape) + max(map(len, shapes))
    return _run(op, (locs, log_scales), calls, dims, generator)


def _parameters(
    members: Iterable[Any],
) -> tuple[list[Tensor], list[Tensor], list[torch.Size]] | None:
    if torch.compiler.is_compiling():
        return None
    locs, log_scales, shapes = [], [], []
    for member in members:
        if type(member) is not Normal:
            return None
        state = vars(member)  # past nn.Module's attribute hook
        held = state["_modules"]["raw"]._parameters
        name = "scale" if "scale" in held else "log_scale"
        loc, log_scale = held.get("loc"), held.get(name)
        if (
            loc is None
            or log_scale is None
            or state["_sources"] != _SOURCES[name]
            or state["_forward_hooks"]
            or state["_forward_pre_hooks"]
        ):
            return None
        shape = loc.shape
        if log_scale.shape != shape and log_scale.dim() > 0:
            return None
        locs.append(loc)
        log_scales.append(log_scale)
        shapes.append(shape)
    return locs, log_scales, shapes


def _run(
    op: Op,
    columns: Sequence[Sequence[Tensor]],
    calls: Sequence[tuple[int, Sequence[int], int]],
    dims: int,
    generator: torch.Generator | None,
) -> Sequence[Tensor] | None:
    """`columns` holds each of the op's arguments, for all the members."""
    tensors = [tensor for arguments in zip(*columns, strict=True) for tensor in arguments]
    dtype, *others = set(map(attrgetter("dtype"), tensors))
    kernels = None if others or dtype not in FLOATS else kernels_for(*tensors, dims=dims)
    # Beside a GPU's tensors, the kernels would take a member that is one number on the host.
    if kernels is None or len(set(map(attrgetter("is_cpu"), tensors))) > 1:
        return None
    return kernels.run_members(op.name, tensors, calls, dtype, generator)
