"""This daemon's part in the directory: its membership, its hints, and the question of who holds a prefix.

A member is listed only once its hints are written. So whoever is connected but not listed may hold
anything, and is asked directly. That one rule covers a directory that is down, slow or wiped.
"""

import asyncio
import hmac
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msgspec import DecodeError, msgpack

from kvd_client.wire import Want

from ..changes import Changes
from ..node import Node
from ..units import Address
from . import hints
from .alarm import Alarm
from .peer import Peer
from .roster import Roster
from .secret import SIGNATURE_BYTES, Secret
from .store import HINT_SECONDS, Store

_HOLDERS_ASKED = 3
_UNLISTED_ASKED = 32
_BEATS_MISSED = 3  # before a member expires
_BETWEEN_BEATS = 0.5  # when newcomers keep calling, or the directory is down
_SPREAD = 0.005  # seconds a member, over which all read a changed list
_BETWEEN_WRITES = 0.005  # for a batch to gather
_MOST_BEHIND = 1 << 20  # keys; beyond that it starts over
log = logging.getLogger(__name__)


class Directory:
    def __init__(
        self, node: Node, store: Store, roster: Roster, address: Address, secrets: list[Secret]
    ) -> None:
        self.state, self.detail = "connecting", ""
        self._node = node
        self._store = store
        self._roster = roster
        self._secrets = secrets
        self._body = msgpack.encode((*address, node.boot))
        self._members: set[int] = set()  # boot ids
        self._version = b""
        self._is_listed = False
        self._next_beat = self._last_beat = 0.0
        self._alarm = Alarm()
        self._changes = Changes(node, lambda _: True, self._alarm.set)
        self._task = asyncio.create_task(self._run())

    def refresh(self) -> None:
        turn = time.monotonic() + self._node.boot % (1 + len(self._members)) * _SPREAD
        self._next_beat = min(self._next_beat, max(turn, self._last_beat + _BETWEEN_BEATS))
        self._alarm.set()

    def read_members_again(self) -> None:
        self._version = b""
        self.refresh()

    async def whom_to_ask(self, lacking: Sequence[Want]) -> list[Peer]:
        holders: list[Peer] = []
        if self.state == "up" and (keys := hints.probes(self._node.settings, lacking)):
            holders = await self._holders(keys)
        up = self._roster.up
        unlisted = [
            up[boot] for boot in up.keys() - (self._members if self.state == "up" else set())
        ]
        unlisted.sort(key=lambda peer: (-peer.last_of_use, random.random()))
        return list(dict.fromkeys(holders + unlisted[:_UNLISTED_ASKED]))

    def describe(self) -> dict[str, Any]:
        return {
            "url": self._store.name,
            "state": self.state,
            "detail": self.detail,
            "members": len(self._members),
            "listed": self._is_listed,
            "queued_hints": self._behind + sum(len(hashes) for _, hashes in self._changes.queued),
        }

    async def close(self) -> None:
        self._task.cancel()
        with suppress(OSError):
            async with asyncio.timeout(_BETWEEN_BEATS):
                await self._store.beat(self._record, 0, self._version)
                await self._store.close()

    @property
    def _record(self) -> bytes:
        return self._secrets[0].sign(self._body) + self._body

    @property
    def _behind(self) -> int:
        return sum(map(len, self._changes.noted.values()))

    async def _holders(self, keys: list[bytes]) -> list[Peer]:
        self._node.counters.add("directory_requests", label="read")
        read = asyncio.create_task(self._store.read(keys))
        read.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([read], timeout=self._node.settings.directory_timeout)
        if not read.done():
            self._enter("slow", "it missed directory_timeout")
        elif error := read.exception():
            self._enter("down", str(error))
        else:
            version, found = read.result()
            if version != self._version:
                self.refresh()
            if version is None:  # wiped
                self._members = set()
            boots = [
                each
                for group in found
                for each in random.sample(group, len(group))
                if each.isdigit()
            ]
            return list(filter(None, map(self._roster.up.get, map(int, boots))))[:_HOLDERS_ASKED]
        return []

    async def _run(self) -> None:
        while True:
            self._changes.start()
            try:
                await self._keep_up()
            except Exception as error:  # noqa: BLE001
                self._enter("down", str(error) or repr(error))
            finally:
                self._changes.stop()
                self._is_listed, self._version = False, b""
            await asyncio.sleep(_BETWEEN_BEATS * (1 + random.random()))

    async def _keep_up(self) -> None:
        changes, next_rewrite = self._changes, 0.0
        await self._beat()
        while True:
            now = time.monotonic()
            if self._behind > _MOST_BEHIND:
                raise OSError("it takes hints more slowly than they come; raise hint_every")
            if now >= next_rewrite:
                changes.queue_all()
                next_rewrite = now + HINT_SECONDS * random.uniform(0.3, 0.5)
            elif not (self._is_listed or changes.queued):
                self._is_listed, self._next_beat = True, now
            elif now >= self._next_beat:
                await self._beat()
            elif changes:
                await self._write()
                await asyncio.sleep(0 if changes.queued else _BETWEEN_WRITES)
            else:
                await self._alarm.sleep(self._next_beat - now)

    async def _beat(self) -> None:
        settings, start = self._node.settings, time.monotonic()
        self._last_beat, self._next_beat = start, start + settings.peer_refresh
        self._node.counters.add("directory_requests", label="beat")
        lasts = (
            _BEATS_MISSED * settings.peer_refresh + settings.peer_timeout if self._is_listed else 0
        )
        self._version, records = await self._store.beat(self._record, lasts, self._version)
        is_quick = time.monotonic() < start + settings.directory_timeout
        if records is not None:
            members = dict(filter(None, map(self._verified, records)))
            self._members = set(members)
            self._roster.set_listed(
                address for boot, address in members.items() if boot != self._node.boot
            )
        if is_quick:
            self._enter("up")
        elif self.state != "up":
            self._enter("slow", "it missed directory_timeout")
        self._node.announce()

    async def _write(self) -> None:
        node, (namespace, hashes) = self._node, self._changes.take()
        positions, tags = hints.sampled(node.settings, namespace, hashes)
        if hashes := [hashes[each] for each in positions.tolist()]:
            held = ~node.cache.missing(node.cache.find(namespace, hashes))
            if node.disk:
                held |= node.disk.catalog.find(namespace, hashes) != 0
            node.counters.add("directory_requests", label="write")
            await self._store.write(hints.keys(tags[held]), hints.keys(tags[~held]))

    def _verified(self, record: bytes) -> tuple[int, Address] | None:
        """Whoever can write to the directory, but lacks the secret, cannot make a daemon dial anything."""
        signature, body = record[:SIGNATURE_BYTES], record[SIGNATURE_BYTES:]
        with suppress(DecodeError):
            if any(hmac.compare_digest(signature, each.sign(body)) for each in self._secrets):
                host, port, boot = msgpack.decode(body, type=tuple[str, int, int])
                return boot, Address(host, port)
        return None

    def _enter(self, state: str, detail: str = "") -> None:
        if state != self.state:
            advice = detail and f": {detail}; lookups ask known peers meanwhile"
            log.log(
                logging.WARNING if detail else logging.INFO,
                "directory %s: %s%s",
                self._store.name,
                state,
                advice,
            )
            self.state, self.detail = state, detail
            self.refresh()
            self._node.announce()
