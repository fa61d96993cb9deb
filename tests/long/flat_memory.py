"""`make flat-memory`: a million small steps, through every kind of node, leave nothing behind."""

import contextlib
import gc
import itertools
import mmap
from pathlib import Path

import torch

import torchreparam as tr

STEPS = 10**6
# The rarest kind of step would pass this if it leaked 32 bytes, the least that malloc can.
ALLOWED = 2**20


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def growth(steps, count):
    """In bytes, once the allocators have seen each step a thousand times."""
    sizes = []
    for length in (1000 * len(steps), count):
        for step in itertools.islice(itertools.cycle(steps), length):
            step()
        sizes.append(resident_bytes())
    return sizes[1] - sizes[0]


def test_a_small_leak_is_seen():
    leaked = []
    assert growth([lambda: leaked.append(bytes(32))], STEPS // 10) > ALLOWED


def test_a_million_steps_leave_memory_flat(native):
    x, y = torch.zeros(2, 5, requires_grad=True), torch.ones(2, 5, requires_grad=True)
    joint = tr.nn.Joint([tr.Normal(x, y), tr.Normal(y, log_scale=x)])

    def with_backward(forward, **options):
        return lambda: torch.autograd.grad(forward().sum(), x, **options)

    def refused():
        with contextlib.suppress(RuntimeError):
            tr.multinomial(x)  # no mass
            raise AssertionError

    steps = [
        with_backward(lambda: tr.Normal(x, log_scale=y).rsample()),
        with_backward(lambda: tr.Normal(x, y).log_prob(y), create_graph=True),
        with_backward(lambda: tr.TanhNormal(x, y).rsample_and_log_prob()[1]),
        with_backward(lambda: joint.sample_and_log_prob()[1]),
        with_backward(lambda: tr.Categorical(logits=x).sample_and_log_prob()[1]),
        with_backward(lambda: tr.multinomial(logits=x, num_samples=2).log_prob),
        with_backward(lambda: tr.Multinomial(9, logits=x).sample_and_log_prob()[1]),
        with_backward(lambda: tr.kl_divergence(tr.Categorical(logits=x), tr.Categorical(y))),
        lambda: tr.Normal(x, y).rsample_and_log_prob(),  # a graph that is dropped unused
        refused,
    ]
    grown = growth(steps, STEPS)
    print(f"\nresident memory grew by {grown:,} bytes in {STEPS:,} steps")
    assert grown < ALLOWED
