"""Lets a task wait for particular entries that are being stored or fetched."""

import asyncio
import logging

from kvd.cache.core import BlockCache
from kvd.cache.entries import Ints, Listener, State

log = logging.getLogger(__name__)


class Arrivals(Listener):
    """A caller holds the entries that it waits for, so their rows cannot be reused meanwhile."""

    def __init__(self, cache: BlockCache, handoff_timeout: float) -> None:
        self._cache = cache
        self._handoff_timeout = handoff_timeout
        self._awaited: dict[int, asyncio.Future[None]] = {}

    def of(self, entry: int) -> asyncio.Future[None]:
        """Done when the entry is READY or dropped. Waiters share the future, so never cancel it."""
        if entry not in self._awaited:
            self._awaited[entry] = asyncio.get_running_loop().create_future()
        return self._awaited[entry]

    async def wait_for_all(self, entries: Ints) -> None:
        """Return when each is READY or dropped. Stores have `handoff_timeout` to come."""
        try:
            async with asyncio.timeout(self._handoff_timeout):
                await self._wait_while(entries, State.WRITING)
        except TimeoutError:
            log.warning(
                "the blocks of a hand-off were not stored within handoff_timeout; "
                "has its prefill engine died?"
            )
            self._cache.drop_if(entries, State.WRITING)
        await self._wait_while(entries, State.ARRIVING)

    def visible(self, entries: Ints) -> None:
        self._wake(entries)

    def dropping(self, entries: Ints) -> None:
        self._wake(entries)

    async def _wait_while(self, entries: Ints, state: int) -> None:
        while True:
            entries = entries[self._cache.states(entries) == state]
            if not len(entries):
                return
            await asyncio.shield(self.of(entries.item(-1)))

    def _wake(self, entries: Ints) -> None:
        if self._awaited:
            for entry in self._awaited.keys() & entries.tolist():
                self._awaited.pop(entry).set_result(None)
