"""One GPU's native copy loop. The source is in native/, and loop.c says how it works."""

from typing import NewType

import numpy as np
from numpy.typing import NDArray

Loop = NewType("Loop", object)
Mapping = NewType("Mapping", object)
Failure = tuple[str | None, int]
"""A function of the driver and its CUresult, or `(None, 0)`."""

MOST_BATCHES: int
KERNEL_RECTANGLES: int

def new_loop(driver: bytes, loads: bytes, stores: bytes, ended_fd: int, /) -> Loop:
    """Packed pointers: the driver's functions, and each direction's stream and MOST_BATCHES events."""

def run(loop: Loop, /) -> tuple[Failure, Failure] | None:
    """Returns None after `stop`. If the context is ruined, gives the failure and that of the recovery."""

def pause(loop: Loop, /) -> None:
    """Returns once no batch is queued. None is queued again until `resume`."""

def resume(loop: Loop, /) -> None: ...
def stop(loop: Loop, /) -> None:
    """Only when every job has ended."""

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
    """With a `kernel` of 0, the copy engines are used. `event` is `fence`, already opened."""

def fences(mapping: Mapping, /) -> list[int]:
    """The events that have been opened. Only when the mapping has no job."""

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
    """The caller keeps the mapping alive until the job has ended."""

def take_ended(loop: Loop, /) -> list[tuple[int, bool, Failure]]:
    """Each job's number, whether its fence timed out, and its failure."""

def plan_store(
    descriptors: NDArray[np.int64], max_pitch: int, chunk_bytes: int, /
) -> list[tuple[int, ...]]:
    """The copies that the copy engines would get, as descriptors. One of a single row is a 1D copy."""
