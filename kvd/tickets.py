"""The tickets that this daemon has issued. They belong to no client: the prefill engine may stop.

A ticket pins its blocks until it is first redeemed or declined. It stays good for further readers
until its lease ends, as long as the blocks are still cached.
"""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import msgpack

from kvd_client.wire import Want

from .cache.core import Cache, Run
from .counters import Counters

MOST = 1 << 18


def binding(wants: Sequence[Want]) -> bytes:
    """A group's last hash stands for the whole prompt."""
    return hashlib.sha256(
        msgpack.encode([(want.namespace, want.hashes[-1:]) for want in wants])
    ).digest()


@dataclass(slots=True)
class _Ticket:
    binding: bytes
    runs: list[Run]
    timer: asyncio.TimerHandle


class Tickets:
    def __init__(
        self, cache: Cache, counters: Counters, seconds: float, changed: Callable[[], None]
    ) -> None:
        self.pinning = 0
        self._cache = cache
        self._counters = counters
        self._seconds = seconds
        self._changed = changed
        self._tickets: dict[str, _Ticket] = {}

    def issue(self, ticket: str, wants: Sequence[Want]) -> str:
        """Returns why not, or "". The requests of one `n>1` call issue the same ticket."""
        if ticket in self._tickets:
            self.extend(ticket)
            return self.check(ticket, binding(wants))
        if len(self._tickets) >= MOST or not (runs := self._cache.promise(wants)):
            return "no_room"
        self._tickets[ticket] = _Ticket(binding(wants), runs, self._timer(ticket))
        self.pinning += 1
        self._counters.add("tickets", label="issued")
        return ""

    def check(self, ticket: str, bound_to: bytes) -> str:
        if not (found := self._tickets.get(ticket)):
            return "unknown_ticket"
        return "" if found.binding == bound_to else "wrong_prompt"

    def extend(self, ticket: str) -> None:
        if found := self._tickets.get(ticket):
            found.timer.cancel()
            found.timer = self._timer(ticket)

    def unpin(self, ticket: str, outcome: str) -> None:
        if (found := self._tickets.get(ticket)) and found.runs:
            for run in found.runs:
                self._cache.unpin(run)
            self._cache.drop_unwritten(found.runs)
            found.runs = []
            self.pinning -= 1
            self._counters.add("tickets", label=outcome)
            self._changed()

    def _timer(self, ticket: str) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._seconds, self._expire, ticket)

    def _expire(self, ticket: str) -> None:
        self.unpin(ticket, "expired")
        del self._tickets[ticket]
