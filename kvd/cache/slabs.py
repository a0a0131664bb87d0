"""Cuts the pool into slots.

A slab is a run of slots of one size inside one chunk. It is carved from a gap on demand and
becomes a gap again when its last slot is given back, so models of any size share the pool.
"""

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec import Struct

from .table import Ints

_SLAB_BYTES = 64 << 20
_FEWEST_SLABS = 16
_MOST_SLOTS = 4096


class _Slab(Struct, eq=False, gc=False):
    start: int
    end: int
    size: int
    free: int  # a bit a slot. The lowest goes first, so that a store gets adjacent slots

    @property
    def slots(self) -> int:
        return (self.end - self.start) // self.size


class Slabs:
    def __init__(self, chunks: Sequence[tuple[int, int]]) -> None:
        """`chunks` are adjoining (start, end) ranges. No slot straddles two."""
        self.capacity = chunks[-1][1]
        self.largest = max(end - start for start, end in chunks)
        self.slab_bytes = min(_SLAB_BYTES, self.capacity // _FEWEST_SLABS)
        self.used = self.count = 0  # bytes and slots
        self._edges = [0, *(end for _, end in chunks)]
        self._gaps = list(chunks)
        self._too_large = math.inf  # no gap fits this size
        self._starts: list[int] = []
        self._slabs: dict[int, _Slab] = {}
        self._open: dict[int, dict[_Slab, None]] = {}  # by size, the slabs with a free slot

    def take(self, size: int) -> int | None:
        slabs = self._open.get(size)
        slab = next(reversed(slabs)) if slabs else self._carve(size)
        if slab is None:
            return None
        lowest = slab.free & -slab.free
        slab.free ^= lowest
        if not slab.free:
            self._close(slab)
        self.used += size
        self.count += 1
        return slab.start + (lowest.bit_length() - 1) * size

    def give(self, offset: int) -> None:
        position = bisect_right(self._starts, offset) - 1
        slab = self._slabs[self._starts[position]]
        slab.free |= 1 << (offset - slab.start) // slab.size
        self._open.setdefault(slab.size, {})[slab] = None
        self.used -= slab.size
        self.count -= 1
        if slab.free.bit_count() == slab.slots:
            self._close(slab)
            del self._starts[position], self._slabs[slab.start]
            self._add_gap(slab.start, slab.end)

    def adopt(self, offsets: Ints, sizes: Ints) -> None:
        """Carves slabs around the slots of an earlier run. They are sorted and apart, each within a chunk."""
        off_grid = (np.diff(sizes) != 0) | (np.diff(offsets) % sizes[:-1] != 0)
        limits = [*offsets[1:][off_grid].tolist(), self.capacity]
        self._gaps, self.used, self.count, first = [], int(sizes.sum()), len(sizes), 0
        for position, chunk_end in pairwise(self._edges):
            while first < len(offsets) and (offset := offsets.item(first)) < chunk_end:
                size = sizes.item(first)
                start = offset - (offset - position) // size % self._most_slots(size) * size
                limit = min(chunk_end, limits[bisect_right(limits, offset)])
                end = start + min((limit - start) // size, self._most_slots(size)) * size
                last = int(offsets.searchsorted(end))
                free = np.isin(
                    np.arange(start, end, size),
                    offsets[first:last],
                    assume_unique=True,
                    invert=True,
                )
                bits = int.from_bytes(np.packbits(free, bitorder="little").tobytes(), "little")
                self._add_slab(_Slab(start, end, size, bits))
                if position < start:
                    self._gaps.append((position, start))
                position, first = end, last
            if position < chunk_end:
                self._gaps.append((position, chunk_end))

    def span(self, offset: int, size: int) -> tuple[int, int]:
        """A range near `offset` that, once emptied, has room for `size` bytes if its chunk has."""
        chunk = bisect_right(self._edges, offset)
        start = max(self._edges[chunk - 1], min(offset, self._edges[chunk] - size))
        end = min(self._edges[chunk], start + size)
        first, last = self._slab_at(start), self._slab_at(end - 1)
        return first.start if first else start, last.end if last else end

    def check_integrity(self, slots: Sequence[tuple[int, int]]) -> None:
        """`slots` are the (offset, size) pairs in use. With the free slots and gaps they tile the pool."""
        free = [
            (slab.start + slot * slab.size, slab.size)
            for slab in self._slabs.values()
            for slot in range(slab.slots)
            if slab.free >> slot & 1
        ]
        position = 0
        for offset, size in sorted(
            [*slots, *free, *((start, end - start) for start, end in self._gaps)]
        ):
            assert offset == position
            position += size
            assert position <= self._edges[bisect_right(self._edges, offset)]
        assert position == self.capacity
        assert self.used == sum(size for _, size in slots)

    def _slab_at(self, offset: int) -> _Slab | None:
        position = bisect_right(self._starts, offset)
        slab = self._slabs[self._starts[position - 1]] if position else None
        return slab if slab and offset < slab.end else None

    def _carve(self, size: int) -> _Slab | None:
        if size >= self._too_large:
            return None
        for position, (start, gap_end) in enumerate(self._gaps):
            slots = min((gap_end - start) // size, self._most_slots(size))
            if slots:
                end = start + slots * size
                self._gaps[position : position + 1] = [(end, gap_end)] if end < gap_end else []
                return self._add_slab(_Slab(start, end, size, (1 << slots) - 1))
        self._too_large = size
        return None

    def _most_slots(self, size: int) -> int:
        return min(max(1, self.slab_bytes // size), _MOST_SLOTS)

    def _add_slab(self, slab: _Slab) -> _Slab:
        self._slabs[slab.start] = slab
        insort(self._starts, slab.start)
        if slab.free:
            self._open.setdefault(slab.size, {})[slab] = None
        return slab

    def _close(self, slab: _Slab) -> None:
        del self._open[slab.size][slab]
        if not self._open[slab.size]:
            del self._open[slab.size]

    def _add_gap(self, start: int, end: int) -> None:
        gaps = self._gaps
        position = bisect_left(gaps, (start, end))
        if position < len(gaps) and gaps[position][0] == end and end not in self._edges:
            end = gaps.pop(position)[1]
        if position and gaps[position - 1][1] == start and start not in self._edges:
            position -= 1
            start = gaps.pop(position)[0]
        gaps.insert(position, (start, end))
        self._too_large = math.inf
