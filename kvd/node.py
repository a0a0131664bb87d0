"""What the parts of one daemon share."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

import zmq

from .cache.core import Cache
from .cache.table import Ints, State
from .clocks import Ages, Lag
from .counters import Counters
from .devices.pool import Pool
from .identities import Identities
from .sealer import Sealer
from .settings import Settings
from .tickets import Tickets

if TYPE_CHECKING:
    from .disk.tier import Disk

_MOST_SOCKETS = 1 << 15  # three a peer
log = logging.getLogger(__name__)


class Node:
    def __init__(self, settings: Settings, pool: Pool, cache: Cache, counters: Counters) -> None:
        self.settings = settings
        self.boot = secrets.randbits(53) or 1  # exact in JSON too
        self.pool = pool
        self.cache = cache
        self.sealer = Sealer(cache, pool.view, counters)
        self.counters = counters
        self.lag = Lag(counters)
        cache.witnesses.append(Ages(cache.table, counters))
        self.paused = self.draining = False
        self.grace_ends = 0.0
        self.tickets = Tickets(cache, counters, settings.ticket_timeout, self.announce)
        self.disk: Disk | None = None
        self.identities = Identities()
        self.zmq: zmq.Context[Any] = zmq.Context()
        self.zmq.max_sockets = _MOST_SOCKETS
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> None:
        """Tasks are never cancelled: each must see its copy end before it gives up its slots."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def news(self) -> None:
        """Returns when an entry has arrived or been dropped, or a job has ended or been cancelled."""
        await self._news.wait()

    def announce(self) -> None:
        self._news.set()
        self._news.clear()

    async def wait_for_stores(self, entries: Ints) -> None:
        """The caller holds `entries`. Those still unwritten at the deadline are dropped, which fails their loads."""
        table = self.cache.table
        try:
            async with asyncio.timeout(self.settings.handoff_timeout):
                while (table.state[entries] == State.WRITING).any():
                    await self.news()
        except TimeoutError:
            log.warning(
                "the blocks of a hand-off were not stored within handoff_timeout; has its prefill engine died?"
            )
            self.cache.drop_if(entries, State.WRITING)
            self.announce()
