"""Stores that the engine can give up on.

The engine keeps a store's pages locked, and does not count as idle, until the store has ended. So
each store has a deadline that the daemon enforces: it discards a copy that ends later, since that
may have read pages which were reused.

A store names its prefix from the start. The daemon copies only what it lacks, so each store also
fills whatever it has evicted or lost since the last one.

What must stay true:

- Every call of `start` or `fail` adds one store, and stores are reported in that order.
- A store counts as ended only when the daemon has answered or died, or its deadline has passed.
"""

import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ...cache import Cache
from ...futures import Future
from ...wire import Stored
from ..copies import deadline_for
from ..log import Throttled
from ..lookups import Lookups
from ..request import KeySpace
from .room import Room, poll

_LATE = "late"  # the daemon's reason for dropping such a store


@dataclass
class _Store:
    future: Future[Stored] | None  # None if it was not sent
    deadline: float
    has_succeeded: bool | None = None  # None until it has ended


class Offloads:
    def __init__(
        self,
        lookups: Lookups,
        room: Room,
        block_tokens: int,
        turn: tuple[int, int],
        timeout: float,
        log: logging.Logger,
    ) -> None:
        self._lookups = lookups
        self._room = room
        self._block_tokens = block_tokens
        self._turn = turn
        self._timeout = timeout
        self._throttled = Throttled(log)
        self._stores: deque[_Store] = deque()

    def start(
        self,
        cache: Cache,
        key_space: KeySpace,
        keys: Sequence[bytes],
        page_ids: Sequence[int],
        new_blocks: int,
    ) -> None:
        deadline = deadline_for(new_blocks * cache.namespace.entry_bytes, self._timeout)
        future = cache.store(
            keys,
            page_ids,
            salt=key_space.salt,
            tenant=key_space.tenant,
            turn=self._turn,
            deadline=deadline,
        )
        self._stores.append(_Store(future, deadline))

    def fail(self) -> None:
        """In place of `start`, on a rank that knows that the store would fail."""
        self._stores.append(_Store(None, 0.0, has_succeeded=False))

    def count_ended(self) -> int:
        """The number of stores that `pop` can report."""
        for count, store in enumerate(self._stores):
            if not self._has_ended(store):
                return count
        return len(self._stores)

    def pop(self) -> bool:
        """Whether the oldest store has reached the daemon in time, or else should be repeated."""
        return bool(self._stores.popleft().has_succeeded)

    def wait(self) -> None:
        """Returns when every store has ended."""
        for store in self._stores:
            while store.future and not self._has_ended(store):
                store.future.wait(max(0.0, store.deadline - time.monotonic()))

    def clear(self) -> None:
        self.wait()
        self._stores.clear()

    def _has_ended(self, store: _Store) -> bool:
        if store.future is None or store.has_succeeded is not None:
            return True
        if poll(store.future, store.deadline, self._room, self._block_tokens):
            error = store.future.exception()
            if error:
                self._throttled.warning("a store failed: %s", error)
            store.has_succeeded = not error and store.future.result().reason != _LATE
        elif time.monotonic() >= store.deadline:
            self._lookups.missed_deadline()
            store.has_succeeded = False
        return store.has_succeeded is not None
