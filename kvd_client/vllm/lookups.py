"""The scheduler's lookups: early, bounded in number and in pins, and never waited for long."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..client import Client
from ..futures import Future
from ..hits import Hit, PendingHit
from ..wire import Want
from .log import Throttled, log

_MOST_OPEN = 32
_PATIENCE = 0.001  # seconds a step
_READERS = 1 << 30  # so that a hit stays until it is released, when all ranks have reported


@dataclass
class _Open:
    pending: PendingHit
    blocks: int
    renewed: float
    former: PendingHit | None = None  # the same lookup under the namespace's former name
    is_former: bool = False  # that one's hit was the longer
    seconds: float = 0.0  # until the scheduler saw the answer

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return all(
            pending.wait(max(0.0, deadline - time.monotonic())) for pending in self.all_pending
        )

    @property
    def all_pending(self) -> list[PendingHit]:
        return [self.pending, self.former] if self.former else [self.pending]

    @property
    def hit(self) -> Hit | None:
        if not all(pending.done() for pending in self.all_pending):
            return None
        if self.former:
            self.is_former = _tokens(self.former) > _tokens(self.pending)
            _release(self.pending if self.is_former else self.former)
            self.pending = self.former if self.is_former else self.pending
            self.former = None
        return None if self.pending.exception() else self.pending.result()


def _tokens(pending: PendingHit) -> int:
    return 0 if pending.exception() else pending.result().tokens


def _release(pending: PendingHit) -> None:
    if not pending.done() or _tokens(pending):
        pending.release()


class Lookups:
    """At most one open lookup a request. It is closed when the request is admitted or ends."""

    def __init__(self, client: Client, timeout: float, block_budget: int, groups: int) -> None:
        self._groups = groups
        self._client = client
        self._timeout = timeout
        self._block_budget = block_budget
        self._open: dict[str, _Open] = {}
        self._patience = _PATIENCE
        self._probe: Future[None] | None = None
        self._log = Throttled()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._open

    @property
    def silent(self) -> bool:
        """True from a missed deadline until the daemon answers or dies."""
        if self._probe and self._probe.done():
            self._probe = None
            log.info("kvd is no longer silent")
        return self._probe is not None

    def missed_deadline(self) -> None:
        if not self.silent:
            log.warning("kvd missed a deadline; serving uncached until it answers again")
            self._probe = self._client.ping()

    def has_room(self, *, early: bool) -> bool:
        """Early lookups leave half to those that the scheduler is waiting for."""
        share = 2 if early else 1
        blocks = sum(each.blocks for each in self._open.values())
        return len(self._open) * share < _MOST_OPEN and blocks * share < self._block_budget

    def start(
        self,
        request_id: str,
        wants: Sequence[Want],
        ticket: str | None = None,
        former: Sequence[Want] = (),
    ) -> None:
        client = self._client
        pending = (
            client.lookup(wants, readers=_READERS)
            if ticket is None
            else client.pull(ticket, wants, readers=_READERS)
        )
        blocks = sum(min(len(want.hashes), want.window or len(want.hashes)) for want in wants)
        self._open[request_id] = _Open(
            pending,
            blocks,
            time.monotonic(),
            client.lookup(former, readers=_READERS) if former else None,
        )

    def is_former(self, request_id: str) -> bool:
        return self._open[request_id].is_former

    def seconds(self, request_id: str) -> float:
        return self._open[request_id].seconds

    def is_settled(self, request_id: str) -> bool:
        """Whether the lookup has been answered, has failed or has run out of time."""
        lookup, start = self._open[request_id], time.monotonic()
        answered = lookup.wait(max(0.0, self._patience))
        self._patience -= time.monotonic() - start
        if answered:
            lookup.seconds = lookup.seconds or time.monotonic() - lookup.renewed
            if error := lookup.pending.exception():
                self._log.warning("serving uncached: %s", error)
            return True
        if start > lookup.renewed + self._timeout:
            self.missed_deadline()
        return self.silent

    def hit(self, request_id: str) -> Hit | None:
        return self._open[request_id].hit if request_id in self._open else None

    def refresh(self, request_id: str) -> None:
        """Renews the pins in good time. A hit that may have expired is closed, to be looked up again."""
        if not (hit := self.hit(request_id)):
            return
        lookup, now = self._open[request_id], time.monotonic()
        lookup.blocks = min(lookup.blocks, hit.blocks * self._groups)
        if now > lookup.renewed + hit.lease * 0.8:
            self.close(request_id)
        elif hit.tokens and now > lookup.renewed + hit.lease * 0.2:
            hit.renew()
            lookup.renewed = now

    def hand_over(self, request_id: str) -> Hit:
        """The caller releases the hit."""
        return self._open.pop(request_id).pending.result()

    def close(self, request_id: str) -> None:
        lookup = self._open.pop(request_id, None)
        for pending in lookup.all_pending if lookup else ():
            _release(pending)

    def end_step(self) -> None:
        self._patience = _PATIENCE
        for request_id in list(self._open):
            self.refresh(request_id)
