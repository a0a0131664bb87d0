"""Keeps a forest in step with the pool and the disk, for each namespace that somebody listens to."""

import asyncio
from collections.abc import Callable, Sequence

from kvd_client.wire import Want

from ..cache.table import State
from ..changes import Changes
from ..node import Node
from .forest import Feed, Forest


class Announcer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._forests: dict[str, dict[bytes, Forest]] = {}  # by namespace name and scope
        self._changes = Changes(
            node, lambda namespace: namespace.name in self._forests, self._schedule
        )
        self._scheduled = False
        self._loop = asyncio.get_running_loop()

    def wants_tokens(self, wants: Sequence[Want]) -> bool:
        return bool(self._node.settings.events) or any(
            want.namespace.name in self._forests for want in wants
        )

    def is_catching_up(self, name: str) -> bool:
        changes = self._changes
        return any(each.name == name for each in changes.noted) or any(
            each.name == name for each, _ in changes.queued
        )

    def open(self, name: str, scope: bytes, wake: Callable[[], None]) -> Feed:
        if not self._forests:
            self._changes.start()
        if scope not in (forests := self._forests.setdefault(name, {})):
            forests[scope] = Forest(scope)
            self._changes.queue_all(name)
        return Feed(forests[scope], wake)

    def close(self, name: str, scope: bytes, feed: Feed) -> None:
        forests = self._forests[name]
        forests[scope].feeds.remove(feed)
        if not forests[scope].feeds:
            del forests[scope]
        if not forests:
            del self._forests[name]
        if not self._forests:
            self._changes.stop()

    def look_again(self) -> None:
        self._changes.queue_all()

    def _schedule(self) -> None:
        if self._changes and not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._scheduled = False
        if not self._changes:
            return
        node, table, (namespace, hashes) = self._node, self._node.cache.table, self._changes.take()
        entries = node.cache.find(namespace, hashes)
        for block_hash, is_ready, data in zip(
            hashes,
            (table.state[entries] == State.READY).tolist(),
            table.note[entries].tolist(),
            strict=True,
        ):
            on_disk, disk_note = (
                node.disk.catalog.note_of(namespace, block_hash) if node.disk else (False, None)
            )
            media = 0 if node.paused else is_ready | on_disk << 1
            for forest in self._forests.get(namespace.name, {}).values():
                forest.set(namespace, block_hash, media, (is_ready and data) or disk_note)
        self._schedule()
