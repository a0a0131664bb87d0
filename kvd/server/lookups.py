"""Handles lookups, with a ticket or without."""

import time
from collections.abc import Awaitable

from kvd.events.announcer import Announcer
from kvd.manager.leases import HitLease
from kvd.manager.lookup import Hit, PendingHit
from kvd.manager.manager import CacheManager
from kvd.manager.tenants import Origin
from kvd.manager.tier import Patience
from kvd.rpc.dispatch import Answer, check_wants
from kvd_client import wire
from kvd_client.errors import BadRequest, Overloaded

from . import limits
from .session import Session


class LookupHandlers:
    def __init__(self, manager: CacheManager, announcer: Announcer) -> None:
        self._manager = manager
        self._announcer = announcer

    def lookup(self, session: Session, request: wire.Lookup) -> Answer:
        start = time.monotonic()
        lease = self._open_hit(session, request)
        lease.patience = Patience(request.timeout, request.token_seconds)
        return self._answer(request.groups, self._manager.lookup(request.groups, lease), start)

    def pull(self, session: Session, request: wire.Pull) -> Answer:
        start = time.monotonic()
        lease = self._open_hit(session, request)
        result = self._manager.redeem(request.ticket, request.groups, lease)
        return self._answer(request.groups, result, start)

    def finish(self, request: wire.Finish) -> None:
        _count_checked_blocks(request.groups)
        self._manager.finish_request(request.groups, request.output_tokens, request.ending)
        refusal = None
        for name, seconds in request.retain.items():
            longest = self._manager.retentions.longest
            try:
                self._manager.prefetcher.retain(name, request.groups, min(seconds, longest))
            except Overloaded as error:
                refusal = error
        if refusal:
            raise refusal

    def issue(self, session: Session, request: wire.Issue) -> wire.Issued:
        _count_checked_blocks(request.groups)
        refusal = self._manager.issue(
            request.ticket, request.groups, self._origin(session, request)
        )
        is_streamed = False
        if request.decoder and not refusal:
            is_streamed = self._manager.stream(request.ticket, request.groups, request.decoder)
        return wire.Issued(refusal or "", self._manager.tickets.seconds, is_streamed)

    def _open_hit(self, session: Session, request: wire.Lookup | wire.Pull) -> HitLease:
        blocks = _count_checked_blocks(request.groups)
        session.hits.require(blocks)
        lease = self._manager.open_hit(
            request.hit,
            session,
            request.readers,
            on_end=lambda: session.hits.give_back(blocks),
            origin=self._origin(session, request),
        )
        session.hits.take(blocks)
        return lease

    def _origin(self, session: Session, request: wire.Lookup | wire.Pull | wire.Issue) -> Origin:
        if session.description:
            return Origin(session.description.label, request.tenant)
        return Origin(self._manager.models.of(request.groups[0].namespace.name), request.tenant)

    def _answer(self, wants: list[wire.Want], result: PendingHit, start: float) -> Answer:
        if isinstance(result, Hit):
            return self._found(wants, result, start)
        return self._answer_later(wants, result, start)

    async def _answer_later(
        self, wants: list[wire.Want], hit: Awaitable[Hit], start: float
    ) -> wire.Found:
        return self._found(wants, await hit, start)

    def _found(self, wants: list[wire.Want], hit: Hit, start: float) -> wire.Found:
        return wire.Found(
            tokens=hit.tokens,
            arriving=hit.arriving,
            reason=hit.reason or "",
            lease=self._manager.hit_seconds,
            peer_tokens=hit.tier_tokens.get("peer", 0),
            peer=hit.source,
            disk_tokens=hit.tier_tokens.get("disk", 0),
            wants_tokens=self._announcer.wants_tokens(wants),
            shared_tokens=hit.shared_tokens,
            shared_store_tokens=hit.tier_tokens.get("shared", 0),
            seconds=time.monotonic() - start,
            clock=time.monotonic(),
        )


def _count_checked_blocks(wants: list[wire.Want]) -> int:
    blocks = sum(len(want.hashes) for want in wants)
    if blocks > limits.BLOCKS_IN_A_LOOKUP:
        raise BadRequest(
            f"the groups have {blocks} blocks in all, and the limit is "
            f"{limits.BLOCKS_IN_A_LOOKUP}; use a larger block size"
        )
    check_wants(wants)
    return blocks
