"""What an operator can do to a running daemon: pause, resume and purge."""

import asyncio
import logging

from kvd_client import wire
from kvd_client.errors import BadRequest, KvdError

from ..answers import Answer
from ..events.announcer import Announcer
from ..node import Node

log = logging.getLogger(__name__)


class Admin:
    def __init__(self, node: Node, announcer: Announcer) -> None:
        self._announcer = announcer
        self._node = node
        self._marker = node.settings.run_dir / "paused"  # or a crash would undo the off switch
        if self._marker.exists():
            self.pause(True)

    def pause(self, paused: bool) -> wire.Done:
        self._node.paused = paused
        self._announcer.look_again()
        log.warning(
            "paused: nothing is loaded or stored until `kvd resume`" if paused else "resumed"
        )
        try:
            self._marker.touch() if paused else self._marker.unlink(missing_ok=True)
        except OSError as error:
            raise KvdError(
                f"done, but a restart will undo it: cannot change {self._marker} ({error})"
            ) from None
        return wire.Done()

    def purge(self, name: str | None, attached: set[str]) -> Answer:
        if name is not None:
            disk = self._node.disk
            names = attached | {
                each.name
                for each in (*self._node.cache.spaces, *(disk.catalog.places if disk else ()))
            }
            names.update(filter(None, disk.unpurged if disk else ()))
            matches = [name] if name in names else [each for each in names if each.startswith(name)]
            if len(matches) != 1:
                raise BadRequest(
                    f"{len(matches)} namespaces start with {name!r}; `kvd status` lists them"
                )
            (name,) = matches
        return self._purge(name)

    async def purge_all(self) -> None:
        await self._purge(None)

    async def _purge(self, name: str | None) -> wire.Purged:
        disk = self._node.disk
        count = max(disk.forget(name) if disk else 0, await self._purge_pool(name))
        if disk:
            await disk.erase(name)
        log.info("purged %d entries", count)
        return wire.Purged(count)

    async def _purge_pool(self, name: str | None) -> int:
        """An entry that is pinned or in a copy keeps its slot until that has ended."""
        cache, count = self._node.cache, 0
        for entries in cache.in_turns(name):
            cache.drop(entries)
            count += len(entries)
            await asyncio.sleep(0)
        self._node.announce()
        return count
