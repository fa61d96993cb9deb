"""The least that a step can cost: its bytes, or for a small one, torch's own overhead."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.steps import eager_step
from benchmarks.workload import Limit, Step


def moving(
    inputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    passes: Sequence[int] | None = None,
    constants: Sequence[Tensor] = (),
) -> Limit:
    """An add over as many bytes as forward and backward have to read and write.

    An output is written, and its upstream gradient is read. A constant is read by both. An input
    is read by both, and its gradient is written, unless `passes` gives it fewer than those three.
    """
    counted = zip(inputs, passes or [3] * len(inputs), strict=True)
    total = sum(each.nbytes * count for each, count in counted)
    total += 2 * sum(each.nbytes for each in (*upstream, *constants))

    def make() -> Step:
        a, b, result = (torch.zeros(total // (3 * torch.float32.itemsize)) for _ in range(3))
        return lambda: [torch.add(a, b, out=result)]

    return Limit(f"{total / 1e6:.1f} MB", make)


def tiny_ops(count: int) -> Limit:
    """The allocation of so many results, each by one op."""
    one = torch.zeros(1)
    return Limit(f"{count} tiny ops", lambda: lambda: [one.neg() for _ in range(count)])


def empty_nodes(inputs: Sequence[Tensor]) -> Limit:
    """An add of each pair of inputs, whose node has no arithmetic to do."""

    def forward(*held: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.add, held[::2], held[1::2]))

    upstream = [torch.ones_like(each) for each in inputs[::2]]
    return Limit(f"{len(upstream):,} × empty node", lambda: eager_step(forward, inputs, upstream))
