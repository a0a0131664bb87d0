"""The scheduler's open lookups.

A lookup starts as early as possible, so that its answer is there when the engine asks. Its hit pins
entries in the daemon until the request is admitted or ends, and the pins are renewed meanwhile.

What must stay true:

- The scheduler waits at most a millisecond a step for the daemon, however many requests there are.
- A request has at most one open lookup. Their number and the blocks that they pin are limited.
- Every hit is either released here or handed over to a load.
- Only `start_on_arrival` may be called from another thread, and it adds only to `_arrived`.
- After one missed deadline the daemon counts as silent, and gets no new work until it answers.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..caller import Caller
from ..futures import Future
from ..hits import Hit, PendingHit
from ..wire import Want
from . import planner
from .costs import Costs
from .log import Throttled
from .request import KeySpace

_MOST_OPEN = 32
_WAIT_SECONDS_PER_STEP = 0.001
_UNTIL_RELEASED = 1 << 30
# Fractions of a hit's lease.
_RENEW_AFTER = 0.2
_DISTRUST_AFTER = 0.8
_FORGET_ARRIVAL_SECONDS = 60.0  # The engine may have refused the request after it arrived.


@dataclass
class _OpenLookup:
    key_space: KeySpace
    pending: PendingHit
    blocks: int  # the most that it may pin
    started_at: float = field(default_factory=time.monotonic)
    renewed_at: float = field(default_factory=time.monotonic)
    former: PendingHit | None = None  # the same lookup under the namespace's former name
    is_former: bool = False  # The hit under the former name was the longer one.
    unanswered_seconds: float = 0.0  # until the scheduler last found no answer
    late_since: int | None = None  # the step in which its time was found to have run out

    @property
    def all_pending(self) -> list[PendingHit]:
        return [self.pending, self.former] if self.former else [self.pending]

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return all(
            pending.wait(max(0.0, deadline - time.monotonic())) for pending in self.all_pending
        )

    def hit(self) -> Hit | None:
        """None while an answer is missing, and if the lookup has failed."""
        if not all(pending.done() for pending in self.all_pending):
            return None
        self._keep_longer_hit()
        return None if self.pending.exception() else self.pending.result()

    def release(self) -> None:
        for pending in self.all_pending:
            _release(pending)

    def _keep_longer_hit(self) -> None:
        if self.former is None:
            return
        self.is_former = _tokens(self.former) > _tokens(self.pending)
        if self.is_former:
            _release(self.pending)
            self.pending = self.former
        else:
            _release(self.former)
        self.former = None


class _Arrival(NamedTuple):
    lookup: _OpenLookup
    tokens: int
    last_hash: list[bytes]


def _tokens(pending: PendingHit) -> int:
    return 0 if pending.exception() else pending.result().tokens


def _release(pending: PendingHit) -> None:
    """An empty hit pins nothing, so it needs no message."""
    if not pending.done() or _tokens(pending):
        pending.release()


def _most_pinned(wants: Sequence[Want]) -> int:
    return sum(
        min(len(want.hashes), want.window) if want.window else len(want.hashes) for want in wants
    )


class Lookups:
    def __init__(
        self,
        client: Caller,
        sizes: planner.Sizes,
        costs: Costs,
        timeout: float,
        log: logging.Logger,
        readers: int = _UNTIL_RELEASED,
    ) -> None:
        """A hit stays pinned until it is released, or has been loaded `readers` times."""
        # Where answers come with the engine's steps, one may wait behind a long step. So a lookup
        # gets this many more steps when its time has run out.
        self.steps_of_grace = 0
        self._step = 0
        self._client = client
        self._sizes = sizes
        self._costs = costs
        self._timeout = timeout
        self._readers = readers
        self._open: dict[str, _OpenLookup] = {}  # by request
        self._arrived: dict[str, _Arrival] = {}  # requests that the scheduler has yet to see
        self._wait_left = _WAIT_SECONDS_PER_STEP
        self._probe: Future[None] | None = None
        self._log = log
        self._throttled = Throttled(log)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    @property
    def silent(self) -> bool:
        """True from a missed deadline until the daemon answers or dies."""
        if self._probe and self._probe.done():
            self._probe = None
            self._log.info("kvd is no longer silent")
        return self._probe is not None

    def missed_deadline(self) -> None:
        if not self.silent:
            self._log.warning("kvd missed a deadline; serving uncached until it answers again")
            self._probe = self._client.ping()

    def has_room(self, *, early: bool) -> bool:
        """Early lookups leave half of each limit to those that the scheduler is waiting for."""
        fraction = 0.5 if early else 1.0
        # Unpacking is one step for Python, so the other thread cannot interrupt it.
        lookups = [*self._open.values(), *(arrival.lookup for arrival in [*self._arrived.values()])]
        blocks = sum(lookup.blocks for lookup in lookups)
        return (
            len(lookups) < _MOST_OPEN * fraction and blocks < self._sizes.engine_blocks * fraction
        )

    def start(
        self, request_id: str, key_space: KeySpace, hashes: Sequence[bytes], tokens: int
    ) -> None:
        self._open[request_id] = self._look_up(key_space, hashes, tokens)

    def start_on_arrival(
        self, request_id: str, key_space: KeySpace, hashes: Sequence[bytes], tokens: int
    ) -> None:
        """For the thread that receives requests while the scheduler's is busy with a step."""
        if self._probe is None and request_id not in self._arrived and self.has_room(early=True):
            lookup = self._look_up(key_space, hashes, tokens)
            self._arrived[request_id] = _Arrival(lookup, tokens, list(hashes[-1:]))

    def adopt(self, request_id: str, hashes: Sequence[bytes], tokens: int) -> None:
        """The scheduler has the request now. Its lookup, if it has one, counts as open."""
        arrival = self._arrived.pop(request_id, None)
        if arrival is None:
            return
        if arrival.tokens == tokens and arrival.last_hash == list(hashes[-1:]):
            self.close(request_id)
            self._open[request_id] = arrival.lookup
        else:  # It is of a request that the engine has refused, and whose id was used again.
            arrival.lookup.release()

    def start_with_ticket(
        self, request_id: str, key_space: KeySpace, wants: Sequence[Want], ticket: str
    ) -> None:
        pending = self._client.pull(ticket, wants, readers=self._readers, tenant=key_space.tenant)
        lookup = _OpenLookup(key_space, pending, _most_pinned(wants))
        self._open[request_id] = lookup

    def key_space(self, request_id: str) -> KeySpace | None:
        lookup = self._open.get(request_id)
        return lookup.key_space if lookup else None

    def is_former(self, request_id: str) -> bool:
        return self._open[request_id].is_former

    def timing(self, request_id: str) -> tuple[float, float]:
        """When the lookup began, and how long it is known to have taken.

        An answer lies unread until the scheduler comes to the request, which is no time of kvd's.
        """
        lookup = self._open[request_id]
        hit = lookup.hit()
        return lookup.started_at, max(lookup.unanswered_seconds, hit.seconds if hit else 0.0)

    def is_settled(self, request_id: str) -> bool:
        """Whether the lookup has been answered, has failed or has run out of time."""
        lookup = self._open[request_id]
        start = time.monotonic()
        is_answered = lookup.wait(0)
        if not is_answered:
            is_answered = lookup.wait(max(0.0, self._wait_left))
            lookup.unanswered_seconds = time.monotonic() - lookup.started_at
        self._wait_left -= time.monotonic() - start
        if not is_answered:
            if start > lookup.renewed_at + self._timeout:
                self._note_late(lookup)
            return self.silent
        error = lookup.pending.exception()
        if error:
            self._throttled.warning("serving uncached: %s", error)
        return True

    def hit(self, request_id: str) -> Hit | None:
        lookup = self._open.get(request_id)
        return lookup.hit() if lookup else None

    def refresh(self, request_id: str) -> None:
        """Renews the pins in good time. A hit that may have expired is closed instead."""
        hit = self.hit(request_id)
        if hit is None:
            return
        lookup = self._open[request_id]
        lookup.blocks = min(lookup.blocks, hit.blocks * len(self._sizes.groups))
        now = time.monotonic()
        if now > lookup.renewed_at + hit.lease * _DISTRUST_AFTER:
            self.close(request_id)
        elif hit.tokens and now > lookup.renewed_at + hit.lease * _RENEW_AFTER:
            hit.renew()
            lookup.renewed_at = now

    def hand_over(self, request_id: str) -> Hit:
        """Closes the lookup and returns its hit, which the caller must release."""
        return self._open.pop(request_id).pending.result()

    def close(self, request_id: str) -> None:
        lookup = self._open.pop(request_id, None)
        if lookup:
            lookup.release()

    def end_step(self) -> None:
        self._step += 1
        self._wait_left = _WAIT_SECONDS_PER_STEP
        for request_id in list(self._open):
            self.refresh(request_id)
        for request_id, arrival in self._arrived.copy().items():
            if time.monotonic() > arrival.lookup.renewed_at + _FORGET_ARRIVAL_SECONDS:
                self._arrived.pop(request_id).lookup.release()

    def _note_late(self, lookup: _OpenLookup) -> None:
        if lookup.late_since is None:
            lookup.late_since = self._step
        if self._step >= lookup.late_since + self.steps_of_grace:
            self.missed_deadline()

    def _look_up(self, key_space: KeySpace, hashes: Sequence[bytes], tokens: int) -> _OpenLookup:
        """It asks under the namespace's former name too, if there is one. The longer hit wins."""
        wants = planner.wants(self._sizes, key_space.namespaces, hashes, tokens)
        pending = self._ask(wants, key_space)
        lookup = _OpenLookup(key_space, pending, _most_pinned(wants))
        if key_space.former:
            former = planner.wants(self._sizes, key_space.former, hashes, tokens)
            lookup.former = self._ask(former, key_space)
        return lookup

    def _ask(self, wants: Sequence[Want], key_space: KeySpace) -> PendingHit:
        return self._client.lookup(
            wants,
            readers=self._readers,
            tenant=key_space.tenant,
            timeout=self._timeout,
            token_seconds=self._costs.token_seconds,
        )
