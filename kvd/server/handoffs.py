"""Prefill/decode: issues tickets to this node's prefill engines, and redeems its decode engines'."""

import asyncio
import logging

import numpy as np

from kvd_client import wire
from kvd_client.errors import BadRequest, HitExpired
from kvd_client.tickets import holder_of

from ..answers import Answer
from ..cache.core import Run
from ..cache.table import State
from ..cluster.member import Member
from ..cluster.peer import Peer
from ..events.announcer import Announcer
from ..leases import Lease, Leases
from ..node import Node
from ..tickets import binding
from .lookups import arriving_tokens, check_groups, open_hit
from .session import Session

log = logging.getLogger(__name__)


class Handoffs:
    def __init__(
        self, node: Node, hits: Leases, member: Member | None, announcer: Announcer
    ) -> None:
        self._announcer = announcer
        self.open_hits = 0
        self._node = node
        self._hits = hits
        self._member = member
        self._loop = asyncio.get_running_loop()

    def issue(self, request: wire.Issue) -> wire.Issued:
        node = self._node
        check_groups(request.groups)
        if holder_of(request.ticket) != node.boot:
            raise BadRequest(
                "the ticket is not of this daemon's run; make it with `tickets.make(client.boot, secret)`"
            )
        refusal = "draining" if node.draining else "paused" if node.paused else ""
        if refusal := refusal or node.tickets.issue(request.ticket, request.groups):
            node.counters.add("tickets", label=refusal)
        return wire.Issued(refusal, node.settings.ticket_timeout)

    def decline(self, request: wire.Decline) -> wire.Done:
        if peer := self._peer(request.ticket):
            peer.call(request)
        self._node.tickets.unpin(request.ticket, "declined")
        return wire.Done()

    def pull(self, session: Session, request: wire.Pull) -> Answer:
        node, start = self._node, self._loop.time()
        check_groups(request.groups)
        lease = open_hit(self._hits, session, request)
        if (holder := holder_of(request.ticket)) is None:
            return self._miss(request, "malformed")
        if node.paused:
            self.decline(wire.Decline(request.ticket))
            return self._miss(request, "paused")
        if holder == node.boot:
            if refusal := node.tickets.check(request.ticket, binding(request.groups)):
                return self._miss(request, refusal)
            found = self._pin(request, lease, start, "")
            node.tickets.unpin(request.ticket, "redeemed")
            return found
        if not (self._member and (peer := self._peer(request.ticket))):
            return self._miss(request, "unknown_peer")
        return self._pull_from(self._member, peer, request, lease, start)

    def _peer(self, ticket: str) -> Peer | None:
        holder = holder_of(ticket)
        return (
            self._member.connected(holder)
            if self._member and holder and holder != self._node.boot
            else None
        )

    async def _pull_from(
        self, member: Member, peer: Peer, request: wire.Pull, lease: Lease, start: float
    ) -> wire.Found:
        refusal = await member.redeem(
            peer, request.ticket, request.groups, lambda: self._hits.is_open(request.hit, lease)
        )
        if not self._hits.is_open(request.hit, lease):
            raise HitExpired(
                "the hit was released, or its lease ran out, before the ticket's holder had answered"
            )
        return (
            self._miss(request, refusal)
            if refusal
            else self._pin(request, lease, start, str(peer.address))
        )

    def _pin(self, request: wire.Pull, lease: Lease, start: float, peer: str) -> wire.Found:
        """Entries that are still being stored or pulled count: a load waits for them."""
        node, cache = self._node, self._node.cache
        runs = cache.find_handed_off(request.groups)
        if not all(run.entries.all() for run in runs):
            return self._miss(request, "no_room" if peer else "evicted")
        if not cache.can_pin(runs):
            return self._miss(request, "no_room")
        for run in runs:
            cache.pin(run)
            cache.hold(run.entries)
        lease.runs = runs
        lease.released.append(self._hit_ended)
        self.open_hits += 1
        node.spawn(self._watch(runs, start, "pulled" if peer else "local"))
        tokens = min(len(want.hashes) * want.namespace.block_tokens for want in request.groups)
        arriving = cache.note_hit(runs)
        pulled, read = arriving_tokens(cache, runs, tokens)
        wants_tokens = self._announcer.wants_tokens(request.groups)
        found = wire.Found(
            tokens, arriving, "", self._hits.seconds, pulled, peer, read, wants_tokens
        )
        node.counters.looked_up(runs[0].namespace.name, tokens, found)
        return found

    async def _watch(self, runs: list[Run], start: float, outcome: str) -> None:
        node, entries = self._node, np.concatenate([run.entries for run in runs])
        await node.wait_for_stores(entries)
        while (node.cache.table.state[entries] == State.ARRIVING).any():
            await node.news()
        if (node.cache.table.state[entries] == State.READY).all():
            node.counters.observe("handoff_seconds", self._loop.time() - start)
        else:
            outcome = "failed"
        node.counters.add("handoffs", label=outcome)
        for run in runs:
            node.cache.release(run.entries)

    def _hit_ended(self) -> None:
        self.open_hits -= 1

    def _miss(self, request: wire.Pull, reason: str) -> wire.Found:
        self._hits.release(request.hit)
        self._node.counters.add("handoffs", label=reason)
        log.debug("a hand-off missed: %s", reason)
        return wire.Found(
            0,
            0,
            reason,
            self._hits.seconds,
            wants_tokens=self._announcer.wants_tokens(request.groups),
        )
