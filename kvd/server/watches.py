"""KV events for a client, a batch for each request, so that one that asks for none is sent none."""

import asyncio
from dataclasses import dataclass

from kvd_client import wire
from kvd_client.errors import BadRequest

from ..answers import Answer
from ..events.announcer import Announcer
from ..events.forest import Feed
from .session import Session

_BATCH_BLOCKS = 512


@dataclass
class _Watch:
    namespace: str
    scope: bytes
    feed: Feed
    wake: asyncio.Event
    waiting: bool = False
    promised: bool = True  # an answer soon, even an empty one


class Watches:
    def __init__(self, announcer: Announcer) -> None:
        self._announcer = announcer
        self._watches: dict[Session, _Watch] = {}

    def watch(self, session: Session, request: wire.Watch) -> Answer:
        watch = self._watches.get(session)
        if (
            not watch
            or request.fresh
            or (watch.namespace, watch.scope) != (request.namespace, request.scope)
        ):
            wake = asyncio.Event()
            watch = _Watch(
                request.namespace,
                request.scope,
                self._announcer.open(request.namespace, request.scope, wake.set),
                wake,
            )
            self.end(session)
            self._watches[session] = watch
        if watch.waiting:
            raise BadRequest(
                "this client is watching already; wait for the answer, or ask for a fresh watch"
            )
        watch.waiting = True
        return self._next(session, watch)

    def end(self, session: Session) -> None:
        if watch := self._watches.pop(session, None):
            self._announcer.close(watch.namespace, watch.scope, watch.feed)
            watch.wake.set()

    async def _next(self, session: Session, watch: _Watch) -> wire.Changes:
        while self._watches.get(session) is watch:
            behind = self._announcer.is_catching_up(watch.namespace)
            if watch.feed.stale or (watch.promised and not behind):
                events = watch.feed.take(_BATCH_BLOCKS)
                watch.waiting, watch.promised = False, bool(watch.feed.stale or behind)
                return wire.Changes(events, watch.promised)
            watch.wake.clear()
            await (asyncio.sleep(0) if watch.promised else watch.wake.wait())
        return wire.Changes([], False)
