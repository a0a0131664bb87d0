"""The scheduler's open lookups.

A lookup starts as early as possible, so that its answer is there when the engine asks. Its hit pins
entries in the daemon until the request is admitted or ends, and the pins are renewed meanwhile.

What must stay true:

- The scheduler waits at most a millisecond a step for the daemon, however many requests there are.
- A request has at most one open lookup. Their number and the blocks that they pin are limited.
- Every hit is either released here or handed over to a load.
- After one missed deadline the daemon counts as silent, and gets no new work until it answers.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..client import Client
from ..futures import Future
from ..hits import Hit, PendingHit
from ..wire import Want
from .log import Throttled
from .planner import Sizes

_MOST_OPEN = 32
_WAIT_SECONDS_PER_STEP = 0.001
_READERS = 1 << 30  # So many that a hit stays pinned until the scheduler releases it.
# Fractions of a hit's lease.
_RENEW_AFTER = 0.2
_DISTRUST_AFTER = 0.8


@dataclass
class _OpenLookup:
    pending: PendingHit
    blocks: int  # the most that it may pin
    renewed_at: float
    former: PendingHit | None = None  # the same lookup under the namespace's former name
    is_former: bool = False  # The hit under the former name was the longer one.
    seconds: float = 0.0  # until the scheduler saw the answer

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
    def __init__(self, client: Client, sizes: Sizes, timeout: float, log: logging.Logger) -> None:
        self._client = client
        self._sizes = sizes
        self._timeout = timeout
        self._open: dict[str, _OpenLookup] = {}  # by request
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
        blocks = sum(lookup.blocks for lookup in self._open.values())
        return (
            len(self._open) < _MOST_OPEN * fraction
            and blocks < self._sizes.engine_blocks * fraction
        )

    def start(self, request_id: str, wants: Sequence[Want], former: Sequence[Want] = ()) -> None:
        """`former` is the same lookup under the namespace's former name. The longer hit wins."""
        pending = self._client.lookup(wants, readers=_READERS)
        lookup = _OpenLookup(pending, _most_pinned(wants), time.monotonic())
        if former:
            lookup.former = self._client.lookup(former, readers=_READERS)
        self._open[request_id] = lookup

    def start_with_ticket(self, request_id: str, wants: Sequence[Want], ticket: str | None) -> None:
        """The daemon hears of a missing ticket too, so that it counts the miss and names it."""
        pending = self._client.pull(ticket or "", wants, readers=_READERS)
        self._open[request_id] = _OpenLookup(pending, _most_pinned(wants), time.monotonic())

    def is_former(self, request_id: str) -> bool:
        return self._open[request_id].is_former

    def seconds(self, request_id: str) -> float:
        return self._open[request_id].seconds

    def is_settled(self, request_id: str) -> bool:
        """Whether the lookup has been answered, has failed or has run out of time."""
        lookup = self._open[request_id]
        start = time.monotonic()
        is_answered = lookup.wait(max(0.0, self._wait_left))
        self._wait_left -= time.monotonic() - start
        if not is_answered:
            if start > lookup.renewed_at + self._timeout:
                self.missed_deadline()
            return self.silent
        if not lookup.seconds:
            lookup.seconds = time.monotonic() - lookup.renewed_at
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
            for pending in lookup.all_pending:
                _release(pending)

    def end_step(self) -> None:
        self._wait_left = _WAIT_SECONDS_PER_STEP
        for request_id in list(self._open):
            self.refresh(request_id)
