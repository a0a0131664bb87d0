"""Chooses between the copy engines and the copy kernel."""

from .. import pool
from ..rectangles import Descriptors, size_of
from . import _loop

# Below these a copy engine is said to spend more time starting than copying. `kvd bench --device
# cuda` shows where the line really lies on a given card.
_SMALLEST_COPY = 32 << 10
_SMALLEST_ROW = 4 << 10


def suits_engines(block: Descriptors, max_pitch: int) -> bool:
    """Whether most of one block's bytes are in pieces large enough for copy engines."""
    in_large_copies = sum(
        width * rows
        for _, _, width, rows, _, _ in _loop.plan_store(block, max_pitch, pool.CHUNK_BYTES)
        if width * rows >= _SMALLEST_COPY and width >= _SMALLEST_ROW
    )
    return 2 * in_large_copies >= size_of(block)
