"""Loads and stores. A request that is refused has changed nothing."""

import itertools
import time

import numpy as np

from kvd_client import wire
from kvd_client.errors import BadRequest, HitExpired, TransferFailed, Unavailable

from ..answers import Answer, require_distinct
from ..cache.core import Reservation, Run
from ..cache.table import Ints, State
from ..devices.rectangles import Direction
from ..events import notes
from ..leases import Lease, Leases
from ..node import Node
from .session import Attachment


class Copies:
    def __init__(self, node: Node, hits: Leases) -> None:
        self._node = node
        self._hits = hits
        self._loads: set[int] = set()
        self._numbers = itertools.count()

    async def wait_for_loads(self) -> None:
        """For those under way now."""
        loads = set(self._loads)
        while loads & self._loads:
            await self._node.news()

    def load(self, attachment: Attachment, request: wire.Load) -> Answer:
        if request.boot != self._node.boot:
            raise HitExpired(
                "the hit came from another daemon, or from before a restart; look it up again"
            )
        block_ids = _checked_block_ids(attachment, request)
        require_distinct(request.block_ids, "the block ids of a load")
        try:
            lease = self._hits.get(request.hit)
        except HitExpired:
            if not request.block_ids:  # a miss has no lease
                return wire.Done()
            raise
        run = _run_of(lease, attachment)
        start, end = request.start - run.first, request.start - run.first + len(block_ids)
        if start < 0 or end > len(run.entries):
            raise BadRequest(
                f"{len(block_ids)} blocks from start={request.start} lie outside the hit, which has "
                f"{len(run.entries)} from {run.first}; give one block id for each block to load"
            )
        if self._node.paused:
            raise TransferFailed("the daemon is paused; `kvd resume` ends that")
        self._begin(attachment, len(run.entries))
        self._node.cache.hold(
            run.entries
        )  # all of them, or the part loaded would count as newer than its head
        lease.readers -= 1
        if not lease.readers:
            self._hits.release(request.hit)
        self._loads.add(number := next(self._numbers))
        return self._load(
            number, attachment, run.entries[start:end], block_ids, run.entries, request.fence
        )

    def store(self, attachment: Attachment, request: wire.Store) -> Answer:
        if request.boot not in (None, self._node.boot):
            raise Unavailable("the store was planned for another daemon, or before a restart")
        block_ids, namespace = _checked_block_ids(attachment, request), attachment.namespace
        if len(request.hashes) != len(block_ids):
            raise BadRequest(
                f"{len(request.hashes)} hashes but {len(block_ids)} block ids; give one of each a block"
            )
        if (
            request.tokens is not None
            and len(request.tokens) != len(block_ids) * namespace.block_tokens
        ):
            raise BadRequest(
                f"{len(request.tokens)} tokens; give {namespace.block_tokens} for each block"
            )
        if request.extra_keys is not None and len(request.extra_keys) != len(block_ids):
            raise BadRequest(
                f"{len(request.extra_keys)} extra_keys; give one for each block, or None for it"
            )
        require_distinct(
            [request.parent, *request.hashes], "the hashes of a store, and their parent,"
        )
        if request.turn >= request.turns:
            raise BadRequest(f"turn {request.turn} is not one of {request.turns}; count from 0")
        if self._node.paused:
            self._node.counters.add("dropped_blocks", len(block_ids), "paused", namespace.name)
            return wire.Stored(0, 0, len(block_ids), "paused")
        self._begin(attachment, len(block_ids))
        reservation = self._node.cache.begin_store(
            namespace.salted(request.salt),
            request.hashes,
            request.parent,
            attachment.share.cells,
            chained=request.chained,
            turn=(request.turn, request.turns),
        )
        if request.tokens:
            self._annotate(attachment, request)
        return self._store(attachment, reservation, block_ids, request.fence)

    def _annotate(self, attachment: Attachment, request: wire.Store) -> None:
        cache, namespace = self._node.cache, attachment.namespace.salted(request.salt)
        entries = cache.find(namespace, request.hashes)
        bare = np.flatnonzero(entries.astype(bool) & ~cache.table.note[entries].astype(bool))
        model, size = attachment.engine.label, namespace.block_tokens
        cache.annotate(
            entries[bare],
            [notes.encode(request, position, model, size) for position in bare.tolist()],
        )

    async def _load(
        self,
        number: int,
        attachment: Attachment,
        entries: Ints,
        block_ids: Ints,
        held: Ints,
        fence: bytes | None,
    ) -> wire.Done:
        """Copies each part of the hit as soon as it is in the pool."""
        cache = self._node.cache
        try:
            while len(entries):
                states = cache.table.state[entries]
                attachment.mapping.check()
                if states.min() == State.DROPPED:
                    raise TransferFailed(
                        "a block did not arrive intact and in time, or was purged; the daemon's log says why"
                    )
                waiting = (states != State.READY) | cache.table.suspect[entries]
                if count := int(waiting.argmax()) if waiting.any() else len(entries):
                    await self._copy(
                        attachment, Direction.LOAD, entries[:count], block_ids[:count], fence
                    )
                    entries, block_ids = entries[count:], block_ids[count:]
                elif states[0] == State.READY:
                    await self._node.sealer.settle_some(entries)
                else:
                    await self._node.news()
        finally:
            self._loads.remove(number)
            cache.release(held)
            self._end(attachment, len(held))
        return wire.Done()

    async def _store(
        self, attachment: Attachment, reservation: Reservation, block_ids: Ints, fence: bytes | None
    ) -> wire.Stored:
        node, written = self._node, False
        awaited = bool(node.cache.table.pins[reservation.entries].any())  # by a ticket
        try:
            # Even with nothing to copy, this waits for earlier stores, which may have the same blocks.
            sources = block_ids[reservation.positions]
            await self._copy(
                attachment, Direction.STORE, reservation.entries, sources, fence, urgent=awaited
            )
            written = True
        finally:
            ready = node.cache.end_store(reservation, attachment.share.cells, written=written)
            self._end(attachment, len(block_ids))
            if node.cache.table.refs[reservation.entries].any():  # a hand-off may be waiting
                node.announce()
        if (
            node.settings.listen or node.settings.pool_file or node.disk
        ):  # else nothing reads a checksum
            node.sealer.seal_soon(ready)
        node.counters.add("stored_blocks", len(ready), "", attachment.namespace.name)
        node.counters.add(
            "dropped_blocks", reservation.dropped, reservation.reason, attachment.namespace.name
        )
        stored, dropped = len(reservation.entries), reservation.dropped
        return wire.Stored(stored, len(block_ids) - stored - dropped, dropped, reservation.reason)

    async def _copy(
        self,
        attachment: Attachment,
        direction: Direction,
        entries: Ints,
        block_ids: Ints,
        fence: bytes | None,
        *,
        urgent: bool = False,
    ) -> None:
        slots, start = self._node.cache.table.offset[entries], time.monotonic()
        await attachment.mapping.copy(
            direction, attachment.share.descriptors(direction, block_ids, slots), fence, urgent
        )
        self._node.counters.copied(
            direction.name.lower(), len(entries) * attachment.share.nbytes, start
        )

    def _begin(self, attachment: Attachment, blocks: int) -> None:
        attachment.quota.require(blocks)
        attachment.quota.take(blocks)
        attachment.jobs += 1

    def _end(self, attachment: Attachment, blocks: int) -> None:
        attachment.quota.give(blocks)
        attachment.jobs -= 1
        if attachment.mapping.cancelled or self._node.draining:
            self._node.announce()


def _checked_block_ids(attachment: Attachment, request: wire.Load | wire.Store) -> Ints:
    if attachment.mapping.needs_fence and not request.fence:
        raise BadRequest(
            "a copy on a GPU needs a fence, or it could race with the engine's kernels"
        )
    block_ids = request.block_ids
    for extreme in (min(block_ids, default=0), max(block_ids, default=0)):
        if not 0 <= extreme < attachment.blocks:
            raise BadRequest(
                f"block id {extreme} is out of range: the layout has blocks 0 to {attachment.blocks - 1}"
            )
    return np.array(block_ids, np.int64)


def _run_of(lease: Lease, attachment: Attachment) -> Run:
    for run in lease.runs:
        if run.namespace.salted(b"") == attachment.namespace:
            return run
    raise BadRequest(
        "the hit is of another namespace or layout than this memory; load it where it was looked up"
    )
