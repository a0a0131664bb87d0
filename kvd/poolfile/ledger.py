"""Keeps the file's records in step with the index.

A record is written after its entry is sealed, and erased before the slot is used again. So
whenever the daemon dies, each whole record describes the bytes in its slot.
"""

import logging
import secrets
from collections import Counter

import numpy as np

from ..cache.index import Index, Space, Witness
from ..cache.table import Ints
from . import records
from .file import Header, PoolFile
from .records import LENGTH, UNIT, USED, Contents, EntryRecord, NamespaceRecord

_GROWTH = 1 << 20
log = logging.getLogger(__name__)


class Ledger(Witness):
    def __init__(self, file: PoolFile, header: Header, index: Index) -> None:
        self._file = file
        self._header = header
        self._index = index
        self._names: dict[Space, tuple[int, int]] = {}  # its number, and the unit of its record
        self._erased: dict[int, list[int]] = {}  # by length in units
        self._gaps: list[tuple[int, int]] = []
        self._full = False
        self._map(max(file.size - header.records_at, UNIT))

    def read(self) -> Contents:
        return records.scan(self._area, self._header.seed)

    def take_over(self, contents: Contents | None, entries: Ints) -> None:
        """Keeps the records of the restored `entries` if they are among `contents`, and else writes them."""
        table, kept = self._index.table, entries[:0]
        if contents:
            self._names = {
                space: contents.named_by[namespace]
                for namespace, space in self._index.spaces.items()
            }
            kept = np.concatenate(
                [table.record[entries], [unit for _, unit in self._names.values()]]
            ).astype(np.int64)
        edges = np.zeros(len(self._words) + 1, np.int64)
        edges[kept] += 1
        edges[kept - (records.HEAD.size + self._words[kept, LENGTH]) // -UNIT] -= 1
        free = edges.cumsum()[:-1] == 0
        free[0] = False
        self._words[free] = 0
        self._gaps = (np.flatnonzero(np.diff(free, append=False)) + 1).reshape(-1, 2)[::-1].tolist()
        if not contents:
            table.record[entries] = 0
            self.sealed(entries)
        self.used(entries)

    def start_epoch(self, epoch: str) -> None:
        """Once every entry has been dropped."""
        self._file.write_header(self._header, epoch)

    def sealed(self, entries: Ints) -> None:
        table = self._index.table
        columns = (
            table.space,
            table.hash,
            table.offset,
            table.checksum,
            table.birth,
            table.used,
            table.note,
        )
        try:
            for entry, space, key, offset, checksum, birth, used, note in zip(
                entries.tolist(), *(column[entries].tolist() for column in columns), strict=True
            ):
                parent = table.birth.item(table.parent_of(entry))
                table.record[entry] = self._write(
                    EntryRecord(self._number(space), key, offset, checksum, birth, parent, note),
                    used,
                )
        except OSError as error:
            if not self._full:
                log.warning(
                    "%s cannot grow (%s), so some entries will not survive a restart",
                    self._file.path,
                    error,
                )
            self._full = True

    def used(self, entries: Ints) -> None:
        table = self._index.table
        self._words[table.record[entries], USED] = table.used[
            entries
        ]  # unit 0 takes those with no record

    def dropping(self, entries: Ints) -> None:
        table = self._index.table
        for unit in filter(None, table.record[entries].tolist()):
            self._erase(unit)
        table.record[entries] = 0
        for space, count in Counter(table.space[entries].tolist()).items():
            if len(space.entries) == count and space in self._names:
                self._erase(self._names.pop(space)[1])

    def _number(self, space: Space) -> int:
        if space not in self._names:
            number = secrets.randbits(63)
            self._names[space] = number, self._write(NamespaceRecord(number, space.namespace), 0)
        return self._names[space][0]

    def _write(self, record: NamespaceRecord | EntryRecord, used: int) -> int:
        data = records.encode(record, used, self._header.seed)
        unit = self._take(-(-len(data) // UNIT))
        self._area[unit * UNIT : unit * UNIT + len(data)] = data
        return unit

    def _erase(self, unit: int) -> None:
        units = records.units_of(self._words.item(unit, LENGTH))
        self._area[unit * UNIT : (unit + units) * UNIT] = bytes(units * UNIT)
        self._erased.setdefault(units, []).append(unit)

    def _take(self, units: int) -> int:
        if erased := self._erased.get(units):
            return erased.pop()
        while True:
            if not self._gaps:
                before = len(self._words)
                self._map(len(self._area) + units * UNIT + min(_GROWTH, len(self._area)))
                self._gaps.append((before, len(self._words)))
            start, end = self._gaps.pop()
            if end - start > units:
                self._gaps.append((start + units, end))
            if end - start >= units:
                return start
            self._erased.setdefault(end - start, []).append(start)

    def _map(self, nbytes: int) -> None:
        self._area = self._file.map(self._header.records_at, self._header.records_at + nbytes)
        self._words = records.words(self._area)
