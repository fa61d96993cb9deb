"""The workloads of `torchreparam.nn`."""

import torch
from torch import Tensor

import torchreparam as tr
from benchmarks.least import empty_nodes
from benchmarks.normal import reverse_kl_contest
from benchmarks.steps import eager_step
from benchmarks.workload import Contest, Workload


def many(count: int = 200) -> Contest:
    """The log-likelihood of 16 rows under 200 Normals of 8 to 57 elements, as people write it."""
    sizes = [8 + index % 50 for index in range(count)]
    joint = tr.nn.Joint([tr.nn.Normal(torch.randn(n), torch.rand(n) + 0.5) for n in sizes])
    data = [torch.randn(16, n) for n in sizes]
    inputs: list[Tensor] = list(joint.parameters())  # each member's loc, then the log of its scale
    upstream = [torch.randn(16)]

    def ours(*_held_by_the_joint: Tensor) -> tuple[Tensor]:
        return (joint.log_prob(data),)

    def in_torch(*raw: Tensor) -> tuple[Tensor]:
        total = torch.zeros_like(upstream[0])
        for loc, log_scale, rows in zip(raw[::2], raw[1::2], data, strict=True):
            normal = torch.distributions.Normal(loc, log_scale.exp(), validate_args=True)
            total = total + normal.log_prob(rows).sum(-1)
        return (total,)

    peers = {"eager": lambda: eager_step(in_torch, inputs, upstream)}
    limit = empty_nodes(inputs)
    return Contest(eager_step(ours, inputs, upstream), peers, limit, draws_noise=False)


def many_2000() -> Contest:
    """The same with ten times the members, to show that time is linear in their number."""
    return many(2000)


def small_step_module() -> Contest:
    """`small_step` through `nn.Normal`."""
    fit = tr.nn.Normal(0.0, 1.0)
    return reverse_kl_contest(fit, list(fit.parameters()))


WORKLOADS = [
    # It is to take at most 15% longer than small_step, whose floor and target these follow.
    Workload(small_step_module, floor=2.2, target=3.9),
    Workload(many, floor=8, target=18),
    Workload(many_2000, floor=8, target=18),
]
