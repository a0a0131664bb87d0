"""Turns a rank's layout into copy descriptors.

An entry in the pool holds one block of the whole model, ordered by segment, then layer, then head.
That order does not depend on the engine, so engines with different parallelism or memory layouts
can share entries. A rank holds only some of the layers and heads: its shard.

A descriptor describes a rectangle: `ROWS` runs of `WIDTH` bytes, a fixed pitch apart on each side.
Each row is one layer. A `Shard` works out the rectangles of one block once, and a copy only adds
each block's offsets to them. The code that runs descriptors knows nothing of ranks or layouts.

Two things cut a block into more rectangles. Layers in allocations of their own share a rectangle
only while they are evenly spaced. And if a block consists of several pages, each run of adjacent
pages has rectangles of its own.
"""

import itertools
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvd_client.layout import Layout, as_blocks
from kvd_client.wire import NO_PAGE, LayerSlice

Descriptors = NDArray[np.int64]
"""An array with one rectangle in each row, in the columns below.

Sources and destinations are byte offsets into the two memories.
"""

_COLUMNS = 6
_PIECE_RECTANGLES = 1 << 15  # The most that the event loop describes in one turn.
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


class _LayerRun(NamedTuple):
    """Layers that are evenly spaced in the engine's memory."""

    first: int
    length: int
    offset: int
    pitch: int


class Direction(IntEnum):
    """Loads have priority, because a request waits for a load but not for a store."""

    LOAD = 0
    STORE = 1


class Shard:
    """The part of each entry that one attachment holds, and where it is in the engine's memory."""

    def __init__(
        self, layouts: Sequence[Layout], pages_per_block: int = 1, layer_offsets: Sequence[int] = ()
    ) -> None:
        """`layer_offsets` has the start of each layer of each layout, in place of their strides."""
        self.pages_per_block = pages_per_block
        self.has_placed_layers = bool(layer_offsets)
        self._layouts = tuple(layouts)
        layouts = as_blocks(self._layouts, pages_per_block)
        offsets = iter(layer_offsets)
        # A cell is one head of one layer of one segment. This has a bit for each cell in the shard.
        self.cells = 0
        self.nbytes = sum(layout.layers * layout.heads * layout.head_bytes for layout in layouts)
        rectangles = []
        page_strides = []
        segment_first_cell = 0
        segment_offset = 0
        for layout in layouts:
            self.cells |= _cell_mask(layout) << segment_first_cell
            own_offsets = list(itertools.islice(offsets, layout.layers))
            for layers in _layer_runs(layout, own_offsets):
                for rectangle in _rectangles(layout, layers, segment_offset):
                    rectangles.append(rectangle)
                    page_strides.append(layout.block_stride // pages_per_block)
            segment_cells = layout.total_layers * layout.total_heads
            segment_first_cell += segment_cells
            segment_offset += segment_cells * layout.head_bytes
        # These descriptors store the engine's block 0 at offset 0 of the pool.
        self.block = np.array(rectangles, np.int64)
        self._load_block = self.block[:, _REVERSED]
        self._page_strides = np.array(page_strides, np.int64)

    def placed(self, layer_offsets: Sequence[int]) -> "Shard":
        """The same shard, in memory whose layers start at these offsets."""
        return Shard(self._layouts, self.pages_per_block, layer_offsets) if layer_offsets else self

    def pieces(self, blocks: int) -> list[slice]:
        """Cut a copy into pieces, each of which is quick to describe even if it is scattered."""
        if not self.has_placed_layers:
            return [slice(None)]
        step = max(1, _PIECE_RECTANGLES // (len(self.block) * self.pages_per_block))
        return [slice(start, start + step) for start in range(0, max(1, blocks), step)]

    def descriptors(
        self, direction: Direction, block_ids: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> Descriptors:
        """Describe a copy between the engine's `block_ids` and the pool offsets `slots`.

        If a block has several pages, `block_ids` has a row of page ids for each block.
        """
        if self.pages_per_block == 1:
            return self._describe(direction, block_ids, slots[:, None]).reshape(-1, _COLUMNS)
        firsts, lengths = _page_runs(block_ids)
        pages = firsts % self.pages_per_block
        pool_offsets = pages[:, None] * self._page_strides
        pool_offsets += slots[firsts // self.pages_per_block, None]
        result = self._describe(direction, block_ids.ravel()[firsts], pool_offsets)
        result[:, :, WIDTH] = lengths[:, None] * self._page_strides
        return result.reshape(-1, _COLUMNS)

    def _describe(
        self, direction: Direction, page_ids: NDArray[np.int64], pool_offsets: NDArray[np.int64]
    ) -> Descriptors:
        """Return the rectangles of a block that starts at each of the pages, in a row for each."""
        engine_offsets = page_ids[:, None] * self._page_strides
        result = np.empty((len(page_ids), len(self.block), _COLUMNS), np.int64)
        if direction is Direction.LOAD:
            result[:] = self._load_block
            result[:, :, SOURCE] += pool_offsets
            result[:, :, DESTINATION] += engine_offsets
        else:
            result[:] = self.block
            result[:, :, SOURCE] += engine_offsets
            result[:, :, DESTINATION] += pool_offsets
        return result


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


def _page_runs(page_ids: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each run of adjacent pages within a block starts, and its length."""
    is_first = np.ones(page_ids.shape, bool)
    before = page_ids[:, :-1]
    is_first[:, 1:] = (page_ids[:, 1:] != before + 1) | (before == NO_PAGE)
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=page_ids.size)
    is_wanted = page_ids.ravel()[firsts] != NO_PAGE
    return firsts[is_wanted], lengths[is_wanted]


def _layer_runs(layout: Layout, offsets: Sequence[int]) -> Iterator[_LayerRun]:
    if not offsets and layout.layers:
        yield _LayerRun(0, layout.layers, 0, layout.layer_stride)
    first = 0
    while first < len(offsets):
        gaps = [after - before for before, after in itertools.pairwise(offsets[first:])]
        pitch = max([layout.block_stride, *gaps[:1]])  # A pitch cannot be negative.
        count = 1
        while count <= len(gaps) and gaps[count - 1] == pitch:
            count += 1
        yield _LayerRun(first, count, offsets[first], pitch)
        first += count


def _rectangles(layout: Layout, layers: _LayerRun, segment_offset: int) -> Iterator[_Rectangle]:
    """Yield the rectangles that store these layers of block 0 in a slot at offset 0."""
    layer_bytes = layout.total_heads * layout.head_bytes
    first_layer = layout.first_layer + layers.first
    shard_offset = (
        segment_offset + first_layer * layer_bytes + layout.first_head * layout.head_bytes
    )
    # One rectangle covers all heads if they are contiguous in the engine's memory.
    heads_are_contiguous = layout.head_stride == layout.head_bytes
    heads_per_rectangle = layout.heads if heads_are_contiguous else 1
    for head in range(0, layout.heads, heads_per_rectangle):
        yield _Rectangle(
            source=layers.offset + layout.offset + head * layout.head_stride,
            destination=shard_offset + head * layout.head_bytes,
            width=heads_per_rectangle * layout.head_bytes,
            rows=layers.length,
            source_pitch=layers.pitch,
            destination_pitch=layer_bytes,
        )
