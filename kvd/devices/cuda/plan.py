"""Chooses between the copy engines and the copy kernel."""

from kvd.devices import pool
from kvd.devices.rectangles import ROWS, WIDTH, Descriptors, size_of

from . import _loop

# Below these sizes, a copy engine is said to spend more time starting a copy than running it.
# `kvd bench --device cuda` shows the real threshold on a given card.
_SMALLEST_COPY = 32 << 10
_SMALLEST_ROW = 4 << 10


def suits_engines(block: Descriptors, max_pitch: int) -> bool:
    """Tell whether at least half of a block's bytes are in pieces that suit the copy engines."""
    bytes_in_large_copies = 0
    for copy in _loop.plan_store(block, max_pitch, pool.CHUNK_BYTES):
        nbytes = copy[WIDTH] * copy[ROWS]
        if nbytes >= _SMALLEST_COPY and copy[WIDTH] >= _SMALLEST_ROW:
            bytes_in_large_copies += nbytes
    return 2 * bytes_in_large_copies >= size_of(block)
