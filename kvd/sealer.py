"""Checksums entries off the event loop: new ones to seal them, and an earlier run's to verify them."""

import asyncio
import logging
from collections import deque

import numpy as np
from xxhash import xxh3_64_intdigest

from .cache.core import Cache
from .cache.table import Ints, State
from .counters import Counters

_BATCH_BYTES = 64 << 20
_BATCH_ENTRIES = 1024
log = logging.getLogger(__name__)


def checksums(pool: memoryview, offsets: list[int], sizes: list[int]) -> list[int]:
    return [
        xxh3_64_intdigest(pool[offset : offset + size])
        for offset, size in zip(offsets, sizes, strict=True)
    ]


class Sealer:
    def __init__(self, cache: Cache, pool: memoryview, counters: Counters) -> None:
        self.behind = 0  # new entries that wait for their checksum
        self._cache = cache
        self._pool = pool
        self._counters = counters
        self._turn = asyncio.Lock()
        self._backlog: deque[Ints] = deque()  # in order, so that a kill takes a prefix's tail
        self._background: asyncio.Task[None] | None = None

    def seal_soon(self, entries: Ints) -> None:
        if len(entries):
            self._backlog.append(entries)
            self.behind += len(entries)
            self._background = self._background or asyncio.create_task(self._work_off_backlog())

    async def catch_up(self) -> None:
        if self._background:
            await self._background

    async def settle(self, entries: Ints) -> None:
        """Afterwards each of `entries` is sealed and verified, or has been dropped."""
        for start in range(0, len(entries), _BATCH_ENTRIES):
            while len(left := self._unsettled(entries[start : start + _BATCH_ENTRIES])):
                await self.settle_some(left)

    async def settle_some(self, entries: Ints) -> None:
        """One batch, from the front. Callers take turns."""
        async with self._turn:
            table, entries = self._cache.table, self._unsettled(entries[:_BATCH_ENTRIES])
            entries = entries[: 1 + np.count_nonzero(table.size[entries].cumsum() < _BATCH_BYTES)]
            births = table.birth[entries]
            offsets, sizes = table.offset[entries].tolist(), table.size[entries].tolist()
            sums = np.array(
                await asyncio.to_thread(checksums, self._pool, offsets, sizes), np.uint64
            )
        # Sealing holds no reference, so that it never gets in a store's way. The sum of a slot
        # that was given up meanwhile is thrown away.
        same = (table.birth[entries] == births) & (table.state[entries] == State.READY)
        old = table.suspect[entries]
        self._cache.seal(entries[same & ~old], sums[same & ~old])
        table.suspect[entries[same]] = False
        if len(damaged := entries[same & old & (table.checksum[entries] != sums)]):
            self._cache.drop(damaged)
            self._counters.add("damaged_entries", len(damaged))
            log.warning("dropped %d entries of the pool file: wrong checksum", len(damaged))

    async def _work_off_backlog(self) -> None:
        while self._backlog:
            entries = np.concatenate([self._backlog.popleft() for _ in range(len(self._backlog))])
            _, firsts = np.unique(entries, return_index=True)  # a row may have been used again
            await self.settle(entries[np.sort(firsts)])
            self.behind -= len(entries)
        self._background = None

    def _unsettled(self, entries: Ints) -> Ints:
        table = self._cache.table
        waiting = ~table.sealed[entries] | table.suspect[entries]
        unsettled: Ints = entries[waiting & (table.state[entries] == State.READY)]
        return unsettled
