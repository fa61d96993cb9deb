"""What a block of code allocates on the CPU."""

import contextlib
import itertools

from torch.profiler import ProfilerActivity, profile


@contextlib.contextmanager
def allocations():
    """Gives a list, which afterwards holds the size of each allocation, and minus that of each
    release."""
    sizes = []
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield sizes
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    sizes += [each.nbytes() for each in events if each.name() == "[memory]"]


def peak(sizes):
    return max(itertools.accumulate(sizes, initial=0))
