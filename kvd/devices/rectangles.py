"""Turns a rank's layout into copy descriptors. Nothing after this file knows of ranks or layouts."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from kvd_client.layout import Layout

Descriptors = NDArray[np.int64]
"""One row a rectangle, in the columns below. Addresses are offsets into the two memories."""

SOURCE, DESTINATION, WIDTH, ROWS, SOURCE_PITCH, DESTINATION_PITCH = range(6)


class Direction(IntEnum):
    """In order of priority: a request waits for a load, and nobody for a store."""

    LOAD = 0
    STORE = 1


class Share:
    """The part of each entry that one attachment has, and where it keeps it."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.cells = 0  # a bit for each (segment, layer, head) in the share
        self.nbytes = sum(layout.layers * layout.heads * layout.head_bytes for layout in layouts)
        stores, block_strides = [], []
        first_cell = first_byte = 0
        for layout in layouts:
            for layer in range(layout.first_layer, layout.first_layer + layout.layers):
                cell = first_cell + layer * layout.total_heads + layout.first_head
                self.cells |= ((1 << layout.heads) - 1) << cell
            for rectangle in _rectangles(layout, first_byte):
                stores.append(rectangle)
                block_strides.append(layout.block_stride)
            first_cell += layout.total_layers * layout.total_heads
            first_byte += layout.total_layers * layout.total_heads * layout.head_bytes
        self.block = np.array(stores, np.int64)  # the descriptors that store block 0 at offset 0
        self._loads = self.block[
            :, [DESTINATION, SOURCE, WIDTH, ROWS, DESTINATION_PITCH, SOURCE_PITCH]
        ]
        self._block_strides = np.array(block_strides, np.int64)

    def descriptors(
        self, direction: Direction, block_ids: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> Descriptors:
        """For copies between the engine's `block_ids` and the entries at the pool offsets `slots`."""
        loading = direction is Direction.LOAD
        result = np.empty((len(slots), len(self.block), 6), np.int64)
        result[:] = self._loads if loading else self.block
        result[:, :, DESTINATION if loading else SOURCE] += block_ids[:, None] * self._block_strides
        result[:, :, SOURCE if loading else DESTINATION] += slots[:, None]
        return result.reshape(-1, 6)


def size_of(descriptors: Descriptors) -> int:
    return int(descriptors[:, WIDTH] @ descriptors[:, ROWS])


def batches(descriptors: Descriptors, nbytes: int) -> Iterator[Descriptors]:
    """Cuts a copy into pieces of about `nbytes`, between which a more urgent one can run."""
    if len(descriptors):
        step = max(1, len(descriptors) * nbytes // size_of(descriptors))
        for start in range(0, len(descriptors), step):
            yield descriptors[start : start + step]


def _rectangles(layout: Layout, first_byte: int) -> Iterator[tuple[int, ...]]:
    """The descriptors that store block 0 in a slot at offset 0: one row a layer."""
    layer_bytes = layout.total_heads * layout.head_bytes
    corner = first_byte + layout.first_layer * layer_bytes + layout.first_head * layout.head_bytes
    together = layout.heads if layout.head_stride == layout.head_bytes else 1
    for head in range(0, layout.heads if layout.layers else 0, together):
        source, destination = (
            layout.offset + head * layout.head_stride,
            corner + head * layout.head_bytes,
        )
        yield (
            source,
            destination,
            together * layout.head_bytes,
            layout.layers,
            layout.layer_stride,
            layer_bytes,
        )
