"""Times steps in alternating bursts, so that a machine's slow spells fall on all of them alike."""

import statistics
import time
from collections.abc import Mapping

from benchmarks.workload import Step

BURST_SECONDS = 0.05
WARM_UP_SECONDS = 0.01


def median_seconds(steps: Mapping[str, Step], seconds: float) -> dict[str, float]:
    """Each step's median time, over rounds of one burst each that go on for about `seconds`."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = list(steps)
    deadline = time.perf_counter() + seconds
    while True:
        for name in order:
            _wait_for_idle_threads()
            burst(steps[name], WARM_UP_SECONDS)  # wakes its threads and refills the caches
            times[name] += burst(steps[name], BURST_SECONDS)
        if time.perf_counter() >= deadline:
            return {name: statistics.median(times[name]) for name in steps}
        order.append(order.pop(0))


def burst(step: Step, seconds: float) -> list[float]:
    """The time of each run, over about `seconds` and at least one run."""
    times = []
    start = time.perf_counter()
    deadline = start + seconds
    while start < deadline:
        step()
        end = time.perf_counter()
        times.append(end - start)
        start = end
    return times


def _wait_for_idle_threads() -> None:
    """A thread pool spins after its last task, and would take a core from the next contender."""
    nap = 0.01  # a running thread's CPU time may be counted only at a scheduler tick
    for _ in range(30):  # Intel's OpenMP spins the longest, for 0.2 s
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return
