"""Turns a rank's layout into copy descriptors.

An entry in the pool holds one block of the whole model, ordered by segment, then layer, then head.
That order does not depend on the engine, so engines with different parallelism or memory layouts
can share entries. A rank holds only some of the layers and heads: its shard.

A descriptor describes a rectangle: `ROWS` runs of `WIDTH` bytes, a fixed pitch apart on each side.
Each row is one layer. A `Shard` works out the rectangles of one block once, and a copy only adds
each block's offsets to them. The code that runs descriptors knows nothing of ranks or layouts.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvd_client.layout import Layout
from kvd_client.wire import LayerSlice

Descriptors = NDArray[np.int64]
"""An array with one rectangle in each row, in the columns below.

Sources and destinations are byte offsets into the two memories.
"""

_COLUMNS = 6
SOURCE, DESTINATION, WIDTH, ROWS, SOURCE_PITCH, DESTINATION_PITCH = range(_COLUMNS)
# Selecting the columns in this order swaps the source and the destination.
_REVERSED = [DESTINATION, SOURCE, WIDTH, ROWS, DESTINATION_PITCH, SOURCE_PITCH]


class _Rectangle(NamedTuple):
    """One descriptor, with its fields in the order of the columns."""

    source: int
    destination: int
    width: int
    rows: int
    source_pitch: int
    destination_pitch: int


class Direction(IntEnum):
    """Loads have priority, because a request waits for a load but not for a store."""

    LOAD = 0
    STORE = 1


class Shard:
    """The part of each entry that one attachment holds, and where it is in the engine's memory."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        # A cell is one head of one layer of one segment. This has a bit for each cell in the shard.
        self.cells = 0
        self.nbytes = sum(layout.layers * layout.heads * layout.head_bytes for layout in layouts)
        rectangles = []
        block_strides = []
        segment_first_cell = 0
        segment_offset = 0
        for layout in layouts:
            self.cells |= _cell_mask(layout) << segment_first_cell
            for rectangle in _rectangles(layout, segment_offset):
                rectangles.append(rectangle)
                block_strides.append(layout.block_stride)
            segment_cells = layout.total_layers * layout.total_heads
            segment_first_cell += segment_cells
            segment_offset += segment_cells * layout.head_bytes
        # These descriptors store the engine's block 0 at offset 0 of the pool.
        self.block = np.array(rectangles, np.int64)
        self._load_block = self.block[:, _REVERSED]
        self._block_strides = np.array(block_strides, np.int64)

    def descriptors(
        self, direction: Direction, block_ids: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> Descriptors:
        """Describe a copy between the engine's `block_ids` and the pool offsets `slots`."""
        engine_offsets = block_ids[:, None] * self._block_strides
        pool_offsets = slots[:, None]
        result = np.empty((len(slots), len(self.block), _COLUMNS), np.int64)
        if direction is Direction.LOAD:
            result[:] = self._load_block
            result[:, :, SOURCE] += pool_offsets
            result[:, :, DESTINATION] += engine_offsets
        else:
            result[:] = self.block
            result[:, :, SOURCE] += engine_offsets
            result[:, :, DESTINATION] += pool_offsets
        return result.reshape(-1, _COLUMNS)


def size_of(descriptors: Descriptors) -> int:
    """Return the number of bytes that the descriptors copy."""
    return int(descriptors[:, WIDTH] @ descriptors[:, ROWS])


def sliced(descriptors: Descriptors, layers: LayerSlice) -> Descriptors:
    """Return the descriptors that copy only a slice of each rectangle's rows."""
    result = descriptors.copy()
    for count in np.unique(descriptors[:, ROWS]).tolist():
        rows = layers.among(count)
        chosen = descriptors[:, ROWS] == count
        result[chosen, SOURCE] += rows.start * descriptors[chosen, SOURCE_PITCH]
        result[chosen, DESTINATION] += rows.start * descriptors[chosen, DESTINATION_PITCH]
        result[chosen, ROWS] = len(rows)
    nonempty: Descriptors = result[result[:, ROWS] > 0]
    return nonempty


def batches(descriptors: Descriptors, nbytes: int) -> Iterator[Descriptors]:
    """Split a copy into batches of about `nbytes`, so that a more urgent one can run in between."""
    if len(descriptors) == 0:
        return
    batch_length = max(1, len(descriptors) * nbytes // size_of(descriptors))
    for start in range(0, len(descriptors), batch_length):
        yield descriptors[start : start + batch_length]


def _cell_mask(layout: Layout) -> int:
    """Return a bit for each cell that the rank holds, counted from the start of its segment."""
    heads_mask = ((1 << layout.heads) - 1) << layout.first_head
    mask = 0
    for layer in range(layout.first_layer, layout.first_layer + layout.layers):
        mask |= heads_mask << (layer * layout.total_heads)
    return mask


def _rectangles(layout: Layout, segment_offset: int) -> Iterator[_Rectangle]:
    """Yield the rectangles that store one segment of block 0 in a slot at offset 0."""
    if not layout.layers:
        return
    layer_bytes = layout.total_heads * layout.head_bytes
    shard_offset = (
        segment_offset + layout.first_layer * layer_bytes + layout.first_head * layout.head_bytes
    )
    # One rectangle covers all heads if they are contiguous in the engine's memory.
    heads_are_contiguous = layout.head_stride == layout.head_bytes
    heads_per_rectangle = layout.heads if heads_are_contiguous else 1
    for head in range(0, layout.heads, heads_per_rectangle):
        yield _Rectangle(
            source=layout.offset + head * layout.head_stride,
            destination=shard_offset + head * layout.head_bytes,
            width=heads_per_rectangle * layout.head_bytes,
            rows=layout.layers,
            source_pitch=layout.layer_stride,
            destination_pitch=layer_bytes,
        )
