"""One pull: entries that a peer has offered, into slots reserved here."""

import asyncio
import logging
import secrets
import time
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvd_client.wire import Refused, Want

from ..cache.table import Ints, State
from ..node import Node
from ..sealer import checksums
from . import messages
from .peer import Peer
from .ucx import Transfer, Ucx

# Over TCP, messages of 32 KiB reach a tenth of the speed. Larger ones than this have left the
# CPU's cache by the time that they are verified.
_MESSAGE_BYTES = 2 << 20
# Waking the event loop and the copy thread for each message costs a fifth of the throughput on two
# cores. So pieces are reported this seldom, except that what is left to load keeps halving at the end.
_REPORT_SECONDS = 0.05
log = logging.getLogger(__name__)


class _Landing(NamedTuple):
    entries: Ints
    offsets: list[int]
    size: int


class Pull:
    def __init__(self, node: Node, peer: Peer, lease: int) -> None:
        self.pieces: list[messages.Piece] = []
        self.short_of_room = False
        self.last = True  # of its lease
        self.patience = node.settings.peer_timeout  # for the holder's answer
        self._node = node
        self.peer = peer
        self._worker = peer.worker
        self._lease = lease
        self._landings: list[_Landing] = []
        self._held: list[Ints] = []
        self._loop = asyncio.get_running_loop()
        self._expected: list[list[int]] = []
        self._actual: list[int] = []  # the checksums of the pieces from `_reported` on
        self._reported = 0
        self._next_report = 0.0

    def reserve(
        self, group: int, want: Want, blocks: slice, offered: Ints, holding: messages.Holding
    ) -> None:
        """Reserves what is vacant of `blocks`. `offered` are the holding's block numbers."""
        cache, wanted = self._node.cache, want.hashes[blocks]
        # Reserving for an earlier group may have evicted a block that the peer was not asked for.
        lost = cache.vacant(cache.find(want.namespace, wanted))
        lost &= ~np.isin(np.arange(blocks.start, blocks.stop), offered)
        wanted = wanted[: lost.argmax()] if lost.any() else wanted
        reservation = cache.begin_pull(want.namespace, wanted, chained=not want.window)
        self._held.append(reservation.held)
        self.short_of_room |= reservation.dropped > 0

        size = want.namespace.entry_bytes
        numbers = np.searchsorted(offered, reservation.positions + blocks.start)
        here, there = (
            cache.table.offset[reservation.entries],
            np.array(holding.offsets, np.int64)[numbers],
        )
        adjacent = (np.diff(numbers) == 1) & (np.diff(here) == size) & (np.diff(there) == size)
        edges = [0, *(np.flatnonzero(~adjacent) + 1).tolist(), len(numbers)]
        most = max(1, _MESSAGE_BYTES // size)
        for run_start, run_end in pairwise(edges):
            for start in range(run_start, run_end, most):
                end = min(start + most, run_end)
                self.pieces.append(messages.Piece(group, int(numbers[start]), end - start))
                self._landings.append(
                    _Landing(reservation.entries[start:end], here[start:end].tolist(), size)
                )

    def release(self) -> None:
        for held in self._held:
            self._node.cache.release(held)

    async def run(self, ucx: Ucx) -> None:
        peer, tag = self.peer, secrets.randbits(62)
        call = peer.call(messages.Pull(self._lease, ucx.worker, tag, self.pieces, self.last))
        await asyncio.wait([call], timeout=self.patience)
        if not call.done():
            peer.missed_deadline()
            self._fail(f"no answer for {self.patience:g} s")
        elif not isinstance(reply := call.result(), messages.Sending):
            self._fail(reply.message if isinstance(reply, Refused) else "unexpected reply")
        elif [len(sums) for sums in reply.checksums] != [piece.count for piece in self.pieces]:
            self._fail("the checksums do not match the request")
        else:
            self._expected = reply.checksums
            if len(reply.notes) == len(
                entries := np.concatenate([each.entries for each in self._landings])
            ):
                self._node.cache.annotate(entries, reply.notes)
            spans = [(each.offsets[0], each.offsets[-1] + each.size) for each in self._landings]
            ucx.start(
                transfer := Transfer(self._node.pool.view, self._worker, tag, spans, self._verify)
            )
            if error := await transfer.error:
                self._fail(error)
            peer.transfer_ended(error)
            self._node.counters.timed("pull", transfer.finished_bytes, transfer.started)
            await transfer.ended
        self.release()

    def _verify(self, number: int) -> None:
        """Runs on the UCX thread, while the bytes are in its cache."""
        landing = self._landings[number]
        self._actual += checksums(
            self._node.pool.view, landing.offsets, [landing.size] * len(landing.offsets)
        )
        landed, now = number + 1, time.monotonic()
        if now > self._next_report or landed - self._reported >= len(self._landings) - landed:
            self._loop.call_soon_threadsafe(self._land, slice(self._reported, landed), self._actual)
            self._reported, self._actual, self._next_report = landed, [], now + _REPORT_SECONDS

    def _land(self, pieces: slice, actual: list[int]) -> None:
        node = self._node
        entries = np.concatenate([landing.entries for landing in self._landings[pieces]])
        expected = [checksum for sums in self._expected[pieces] for checksum in sums]
        node.counters.add("copied_bytes", int(node.cache.table.size[entries].sum()), "pull")
        if actual != expected:
            damaged = entries[
                [ours != theirs for ours, theirs in zip(actual, expected, strict=True)]
            ]
            node.cache.drop_if(damaged, State.ARRIVING)
            node.counters.add("checksum_failures", len(damaged))
            log.warning(
                "dropped %d entries from peer %s: wrong checksum", len(damaged), self.peer.address
            )
        node.cache.arrive(entries, actual)
        node.announce()

    def _fail(self, why: str) -> None:
        node = self._node
        node.cache.drop_if(
            np.concatenate([landing.entries for landing in self._landings]), State.ARRIVING
        )
        node.counters.add("failed_transfers", label="pull")
        log.warning("pulling from peer %s failed: %s", self.peer.address, why)
        node.announce()
