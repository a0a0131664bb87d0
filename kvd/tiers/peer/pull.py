"""Pulls the blocks of a delivery from a peer that has pinned them.

Blocks that are adjacent in both pools travel as one UCX message, which is called a *piece*. The
peer answers the request with the checksums, and then sends the pieces. The UCX thread computes
each piece's checksums as it lands, and the event loop commits a few pieces at a time.

What must stay true:
- No receive is posted before the peer has answered, so a pull that gets no answer can just end.
- Once receives are posted, the pull lasts until UCX has let go of them, even after a failure.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from kvd.cache.entries import Ints
from kvd.cluster import messages
from kvd.cluster.peer import Peer
from kvd.manager.tier import Delivery, Slots
from kvd.metrics.counters import Counters
from kvd.transport.ucx import Transfer, Ucx
from kvd_client.layout import Namespace
from kvd_client.wire import Refused, Want

# Over TCP, messages of 32 KiB reach a tenth of the speed. Larger ones than this have left the
# CPU's cache by the time that they are verified.
_MESSAGE_BYTES = 2 << 20
# Waking the event loop and the copy thread for each message costs a fifth of the throughput on two
# cores. So pieces are committed this seldom, except that what is left keeps halving at the end.
_BETWEEN_COMMITS = 0.05
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Borrowed:
    """A loan at a peer. It ends when the last of its offers is read or declined."""

    peer: Peer
    lease: int
    blocks: list[Ints]  # for each group, those blocks of the query that it has, ascending
    offsets: list[Ints]  # of those blocks, in the peer's pool
    open_offers: int = 0


class _Landing(NamedTuple):
    piece: messages.Piece
    part: slice  # of the delivery
    span: tuple[int, int]  # in this pool's memory


class Puller:
    def __init__(self, ucx: Ucx, timeout: float, counters: Counters) -> None:
        self.running = 0
        self._ucx = ucx
        self._timeout = timeout
        self._counters = counters

    def pull(
        self, loan: Borrowed, delivery: Delivery, *, is_last: bool, extra_seconds: float
    ) -> Awaitable[None]:
        """Send the request at once, so that the pulls of one loan arrive in order."""
        pull = _Pull(self._ucx, self._counters, loan, delivery)
        answer = pull.request(is_last=is_last)
        self.running += 1
        return self._run(pull, answer, self._timeout + extra_seconds)

    async def _run(
        self, pull: "_Pull", answer: asyncio.Future[messages.Reply], patience: float
    ) -> None:
        try:
            await pull.receive(answer, patience)
        finally:
            self.running -= 1


class _Pull:
    def __init__(self, ucx: Ucx, counters: Counters, loan: Borrowed, delivery: Delivery) -> None:
        self._ucx = ucx
        self._counters = counters
        self._peer = loan.peer
        self._worker = loan.peer.worker
        self._lease = loan.lease
        self._delivery = delivery
        self._landings = [landing for slots in delivery.slots for landing in _cut(loan, slots)]
        self._tag = secrets.randbits(62)
        self._loop = asyncio.get_running_loop()
        self._expected: list[int] = []  # by block
        self._event_metadata: Sequence[bytes | None] = ()
        # Only the UCX thread uses these.
        self._handed_over = 0  # pieces
        self._actual: list[int] = []  # the checksums of the blocks after those
        self._next_commit = 0.0

    def request(self, *, is_last: bool) -> asyncio.Future[messages.Reply]:
        pieces = [landing.piece for landing in self._landings]
        request = messages.Pull(self._lease, self._ucx.worker, self._tag, pieces, is_last)
        return self._peer.call(request)

    async def receive(self, answer: asyncio.Future[messages.Reply], patience: float) -> None:
        await asyncio.wait([answer], timeout=patience)
        if not answer.done():
            self._peer.missed_deadline()
            self._fail(f"no answer for {patience:g} s")
            return
        reply = answer.result()
        counts = [landing.piece.count for landing in self._landings]
        if not isinstance(reply, messages.Sending):
            self._fail(reply.message if isinstance(reply, Refused) else "unexpected reply")
        elif [len(checksums) for checksums in reply.checksums] != counts:
            self._fail("the checksums do not match the request")
        else:
            await self._transfer(reply)

    async def _transfer(self, reply: messages.Sending) -> None:
        self._expected = list(chain.from_iterable(reply.checksums))
        if len(reply.event_metadata) == len(self._expected):
            self._event_metadata = reply.event_metadata
        spans = [landing.span for landing in self._landings]
        transfer = Transfer(self._delivery.memory, self._worker, self._tag, spans, self._on_piece)
        self._ucx.start(transfer)
        error = await transfer.error
        if error:
            self._fail(error)
        self._peer.transfer_ended(error)
        self._counters.timed("pull", transfer.finished_bytes, transfer.started)
        await transfer.ended

    def _on_piece(self, number: int) -> None:
        """On the UCX thread, while the bytes are still in its core's cache."""
        self._actual += self._delivery.checksums(self._landings[number].part)
        landed = number + 1
        now = time.monotonic()
        if now > self._next_commit or landed - self._handed_over >= len(self._landings) - landed:
            landings = self._landings[self._handed_over : landed]
            self._loop.call_soon_threadsafe(self._commit, landings, self._actual)
            self._handed_over = landed
            self._actual = []
            self._next_commit = now + _BETWEEN_COMMITS

    def _commit(self, landings: list[_Landing], actual: list[int]) -> None:
        part = slice(landings[0].part.start, landings[-1].part.stop)
        nbytes = sum(landing.span[1] - landing.span[0] for landing in landings)
        self._counters.add("copied_bytes", nbytes, "pull")
        expected = self._expected[part]
        damaged = self._delivery.commit(part, expected, actual, self._event_metadata[part])
        if damaged:
            self._report_damage(damaged)

    def _report_damage(self, damaged: dict[Namespace, list[bytes]]) -> None:
        count = sum(map(len, damaged.values()))
        self._counters.add("checksum_failures", count)
        log.warning("dropped %d entries from peer %s: wrong checksum", count, self._peer.address)
        if self._peer.version >= messages.DAMAGED_VERSION:
            groups = [Want(namespace, hashes) for namespace, hashes in damaged.items()]
            self._peer.call(messages.Damaged(groups))

    def _fail(self, why: str) -> None:
        self._delivery.fail()
        self._counters.add("failed_transfers", label="pull")
        log.warning("pulling from peer %s failed: %s", self._peer.address, why)


def _cut(loan: Borrowed, slots: Slots) -> Iterator[_Landing]:
    size = slots.want.namespace.entry_bytes
    numbers = np.searchsorted(loan.blocks[slots.group], slots.blocks)  # within the loan
    here = slots.offsets
    there = loan.offsets[slots.group][numbers]
    adjacent = (np.diff(numbers) == 1) & (np.diff(here) == size) & (np.diff(there) == size)
    edges = [0, *(np.flatnonzero(~adjacent) + 1).tolist(), len(numbers)]
    most = max(1, _MESSAGE_BYTES // size)
    for run_start, run_end in pairwise(edges):
        for start in range(run_start, run_end, most):
            count = min(most, run_end - start)
            yield _Landing(
                piece=messages.Piece(slots.group, numbers.item(start), count),
                part=slice(slots.start + start, slots.start + start + count),
                span=(here.item(start), here.item(start) + count * size),
            )
