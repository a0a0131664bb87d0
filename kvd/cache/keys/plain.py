"""The hash table as a dictionary, for an installation that had no C compiler."""

import numpy as np
from xxhash import xxh3_64_intdigest

from kvd_client.wire import AnyHashes

from ..entries import ABSENT, Ints
from .columns import KeyColumns


class PlainKeyTable:
    def __init__(self, keys: KeyColumns) -> None:
        self._keys = keys
        self._rows: dict[bytes, int] = {}  # Unlike tuples, bytes cost the collector nothing.

    def find(self, space: int, hashes: AnyHashes) -> Ints:
        prefix = space.to_bytes(4)
        rows = [self._rows.get(prefix + block_hash, ABSENT) for block_hash in hashes]
        return np.array(rows, np.int64)

    def insert(self, rows: Ints) -> None:
        self._rows.update(zip(self._keys_of(rows), rows.tolist(), strict=True))

    def remove(self, rows: Ints) -> None:
        for key in self._keys_of(rows):
            del self._rows[key]

    def rows(self) -> list[int]:
        return list(self._rows.values())

    def digests(self, rows: Ints) -> Ints:
        digests = [xxh3_64_intdigest(block_hash) >> 1 for block_hash in self._keys.hashes(rows)]
        return np.array(digests, np.int64)

    @staticmethod
    def are_distinct(hashes: AnyHashes) -> bool:
        return len(set(hashes)) == len(hashes)

    def _keys_of(self, rows: Ints) -> list[bytes]:
        spaces = self._keys.space[rows].tolist()
        hashes = self._keys.hashes(rows)
        return [
            space.to_bytes(4) + block_hash for space, block_hash in zip(spaces, hashes, strict=True)
        ]
