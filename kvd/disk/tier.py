"""The disk tier as a whole: what it holds at start, its size, and purging."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kvd_client.errors import KvdError

from ..cache.table import State
from ..errors import StartError
from ..node import Node
from ..units import format_size
from .catalog import Catalog, Segment
from .files import Directory, Name
from .reader import Reader
from .threads import Threads
from .writer import Writer

T = TypeVar("T")
_WARN_EVERY = 60.0
log = logging.getLogger(__name__)


class Disk:
    reader: Reader
    writer: Writer

    def __init__(self, node: Node, path: Path, capacity: int) -> None:
        self.node = node
        self.capacity = capacity
        self.directory = Directory(path)
        self.catalog = Catalog()
        self.changing = asyncio.Lock()  # the files
        self.purges = 0
        self.unpurged: set[str | None] = set()  # names that the files may still have
        self._thread = Threads("kvd-disk-write", 1)
        self._warned: dict[str, float] = {}

    async def open(self) -> None:
        try:
            names = await self.run(self.directory.names)
        except OSError as error:
            raise StartError(
                f"cannot list {self.directory.path} ({error.strerror}); choose another --disk-dir"
            ) from None
        useless = [name for name in names if not await self._load(name)]
        self.reader, self.writer = Reader(self), Writer(self)
        try:
            for name in useless:
                await self.remove(self.catalog.segments[name.number])
            await self.trim(0)
        except OSError as error:
            self.trouble("write", f"cannot remove old files ({error})")
        log.info(
            "%s has %d entries in %s",
            self.directory.path,
            len(self.catalog),
            format_size(self.catalog.nbytes),
        )
        self.node.cache.witnesses.append(self.writer)
        self.writer.sealed(np.flatnonzero(self.node.cache.table.state == State.READY))

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        future, timeout = self._thread.submit(work), self.node.settings.disk_timeout
        timer = asyncio.get_running_loop().call_later(
            timeout, self.trouble, "timeout", "a write makes no progress"
        )
        future.add_done_callback(lambda _: timer.cancel())
        return future

    def trouble(self, kind: str, what: str) -> None:
        self.node.counters.add("disk_errors", label=kind)
        if time.monotonic() > self._warned.get(kind, -_WARN_EVERY) + _WARN_EVERY:
            self._warned[kind] = time.monotonic()
            log.warning("disk tier in %s: %s", self.directory.path, what)

    async def trim(self, room: int) -> None:
        while self.catalog.segments and self.catalog.nbytes + room > self.capacity:
            await self.remove(next(iter(self.catalog.segments.values())))

    async def remove(self, segment: Segment) -> None:
        """If the files cannot be removed, they still count towards the size."""
        self.catalog.empty(segment)
        while segment.reads:
            await self.node.news()
        self.lose(segment)
        await self.run(partial(self.directory.remove, segment.name))
        self.catalog.segments.pop(segment.name.number, None)

    def lose(self, segment: Segment) -> None:
        self.catalog.empty(segment)
        on_disk, states = self.node.cache.table.on_disk, self.node.cache.table.state
        on_disk[(on_disk == segment.name.number) & (states == State.READY)] = 0

    def forget(self, name: str | None) -> int:
        """The first half of a purge, which takes effect at once. Returns the number of entries."""
        before = len(self.catalog)
        self.purges += 1
        self.unpurged.add(name)
        for segment in self.catalog.segments.values():
            for namespace in [each for each in segment.keys if name in (None, each.name)]:
                self.catalog.forget(namespace, segment.keys.pop(namespace), segment)
        return before - len(self.catalog)

    async def erase(self, name: str | None) -> None:
        """The second half, which makes it last."""
        try:
            async with asyncio.timeout(None) as deadline, AsyncExitStack() as stack:

                def step(work: Awaitable[T]) -> Awaitable[T]:
                    deadline.reschedule(
                        asyncio.get_running_loop().time() + 2 * self.node.settings.disk_timeout
                    )
                    return work

                await step(stack.enter_async_context(self.changing))
                self.forget(name)  # what has been written since
                for segment in list(self.catalog.segments.values()):
                    await step(
                        self.remove(segment)
                        if name is None
                        else self.run(partial(self._rewrite_without, segment.name, name))
                    )
                if name is None:
                    await step(self.run(self.directory.remove_all))
        except OSError as error:
            raise KvdError(
                f"purged, but not from the disk's files ({str(error) or 'it does not answer'}), so a restart "
                "would bring entries back; mend the disk, and purge again"
            ) from None
        self.unpurged.discard(name)

    def describe(self) -> dict[str, Any]:
        return {
            "dir": str(self.directory.path),
            "capacity_bytes": self.capacity,
            "used_bytes": self.catalog.nbytes,
            "entries": len(self.catalog),
            "queued": self.writer.queued,
            "reads": self.reader.pending,
            "direct": self.directory.direct,
        }

    async def _load(self, name: Name) -> bool:
        """False if the segment is of no use. One that cannot be read now may be readable at the next start."""
        if not name.number or name.number in self.catalog.segments:  # not of kvd's making
            return True
        segment = self.catalog.segments[name.number] = Segment(name)
        try:
            segment.block_bytes, segment.index_bytes = await self.run(
                partial(self.directory.sizes, name)
            )
            batches, damaged = await self.run(partial(self.directory.read_index, name))
        except PermissionError as error:
            raise StartError(
                f"cannot read {error.filename} ({error.strerror}); run as its owner, or chown it"
            ) from None
        except OSError as error:
            self.trouble("read", f"cannot read a segment ({error})")
            return not isinstance(error, FileNotFoundError)
        if damaged:
            self.trouble("index", "an index file is torn or damaged; its other records are kept")
        epoch = self.node.settings.cache_epoch
        if sum(self.catalog.add(segment, batch) for batch in batches if batch.epoch == epoch):
            self.trouble(
                "truncated", "a blocks file has been cut short; what is left of it is kept"
            )
        return bool(segment.keys)

    def _rewrite_without(self, segment: Name, name: str) -> None:
        with suppress(FileNotFoundError):
            batches, _ = self.directory.read_index(segment)
            if len(kept := [each for each in batches if each.namespace.name != name]) < len(
                batches
            ):
                self.directory.replace_index(segment, kept)
