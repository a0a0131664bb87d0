"""Answers lookups, from the pool alone or with the peers' help."""

import time

import numpy as np
from msgspec.structs import replace

from kvd_client import wire
from kvd_client.errors import HitExpired

from ..answers import Answer, require_distinct
from ..cache import boundary
from ..cache.core import Cache, Run
from ..cache.table import Ints, State
from ..cluster.member import Member
from ..events.announcer import Announcer
from ..leases import Lease, Leases
from ..node import Node
from .session import Session


class Lookups:
    def __init__(
        self, node: Node, hits: Leases, member: Member | None, announcer: Announcer
    ) -> None:
        self._announcer = announcer
        self._node = node
        self._hits = hits
        self._member = member

    def lookup(self, session: Session, request: wire.Lookup) -> Answer:
        start = time.monotonic()
        check_groups(request.groups)
        if self._node.paused:
            return self._report(request, start, wire.Found(0, 0, "paused", self._hits.seconds))
        lease = open_hit(self._hits, session, request)
        found = self._find(request)
        if self._member and self._member.roster.up:
            lacking = [self._node.cache.missing(entries) for entries in found]
            if boundary.longest(request.groups, lacking) < boundary.whole(request.groups):
                return self._with_peers(self._member, request, lease, start)
        return self._report(request, start, self._pin(request, lease, found))

    async def _with_peers(
        self, member: Member, request: wire.Lookup, lease: Lease, start: float
    ) -> wire.Found:
        reason, peer = await member.fetch(
            request.groups, lambda: self._hits.is_open(request.hit, lease)
        )
        if not self._hits.is_open(request.hit, lease):
            raise HitExpired(
                "the hit was released, or its lease ran out, before the peers had answered"
            )
        self._hits.renew(request.hit)
        return self._report(
            request, start, self._pin(request, lease, self._find(request), reason, peer)
        )

    def _find(self, request: wire.Lookup) -> list[Ints]:
        """With what the disk can add to the hit on its way."""
        cache, disk, wants = self._node.cache, self._node.disk, request.groups
        found = [cache.find(want.namespace, want.hashes) for want in wants]
        if disk and disk.reader.extend_hit(wants, found):
            return [cache.find(want.namespace, want.hashes) for want in wants]
        return found

    def _pin(
        self,
        request: wire.Lookup,
        lease: Lease,
        found: list[Ints],
        peers_reason: str = "",
        peer: str = "",
    ) -> wire.Found:
        match = self._node.cache.match(request.groups, found)
        lease.runs = match.runs
        if not match.tokens:
            self._hits.release(request.hit)
        reason = (peers_reason or match.reason) if match.reason == "absent" else match.reason
        pulled, read = (
            arriving_tokens(self._node.cache, match.runs, match.tokens)
            if match.arriving
            else (0, 0)
        )
        return wire.Found(
            match.tokens, match.arriving, reason, self._hits.seconds, pulled, peer, read
        )

    def _report(self, request: wire.Lookup, start: float, found: wire.Found) -> wire.Found:
        self._node.counters.looked_up(
            request.groups[0].namespace.name, boundary.whole(request.groups), found
        )
        self._node.counters.observe("lookup_seconds", time.monotonic() - start)
        return replace(found, wants_tokens=self._announcer.wants_tokens(request.groups))


def check_groups(wants: list[wire.Want]) -> None:
    for want in wants:
        require_distinct(want.hashes, "the hashes of a lookup")
    if len(wants) > 1:  # a load finds its group by its memory's namespace
        require_distinct(
            [want.namespace.salted(b"") for want in wants], "the groups' namespaces, salt aside,"
        )


def open_hit(hits: Leases, session: Session, request: wire.Lookup | wire.Pull) -> Lease:
    session.hits.require(blocks := sum(len(want.hashes) for want in request.groups))
    lease = hits.open(request.hit, session, request.readers)
    session.hits.take(blocks)
    lease.released.append(lambda: session.hits.give(blocks))
    return lease


def arriving_tokens(cache: Cache, runs: list[Run], tokens: int) -> tuple[int, int]:
    """From peers and from the disk, each by the group that has most on its way."""
    table, pulled, read = cache.table, 0, 0
    for run in runs:
        arriving = run.entries[table.state[run.entries] == State.ARRIVING]
        from_disk = int(np.count_nonzero(table.on_disk[arriving]))
        pulled = max(pulled, (len(arriving) - from_disk) * run.namespace.block_tokens)
        read = max(read, from_disk * run.namespace.block_tokens)
    return min(tokens, pulled), min(tokens, read)
