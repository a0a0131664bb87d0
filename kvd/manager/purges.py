"""Removes the entries of a namespace name, or of all, from the pool and the storage tiers.

A purge takes many turns of the event loop, during which the pool and a tier could refill each
other. So lookups and peers find nothing under that name until both have forgotten it. Only then are
the tiers' files erased, which can take long. A store during the purge may be purged too, and a
hand-off, which reads no storage tier, goes on until its entries are dropped.
"""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from typing import Any

from kvd.cache.core import BlockCache
from kvd_client.wire import Want

from .tier import StorageTier

log = logging.getLogger(__name__)


class Purges:
    def __init__(self, cache: BlockCache, storage: list[StorageTier]) -> None:
        self._cache = cache
        self._storage = storage
        self._names: list[str | None] = []  # that are being forgotten; None stands for all

    def cover(self, wants: Sequence[Want]) -> bool:
        if not self._names:
            return False
        return None in self._names or any(want.namespace.name in self._names for want in wants)

    def start(self, name: str | None) -> Coroutine[Any, Any, int]:
        self._names.append(name)
        return self._purge(name)

    def forget_everything(self) -> None:
        self._cache.drop(self._cache.all_entries())
        for tier in self._storage:
            for _ in tier.forget(None):
                pass

    async def _purge(self, name: str | None) -> int:
        """The pool goes first, or it would write its entries to the tiers again."""
        try:
            counts = [await self._forget_in_pool(name)]
            counts += [await self._forget_in(tier, name) for tier in self._storage]
        finally:
            self._names.remove(name)
        for tier in self._storage:
            await tier.erase(name)
        log.info("purged %d entries", max(counts))
        return max(counts)

    async def _forget_in_pool(self, name: str | None) -> int:
        count = 0
        for entries in self._cache.in_turns(name):
            self._cache.drop(entries)
            count += len(entries)
            await asyncio.sleep(0)
        return count

    async def _forget_in(self, tier: StorageTier, name: str | None) -> int:
        count = 0
        for forgotten in tier.forget(name):
            count += forgotten
            await asyncio.sleep(0)
        return count
