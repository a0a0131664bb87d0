"""The threads that work on the bytes of transfers, in calls that release the GIL."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

# One thread verifies about 10 GB/s, and a node may have several adapters of 50.
_MOST_THREADS = 16


@functools.cache
def byte_threads() -> ThreadPoolExecutor:
    """A thread is started only when the others are busy."""
    count = min(_MOST_THREADS, len(os.sched_getaffinity(0)))
    return ThreadPoolExecutor(count, "kvd-bytes")
