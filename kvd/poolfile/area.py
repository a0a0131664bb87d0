"""The part of the pool file that holds the records, and which of its units are free.

A record takes the place of an erased one of the same length if there is one. Otherwise it is cut
from a gap, and the file grows when no gap is left.

What must stay true:
- A free unit is all zeros, so that the reader can tell it from a damaged record.
- Unit 0 is never given out, so 0 can stand for no record.
"""

from typing import NamedTuple

import numpy as np

from kvd.cache.entries import Ints

from . import records
from .file import Header, PoolFile
from .records import LENGTH, UNIT, USED, Record
from .scan import Contents, scan

NO_RECORD = 0
_MOST_GROWTH = 1 << 20  # bytes at a time


class _Gap(NamedTuple):
    start: int
    end: int


class RecordArea:
    def __init__(self, file: PoolFile, header: Header) -> None:
        """No unit of an earlier run is free until `keep_only` has been called."""
        self.header = header
        self._file = file
        self._erased: dict[int, list[int]] = {}  # first units, by length in units
        self._gaps: list[_Gap] = []  # the last is used first
        self._map(max(file.size - header.records_at, UNIT))

    def scan(self) -> Contents:
        return scan(self._bytes, self.header.seed)

    def keep_only(self, units: Ints) -> None:
        """Erase everything but the records that start at these units."""
        lengths = records.units_of(self._words[units, LENGTH])
        is_free = ~records.covered(units, units + lengths, len(self._words))
        is_free[NO_RECORD] = False
        self._words[is_free] = 0
        edges = np.flatnonzero(np.diff(is_free, prepend=False, append=False)).tolist()
        self._gaps = [_Gap(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
        self._gaps.reverse()

    def write(self, record: Record, last_use: int) -> int:
        """Return the record's first unit. Raise OSError if the file must grow and cannot."""
        data = records.encode(record, last_use, self.header.seed)
        unit = self._take(records.units_of(len(data) - records.HEAD.size))
        self._bytes[unit * UNIT : unit * UNIT + len(data)] = data
        return unit

    def erase(self, unit: int) -> None:
        length = records.units_of(self._words.item(unit, LENGTH))
        self._bytes[unit * UNIT : (unit + length) * UNIT] = bytes(length * UNIT)
        self._erased.setdefault(length, []).append(unit)

    def set_last_uses(self, units: Ints, last_uses: Ints) -> None:
        """`NO_RECORD` may be among the units, since nothing reads what is written there."""
        self._words[units, USED] = last_uses

    def _take(self, length: int) -> int:
        erased = self._erased.get(length)
        if erased:
            return erased.pop()
        while True:
            if not self._gaps:
                self._grow(length)
            start, end = self._gaps.pop()
            if end - start > length:
                self._gaps.append(_Gap(start + length, end))
            if end - start >= length:
                return start
            self._erased.setdefault(end - start, []).append(start)

    def _grow(self, least_units: int) -> None:
        old_units = len(self._words)
        old_bytes = len(self._bytes)
        self._map(old_bytes + least_units * UNIT + min(_MOST_GROWTH, old_bytes))
        self._gaps.append(_Gap(old_units, len(self._words)))

    def _map(self, nbytes: int) -> None:
        start = self.header.records_at
        self._bytes = self._file.map(start, start + nbytes)
        self._words = records.words(self._bytes)
