"""Loads and stores: copies between the pool and an engine's memory.

Each takes its references at once and returns a coroutine, so that requests act in the order sent.

What must stay true:
- A copy holds its entries until the device says that it has ended, however it ends.
- A load reads only entries that are READY and verified.
- A store that ends after its deadline adds nothing, since the engine may have reused its blocks.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kvd.cache.blocks import Blocks
from kvd.cache.core import BlockCache, Reservation
from kvd.cache.entries import ABSENT, Ints, ReplicaRank, Run, State
from kvd.cache.stamps import Stamp
from kvd.devices.mapping import Mapping
from kvd.devices.rectangles import Direction, Shard, size_of, sliced
from kvd.metrics.counters import Counters
from kvd.metrics.reasons import DropReason
from kvd_client.errors import TransferFailed
from kvd_client.layout import Namespace
from kvd_client.wire import LayerSlice

from .arrivals import Arrivals
from .expiry import Expiry
from .inventory import Inventory
from .sealer import Sealer
from .tenants import ANYONE, Origin

BLOCK_IS_GONE = (
    "a block did not arrive intact and in time, has expired, or was purged; "
    "the daemon's log says why"
)


@dataclass(eq=False)
class EngineMemory:
    """One rank's KV memory for one cache group."""

    mapping: Mapping
    shard: Shard
    namespace: Namespace
    cancelled: asyncio.Future[None] = field(default_factory=asyncio.Future)

    def cancel(self) -> None:
        """Fail its copies at their next batch, and its loads that wait for blocks at once."""
        self.mapping.cancel()
        self.cancelled.set_result(None)


class EngineBlocks(NamedTuple):
    """The engine's side of a copy."""

    memory: EngineMemory
    block_ids: Ints  # or a row of page ids for each block
    fence: bytes | None
    layers: LayerSlice | None = None  # None for all
    deadline: float | None = None  # of a store, on the monotonic clock

    def is_late(self) -> bool:
        return self.deadline is not None and not time.monotonic() < self.deadline


class StoreKeys(NamedTuple):
    namespace: Namespace
    hashes: list[bytes]
    parent: bytes | None
    chained: bool
    replica: ReplicaRank
    event_metadata: Callable[[int], bytes | None] | None  # of the block at a position
    origin: Origin = ANYONE


class Stored(NamedTuple):
    stored: int
    dropped: int
    reason: DropReason | None


@dataclass(eq=False)
class Copies:
    cache: BlockCache
    inventory: Inventory
    arrivals: Arrivals
    sealer: Sealer
    expiry: Expiry
    counters: Counters
    seals: bool  # whether anything will read a checksum
    loading: set[Blocks] = field(default_factory=set)

    def load(self, run: Run, start: int, target: EngineBlocks) -> Coroutine[Any, Any, None]:
        """Load from block number `start` of the prompt."""
        held = self.cache.hold(run)  # all of it, or the part loaded would seem newer than its head
        self.loading.add(held)
        entries = run.entries[start - run.first :][: len(target.block_ids)]
        return self._load(held, entries, target)

    def store(
        self, keys: StoreKeys, source: EngineBlocks, stamp: Stamp
    ) -> Coroutine[Any, Any, Stored]:
        cells = source.memory.shard.cells
        reservation = self.cache.begin_store(
            keys.namespace,
            keys.hashes,
            self._parent_in_pool(keys),
            cells,
            chained=keys.chained,
            replica=keys.replica,
            stamp=stamp,
        )
        try:
            self._annotate(keys)
        except Exception:
            self.cache.end_store(reservation, cells, written=False)
            raise
        return self._store(reservation, source)

    async def _load(self, held: Blocks, entries: Ints, target: EngineBlocks) -> None:
        """Copy each part of the hit as soon as it is in the pool."""
        cache = self.cache
        memory = target.memory
        block_ids = target.block_ids
        try:
            while len(entries):
                memory.mapping.check()
                self.expiry.catch_up()
                states = cache.states(entries)
                if states.min() == State.DROPPED:
                    raise TransferFailed(BLOCK_IS_GONE)
                must_wait = (states != State.READY) | cache.unverified(entries)
                count = int(must_wait.argmax()) if must_wait.any() else len(entries)
                if count:
                    part = target._replace(block_ids=block_ids[:count])
                    await self._copy(Direction.LOAD, entries[:count], part)
                    entries = entries[count:]
                    block_ids = block_ids[count:]
                elif states[0] == State.READY:
                    await self.sealer.settle_some(entries)
                else:
                    events = [self.arrivals.of(entries.item(0)), memory.cancelled]
                    await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.loading.remove(held)
            held.release()

    async def _store(self, reservation: Reservation, source: EngineBlocks) -> Stored:
        memory = source.memory
        written = False
        try:
            is_awaited = bool(self.cache.pinned(reservation.entries).any())  # by a ticket
            part = source._replace(block_ids=source.block_ids[reservation.positions])
            # Even with nothing to copy, this waits for earlier stores of the same blocks.
            await self._copy(Direction.STORE, reservation.entries, part, urgent=is_awaited)
            written = not source.is_late()
        finally:
            ready = self.cache.end_store(reservation, memory.shard.cells, written=written)
        if self.seals:
            self.sealer.settle_soon(ready)
        name = memory.namespace.name
        self.counters.add("stored_blocks", len(ready), namespace=name)
        if reservation.reason:
            self.counters.add("dropped_blocks", reservation.dropped, reservation.reason, name)
        if not written:
            late = len(reservation.entries)
            self.counters.add("dropped_blocks", late, DropReason.LATE, name)
            return Stored(0, late + reservation.dropped, DropReason.LATE)
        return Stored(len(reservation.entries), reservation.dropped, reservation.reason)

    async def _copy(
        self, direction: Direction, entries: Ints, blocks: EngineBlocks, *, urgent: bool = False
    ) -> None:
        start = time.monotonic()
        shard = blocks.memory.shard
        slots = self.cache.offsets(entries)
        nbytes = 0
        for piece in shard.pieces(len(entries)):
            descriptors = shard.descriptors(direction, blocks.block_ids[piece], slots[piece])
            if blocks.layers:
                descriptors = sliced(descriptors, blocks.layers)
            await blocks.memory.mapping.copy(direction, descriptors, blocks.fence, urgent)
            nbytes += size_of(descriptors)
        self.counters.copied(direction.name.lower(), nbytes, start)

    def _parent_in_pool(self, keys: StoreKeys) -> bytes | None:
        """A lookup can reach a parent in a storage tier, so its children are no orphans."""
        if keys.parent is None or not self.inventory.storage:
            return keys.parent
        is_absent = self.cache.find(keys.namespace, [keys.parent]).item() == ABSENT
        if is_absent and self.inventory.in_storage(keys.namespace, [keys.parent]).item():
            return None
        return keys.parent

    def _annotate(self, keys: StoreKeys) -> None:
        """Entries that were there before get event metadata too, if they have none."""
        if keys.event_metadata:
            entries = self.cache.find(keys.namespace, keys.hashes)
            is_bare = np.array([not known for known in self.cache.event_metadata(entries)], bool)
            positions = np.flatnonzero((entries != ABSENT) & is_bare)
            metadata = [keys.event_metadata(position) for position in positions.tolist()]
            self.cache.annotate(entries[positions], metadata)
