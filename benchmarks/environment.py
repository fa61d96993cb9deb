"""The environment that the timings need."""

import os
import sys

from benchmarks import THREADS

ENVIRONMENT = {
    # Keep freed memory in the heap, or page faults drown the result. glibc reads these only when
    # a process starts. Older versions ignore so high a threshold, hence the ban on mmap too.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_MMAP_MAX_": "0",
    # JAX allocates on worker threads, whose own arenas are unmapped whatever the thresholds say.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": str(THREADS),
    "MKL_NUM_THREADS": str(THREADS),
    "PJRT_NPROC": str(THREADS),  # the size of JAX's thread pool
    "JAX_PLATFORMS": "cpu",
    # No pool of compiler processes, which would still be starting while we time.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def enter() -> None:
    """Restarts Python in that environment, unless it is there already. Call it before any import of
    torch."""
    if not ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | ENVIRONMENT)
