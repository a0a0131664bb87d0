"""Per-entry data, in flat arrays that the garbage collector never walks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

ABSENT = 0
"""The row that stands for no entry. It stays FREE, so an array of entries needs no mask."""


class State:
    """Plain integers: numpy takes microseconds to compare with an enum."""

    FREE = 0
    DROPPED = 1  # out of the index; the slot is freed with the last reference
    WRITING = 2  # some cells are unwritten
    ARRIVING = 3  # pinned by a peer and on its way: it counts as a hit
    READY = 4


class Table:
    """Growing replaces the arrays, so keep none of them across `add`."""

    def __init__(self) -> None:
        self.state = np.zeros(1, np.int8)
        self.offset = np.zeros(1, np.int64)
        self.size = np.zeros(1, np.int64)
        self.refs = np.zeros(1, np.int32)  # pins and running copies
        self.pins = np.zeros(1, np.int32)
        self.lent = np.zeros(1, np.int32)  # those of the pins that are for peers
        self.birth = np.zeros(1, np.int64)  # tells apart the entries that have had one row
        self.parent = np.zeros(1, np.int64)
        self.children = np.zeros(1, np.int32)
        self.used = np.zeros(1, np.int64)  # when, on a clock that counts uses
        self.used_at = np.zeros(1, np.int64)  # the same, on a clock that counts lookups
        self.kind = np.zeros(1, np.int8)  # how often its key has come back
        self.tag = np.zeros(1, np.int64)  # a hash of its whole key
        self.on_disk = np.zeros(
            1, np.int64
        )  # its segment's number; 0 for none, and negative while queued
        self.sealed = np.zeros(1, np.bool_)
        self.suspect = np.zeros(
            1, np.bool_
        )  # from an earlier run, and not yet compared with its checksum
        self.checksum = np.zeros(1, np.uint64)
        self.record = np.zeros(1, np.int64)  # its place in the pool file; 0 for none
        self.hash: NDArray[Any] = np.zeros(1, object)
        self.space: NDArray[Any] = np.zeros(1, object)
        self.note: NDArray[Any] = np.zeros(1, object)  # bytes for KV events, or None
        self._spare = np.zeros(1, np.int64)  # a stack of free rows
        self._spares = 0
        self._births = 0

    def add(self, count: int) -> Ints:
        if count > self._spares:
            self._grow(count)
        self._spares -= count
        rows = self._spare[self._spares : self._spares + count][::-1].copy()
        self.birth[rows] = np.arange(self._births + 1, self._births + 1 + count)
        self.children[rows] = self.kind[rows] = self.on_disk[rows] = 0
        self.sealed[rows] = self.suspect[rows] = False
        self._births += count
        return rows

    def add_born(self, births: Ints) -> Ints:
        """Rows for the entries of an earlier run, before any other."""
        rows = self.add(len(births))
        self.birth[rows] = births
        self._births = int(births.max(initial=0))
        return rows

    def remove(self, rows: Ints) -> None:
        self.state[rows] = State.FREE
        self._spare[self._spares : self._spares + len(rows)] = rows
        self._spares += len(rows)

    def parent_of(self, row: int) -> int:
        """A parent is older than its child: a younger entry in its row is a stranger."""
        parent: int = self.parent.item(row)
        alive = self.state.item(parent) > State.DROPPED
        return parent if alive and self.birth.item(parent) < self.birth.item(row) else ABSENT

    def parents_of(self, rows: Ints) -> Ints:
        parents = self.parent[rows]
        return parents * (
            (self.state[parents] > State.DROPPED) & (self.birth[parents] < self.birth[rows])
        )

    def _grow(self, count: int) -> None:
        old = len(self.state)
        extra = max(count, old // 4)
        for name, column in list(vars(self).items()):
            if isinstance(column, np.ndarray):
                setattr(self, name, np.concatenate([column, np.zeros(extra, column.dtype)]))
        self._spare[self._spares : self._spares + extra] = np.arange(old + extra - 1, old - 1, -1)
        self._spares += extra
