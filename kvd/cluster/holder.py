"""Answers peers: offers what this pool has, and sends it."""

import logging

import numpy as np

from kvd_client.errors import BadRequest, TransferFailed, VersionMismatch
from kvd_client.wire import MAX_MESSAGE, Decline, Done, Release, Want

from ..answers import Answer, require_distinct
from ..cache.core import Run
from ..cache.table import Ints, State
from ..leases import Leases
from ..node import Node
from . import messages
from .ucx import Transfer, Ucx

log = logging.getLogger(__name__)


class Holder:
    def __init__(self, node: Node, ucx: Ucx, tuning: dict[str, str]) -> None:
        self.offers = Leases(node, node.settings.peer_timeout)
        self.sending = 0
        self._node = node
        self._ucx = ucx
        self._tuning = tuning

    def handle(
        self,
        request: messages.Hello
        | messages.Find
        | messages.Redeem
        | messages.Pull
        | Decline
        | Release,
    ) -> Answer:
        match request:
            case messages.Hello():
                return self._greet(request)
            case messages.Find():
                return self._offer(request)
            case messages.Redeem():
                return self._redeem(request)
            case Decline():
                self._node.tickets.unpin(request.ticket, "declined")
                return Done()
            case messages.Pull():
                return self._pull(request)
            case Release():
                self.offers.release(request.hit)
                return Done()

    def _greet(self, hello: messages.Hello) -> messages.Welcome:
        version = min(hello.newest, messages.NEWEST_VERSION)
        if version < max(hello.oldest, messages.OLDEST_VERSION):
            raise VersionMismatch(
                f"the peer speaks cluster protocol {messages.OLDEST_VERSION} to {messages.NEWEST_VERSION}, "
                f"and this daemon {hello.oldest} to {hello.newest}; upgrade the older one"
            )
        for name, value in self._tuning.items():
            if (theirs := hello.tuning.get(name)) != value:
                raise BadRequest(
                    f"{name} is {value} on the peer and {theirs} here; set it alike on every node"
                )
        if hello.cache_epoch != (epoch := self._node.settings.cache_epoch):
            raise BadRequest(
                f"cache_epoch is {epoch!r} on the peer and {hello.cache_epoch!r} here, so they share nothing"
            )
        return messages.Welcome(version, self._ucx.worker, self._node.settings.require_rdma)

    def _offer(self, find: messages.Find) -> messages.Offer:
        for want in find.groups:
            require_distinct(want.hashes, "the hashes of a group")
        cache, busy = self._node.cache, self.sending + len(self.offers)
        lease, holdings = self.offers.open(find.lease, self), []
        for want in find.groups:
            positions, entries = self._useful(want, alone=not busy)
            lease.runs.append(Run(want.namespace, 0, entries, lent=True))
            cache.pin(lease.runs[-1])
            holdings.append(
                messages.Holding(positions.tolist(), cache.table.offset[entries].tolist())
            )
        if not any(holding.positions for holding in holdings):
            self.offers.release(find.lease)
        return messages.Offer(holdings, busy=busy)

    def _redeem(self, redeem: messages.Redeem) -> messages.Offer:
        for want in redeem.groups:
            require_distinct(want.hashes, "the hashes of a group")
        node, cache = self._node, self._node.cache
        if (
            refusal := "paused"
            if node.paused
            else node.tickets.check(redeem.ticket, redeem.binding)
        ):
            return messages.Offer([], refusal)
        runs = [
            Run(want.namespace, 0, cache.find(want.namespace, want.hashes))
            for want in redeem.groups
        ]
        holdings = []
        if any((cache.table.state[run.entries] <= State.DROPPED).any() for run in runs):
            refusal = "evicted"
        elif not cache.can_pin(runs):
            refusal = "no_room"
        else:
            self.offers.open(redeem.lease, self).runs = runs
            for run in runs:
                cache.pin(run)
                unwritten = np.flatnonzero(cache.table.state[run.entries] != State.READY)
                offsets = cache.table.offset[run.entries].tolist()
                holdings.append(
                    messages.Holding(
                        list(range(len(offsets))), offsets, min(unwritten.tolist(), default=None)
                    )
                )
        node.tickets.unpin(redeem.ticket, "redeemed")
        return messages.Offer(holdings, refusal)

    def _useful(self, want: Want, *, alone: bool) -> tuple[Ints, Ints]:
        """An offer that is `alone` may exceed the peers' share, or a prefix of over half the pool could never move."""
        cache, disk, size = self._node.cache, self._node.disk, want.namespace.entry_bytes
        lendable = (cache.pin_room if alone else cache.lending_room) // size
        if disk and not self._node.paused:
            disk.reader.fetch_for_peer(want, min(lendable, cache.pin_room // size))
        entries = cache.find(want.namespace, want.hashes)
        states = cache.table.state[entries]
        from_disk = (states == State.ARRIVING) & (cache.table.on_disk[entries] > 0)
        useful = ((states == State.READY) | from_disk) & (not self._node.paused)
        if not want.window:
            useful = np.logical_and.accumulate(useful)
        useful &= (useful & (cache.table.pins[entries] == 0)).cumsum() <= cache.pin_room // size
        if not alone:
            useful &= (useful & (cache.table.lent[entries] == 0)).cumsum() <= lendable
        return np.flatnonzero(useful), entries[useful]

    def _pull(self, pull: messages.Pull) -> Answer:
        cache, runs = self._node.cache, self.offers.get(pull.lease).runs
        pieces, spans = [], []
        for piece in pull.pieces:
            if piece.group >= len(runs) or piece.first + piece.count > len(
                runs[piece.group].entries
            ):
                raise BadRequest("a piece lies outside the offer")
            run = runs[piece.group]
            pieces.append(run.entries[piece.first : piece.first + piece.count])
            offsets, size = cache.table.offset[pieces[-1]].tolist(), run.namespace.entry_bytes
            spans.append((offsets[0], offsets[0] + piece.count * size))
            if offsets != list(range(*spans[-1], size)):
                raise BadRequest("the entries of a piece are not adjacent")
        for run in runs:
            cache.pin(run)  # for the transfer, which outlives the lease
        if pull.last:
            self.offers.release(pull.lease)
        self.sending += 1
        return self._seal_and_send(
            Transfer(self._node.pool.view, pull.worker, pull.tag, spans, None), pieces, runs
        )

    async def _seal_and_send(
        self, transfer: Transfer, pieces: list[Ints], runs: list[Run]
    ) -> messages.Sending:
        node, entries = self._node, np.concatenate(pieces)
        await node.wait_for_stores(entries)
        while (
            node.cache.table.state[entries] == State.ARRIVING
        ).any():  # from the disk, or a third node
            await node.news()
        await node.sealer.settle(entries)
        if (node.cache.table.state[entries] != State.READY).any():
            self._let_go(runs)
            raise TransferFailed(
                "an entry that was offered has not been stored in time, or was purged or damaged"
            )
        self._ucx.start(transfer)
        self._node.spawn(self._finish(transfer, runs))
        notes = node.cache.table.note[entries].tolist()
        fits = 0 < sum(map(len, filter(None, notes))) < MAX_MESSAGE // 2
        return messages.Sending(
            [node.cache.table.checksum[piece].tolist() for piece in pieces], notes if fits else []
        )

    async def _finish(self, transfer: Transfer, runs: list[Run]) -> None:
        counters = self._node.counters
        if error := await transfer.error:
            counters.add("failed_transfers", label="serve")
            log.warning("sending to a peer failed: %s", error)
        counters.copied("serve", transfer.finished_bytes, transfer.started)
        await transfer.ended
        self._let_go(runs)

    def _let_go(self, runs: list[Run]) -> None:
        for run in runs:
            self._node.cache.unpin(run)
        self.sending -= 1
        self._node.announce()
