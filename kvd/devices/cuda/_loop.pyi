"""One GPU's native copy loop. The source is in native/, and loop.c says how it works."""

from typing import NewType

import numpy as np
from numpy.typing import NDArray

Loop = NewType("Loop", object)
Mapping = NewType("Mapping", object)
Failure = tuple[str | None, int]
"""The name of the driver function that failed and its CUresult, or `(None, 0)` if none failed."""

MOST_BATCHES: int
KERNEL_RECTANGLES: int

def new_loop(driver: bytes, loads: bytes, stores: bytes, ended_fd: int, /) -> Loop:
    """Create a loop from arrays of packed pointers.

    `driver` has the driver's functions. `loads` and `stores` each have a stream and MOST_BATCHES
    events. The loop signals the eventfd `ended_fd` when jobs end.
    """

def run(loop: Loop, /) -> tuple[Failure, Failure] | None:
    """Run the loop until `stop`, and return None.

    If the context breaks, return the original failure and the failure of the attempt to recover.
    """

def pause(loop: Loop, /) -> None:
    """Wait until no batch is queued on the GPU, and queue none until `resume`."""

def resume(loop: Loop, /) -> None: ...
def stop(loop: Loop, /) -> None:
    """Make `run` return. Call this only after every job has ended."""

def new_mapping(
    gpu_address: int,
    pool_address: int,
    chunk_bytes: int,
    max_pitch: int,
    kernel: int,
    fence: bytes,
    event: int,
    /,
) -> Mapping:
    """Describe an engine's memory to the loop.

    A `kernel` of 0 selects the copy engines. `event` is the handle `fence`, already opened.
    """

def fences(mapping: Mapping, /) -> list[int]:
    """Return the events that have been opened. Call this only while the mapping has no job."""

def cancel(loop: Loop, mapping: Mapping, /) -> None: ...
def submit(
    loop: Loop,
    mapping: Mapping,
    number: int,
    is_store: bool,
    is_urgent: bool,
    fence: bytes,
    fence_timeout: float,
    descriptors: NDArray[np.int64],
    /,
) -> None:
    """Queue a job. The caller must keep the mapping alive until the job has ended."""

def take_ended(loop: Loop, /) -> list[tuple[int, bool, Failure]]:
    """Return each ended job's number, whether its fence timed out, and its failure."""

def plan_store(
    descriptors: NDArray[np.int64], max_pitch: int, chunk_bytes: int, /
) -> list[tuple[int, ...]]:
    """Return the copies that the copy engines would be given, as descriptors.

    A descriptor with a single row stands for a 1D copy.
    """
