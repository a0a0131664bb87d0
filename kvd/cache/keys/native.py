"""The hash table in C. It holds only row numbers, and compares with the key columns."""

import secrets

import numpy as np

from kvd_client.wire import AnyHashes

from ..entries import Ints
from . import _table
from .cells import cells_of
from .columns import KeyColumns

_FEWEST_SLOTS = 1024
_FULLEST = 0.6
# A client chooses its hashes, so it must not be able to tell where they go.
_SEED = secrets.randbits(64)


class NativeKeyTable:
    def __init__(self, keys: KeyColumns) -> None:
        self._keys = keys
        self._slots = np.zeros(_FEWEST_SLOTS, np.int32)
        self._count = 0

    def find(self, space: int, hashes: AnyHashes) -> Ints:
        rows = np.empty(len(hashes), np.int64)
        _table.find(self._state(), space, cells_of(hashes), rows)
        return rows

    def insert(self, rows: Ints) -> None:
        self._count += len(rows)
        if self._count > _FULLEST * len(self._slots):
            present = np.sort(self._slots[self._slots != 0]).astype(np.int64)
            self._slots = np.zeros(1 << int(self._count / _FULLEST).bit_length(), np.int32)
            _table.insert(self._state(), present)
        _table.insert(self._state(), np.ascontiguousarray(rows))

    def remove(self, rows: Ints) -> None:
        self._count -= len(rows)
        _table.remove(self._state(), np.ascontiguousarray(rows))

    def rows(self) -> list[int]:
        rows: list[int] = self._slots[self._slots != 0].tolist()
        return rows

    def digests(self, rows: Ints) -> Ints:
        digests = np.empty(len(rows), np.int64)
        _table.digest(self._state(), np.ascontiguousarray(rows), digests)
        return digests

    @staticmethod
    def are_distinct(hashes: AnyHashes) -> bool:
        return _table.are_distinct(cells_of(hashes), _SEED)

    def _state(self) -> "_table.State":
        keys = self._keys
        return self._slots, keys.space, keys.cell, keys.length, _SEED
