"""One model's numbered batches on the daemon's own socket."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress

import msgspec

from kvd_client.events import AllBlocksCleared, BlockStored, Event, short

from ..settings import Settings
from .announcer import Announcer
from .forest import Feed

_BATCH_BLOCKS = 512
_KEPT_BYTES = 16 << 20
_KEPT_BATCHES = 10_000
_HEARTBEAT = 1.0  # some routers ask for what they have missed only when a later batch shows the gap
_BETWEEN_BATCHES = 0.001
_POLL = 0.01
_BETWEEN_SNAPSHOTS = 5.0  # that subscribers ask for, since every subscriber gets them


class Stream:
    def __init__(
        self,
        model: str | None,
        settings: Settings,
        announcer: Announcer,
        send: Callable[[list[bytes]], object],
    ) -> None:
        """A stream with no model yet takes the first that appears."""
        self.model = model
        self.namespace: str | None = None
        self.next = time.time_ns() // 1000  # so that it goes on rising after a restart
        self.cleared = self.next  # the number of the latest snapshot's first batch
        self.kept: deque[tuple[int, bytes]] = deque()
        self._settings = settings
        self._announcer = announcer
        self._send = send
        self._feed: Feed | None = None
        self._kept_bytes = 0
        self._is_in_snapshot = False
        self._snapshot_at = self._snapshot_due = time.monotonic()
        self._wake = asyncio.Event()
        self._start_over()
        self.task = asyncio.create_task(self._run())

    @property
    def topic(self) -> bytes:
        return (self._settings.events_topic or "").replace("{model}", self.model or "").encode()

    def follow(self, model: str, namespace: str) -> None:
        before, self.model = (self.namespace, self._feed), model
        self.namespace, self._feed = namespace, None
        if before[0] and before[1]:
            self._announcer.close(before[0], b"", before[1])
        self._start_over()

    def want_snapshot(self) -> None:
        self._snapshot_due = min(self._snapshot_due, self._snapshot_at + _BETWEEN_SNAPSHOTS)
        self._wake.set()

    async def since(self, start: int) -> AsyncIterator[tuple[int, bytes]]:
        """The batches from number `start` on. If those are no longer kept, a snapshot takes their place."""
        if start < self.kept[0][0]:
            self.want_snapshot()  # live too, since vllm-router takes no replay that skips a number
            if (cleared := self.cleared) < self.kept[0][0]:
                while self.cleared == cleared:
                    await asyncio.sleep(_POLL)
            start = self.cleared
        while self.kept[0][0] <= start and (start < self.next or self._is_in_snapshot):
            if start < self.next:
                yield self.kept[start - self.kept[0][0]]
                start += 1
            else:
                await asyncio.sleep(_POLL)

    async def _run(self) -> None:
        while True:
            if time.monotonic() >= self._snapshot_due:
                self._start_over()
            elif self._feed and self._feed.stale:
                self._publish(self._feed.take(_BATCH_BLOCKS))
                await asyncio.sleep(_BETWEEN_BATCHES)
            elif self.namespace and self._announcer.is_catching_up(self.namespace):
                await asyncio.sleep(_BETWEEN_BATCHES)
            else:
                self._is_in_snapshot = False
                self._wake.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _HEARTBEAT)
                if not self._wake.is_set():
                    self._publish([])

    def _start_over(self) -> None:
        if name := self.namespace:
            old, self._feed = self._feed, self._announcer.open(name, b"", self._wake.set)
            if old:
                self._announcer.close(name, b"", old)
        self.cleared, self._snapshot_at = self.next, time.monotonic()
        self._snapshot_due = self._snapshot_at + (self._settings.events_snapshot or float("inf"))
        self._publish([AllBlocksCleared()])
        self._is_in_snapshot = True
        self._wake.set()

    def _publish(self, events: Sequence[Event]) -> None:
        for event in events:
            if hashes := getattr(event, "block_hashes", None):
                hashes[:] = map(short, hashes)
            if isinstance(event, BlockStored) and event.parent_block_hash:
                event.parent_block_hash = short(event.parent_block_hash)
        payload = msgspec.msgpack.encode((time.time(), events, 0))
        self._send([self.topic, self.next.to_bytes(8, "big"), payload])
        self.kept.append((self.next, payload))
        self.next, self._kept_bytes = self.next + 1, self._kept_bytes + len(payload)
        while self._kept_bytes > _KEPT_BYTES or len(self.kept) > _KEPT_BATCHES:
            self._kept_bytes -= len(self.kept.popleft()[1])
