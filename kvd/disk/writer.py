"""Writes sealed entries behind, a batch at a time.

It holds no reference, so no store ever waits for it. An entry that was evicted while it was being
written is left out of the index, and one that is evicted before its turn is skipped.
"""

import asyncio
import errno
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kvd_client.layout import Namespace

from ..cache.index import Witness
from ..cache.table import Ints, State
from ..units import format_size
from . import buffers, records
from .catalog import ROW_BITS, Segment
from .files import Name
from .records import padded

if TYPE_CHECKING:
    from .tier import Disk

_QUEUED = -1
_BATCH_BYTES = 16 << 20  # the most that a read can find ahead of it
_BATCH_ENTRIES = 512
_SEGMENTS, _LARGEST_SEGMENT = 16, 4 << 30
_GATHER_SECONDS = 0.05  # so that single blocks go in one write
_BURST_SECONDS = 60  # of the rate limit
_LONGEST_YIELD = 1.0  # to reads, or steady reading would end all writing
_REST_AFTER_ERROR = 1.0


class Writer(Witness):
    def __init__(self, disk: "Disk") -> None:
        self.queued = 0
        self._disk = disk
        self._node = node = disk.node
        self._table = node.cache.table
        self._segment_bytes = min(_LARGEST_SEGMENT, disk.capacity // _SEGMENTS)
        self._backlog: deque[tuple[Ints, Ints]] = deque()  # entries and their births
        self._task: asyncio.Task[None] | None = None
        self._open: Segment | None = None
        self._last_number = max(disk.catalog.segments, default=0)
        self._paid_until = -float(_BURST_SECONDS)
        self._hurry = asyncio.Event()
        self._may_free = True

    def sealed(self, entries: Ints) -> None:
        self.used(entries)

    def used(self, entries: Ints) -> None:
        """Also queues again what was skipped, or has gone with its segment."""
        table = self._table
        if len(entries := entries[(table.on_disk[entries] == 0) & table.sealed[entries]]):
            table.on_disk[entries] = _QUEUED
            self._backlog.append((entries, table.birth[entries]))
            self.queued += len(entries)
            while self.queued > len(table.state):
                self._skip(self._take(len(self._backlog[0][0])))
            self._task = self._task or asyncio.create_task(self._work())

    async def flush(self) -> None:
        """Without the rate limit."""
        self._hurry.set()
        if self._task:
            await asyncio.shield(self._task)

    async def _work(self) -> None:
        await self._pause(_GATHER_SECONDS)
        while self._backlog:
            await self._pause(self._paid_until - time.monotonic())
            with suppress(TimeoutError):
                async with asyncio.timeout(_LONGEST_YIELD):
                    while self._disk.reader.pending:
                        await self._node.news()
            async with self._disk.changing:
                failed = await self._write_next()
            await self._pause(failed * _REST_AFTER_ERROR)
        self._task = None

    async def _pause(self, seconds: float) -> None:
        if seconds > 0:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), seconds)

    async def _write_next(self) -> bool:
        """Whether it failed."""
        table = self._table
        if not len(entries := self._take(_BATCH_ENTRIES)):
            return False
        namespace = table.space[entries[0]].namespace
        places = self._disk.catalog.find(namespace, table.hash[entries].tolist())
        ours = table.space[entries] == table.space[entries[0]]
        table.on_disk[entries[ours & (places != 0)]] = places[ours & (places != 0)] >> ROW_BITS
        stride = padded(namespace.entry_bytes)
        chosen = np.flatnonzero(ours & (places == 0))[
            : max(1, min(_BATCH_BYTES, self._segment_bytes) // stride)
        ]
        later = np.delete(entries, chosen)
        if len(later := later[table.on_disk[later] == _QUEUED]):
            self._backlog.appendleft((later, table.birth[later]))
            self.queued += len(later)
        entries, births = entries[chosen], table.birth[entries[chosen]]
        if not len(entries):
            return False
        if 2 * stride > self._disk.capacity:
            self._disk.trouble(
                "write",
                f"an entry of {format_size(stride)} is over half of disk_size, and is not written",
            )
            self._skip(entries)
            return False
        self.queued += len(entries)
        try:
            await self._write(namespace, entries)
        except OSError as error:
            self._skip(self._alive(entries, births))
            await self._recover(error)
            return True
        finally:
            self.queued -= len(entries)
        return False

    async def _write(self, namespace: Namespace, entries: Ints) -> None:
        disk, table, size, purges = (
            self._disk,
            self._table,
            namespace.entry_bytes,
            self._disk.purges,
        )
        births, offsets, nbytes = (
            table.birth[entries],
            table.offset[entries].tolist(),
            len(entries) * padded(size),
        )
        batch = records.Batch(self._node.settings.cache_epoch, namespace, 1 << 48, [])
        batch.entries += zip(
            table.hash[entries].tolist(), table.checksum[entries].tolist(), strict=True
        )
        if any(notes := table.note[entries].tolist()):
            batch.notes = notes
        segment = await self._make_room(nbytes, len(records.encode(batch, 0)))
        batch.offset, segment.block_bytes = segment.block_bytes, segment.block_bytes + nbytes
        self._paid_until = (
            max(self._paid_until, time.monotonic() - _BURST_SECONDS)
            + nbytes / self._node.settings.disk_write_rate
        )
        start = time.monotonic()
        await disk.run(partial(self._write_blocks, segment.name, batch.offset, offsets, size))
        intact = np.isin(entries, self._alive(entries, births))
        batch.entries = [
            each if is_intact else None
            for each, is_intact in zip(batch.entries, intact, strict=True)
        ]
        data = records.encode(batch, segment.name.seed)
        segment.index_bytes += len(data)
        await disk.run(partial(disk.directory.append_index, segment.name, data))
        if purges != disk.purges:  # which may be of these very entries
            self._skip(self._alive(entries, births))
            return
        disk.catalog.add(segment, batch)
        table.on_disk[self._alive(entries, births)] = segment.name.number
        self._node.counters.copied("disk_write", int(intact.sum()) * size, start)
        self._node.counters.add("disk_skipped_entries", len(entries) - int(intact.sum()))
        self._may_free = True

    def _write_blocks(self, name: Name, offset: int, offsets: list[int], size: int) -> None:
        """On a thread."""
        slots = buffers.slots(self._node.pool.view, offsets, size)
        if not buffers.are_aligned(offsets, size):
            whole, parts = buffers.bounce(len(slots), size)
            for slot, part in zip(slots, parts, strict=True):
                np.copyto(np.asarray(part), np.asarray(slot))
            slots = [whole]
        self._disk.directory.write_blocks(name, offset, slots)

    async def _make_room(self, nbytes: int, index_bytes: int) -> Segment:
        disk = self._disk
        await disk.trim(nbytes + padded(index_bytes))
        segment = self._open
        if (
            not segment
            or segment.name.number not in disk.catalog.segments
            or segment.block_bytes + nbytes > self._segment_bytes
        ):
            self._last_number += 1
            segment = Segment(Name.new(self._last_number))
            await disk.run(partial(disk.directory.create, segment.name))
            self._open = disk.catalog.segments[self._last_number] = segment
        return segment

    async def _recover(self, error: OSError) -> None:
        """A full disk gets one segment back. If that does not help, something else is filling it."""
        disk, segment, self._open = self._disk, self._open, None
        disk.trouble("write", f"cannot write ({error}); entries stay in memory only")
        with suppress(OSError):
            if segment and (not segment.keys or isinstance(error, FileNotFoundError)):
                await disk.remove(segment)
            if (
                error.errno in (errno.ENOSPC, errno.EDQUOT)
                and self._may_free
                and len(disk.catalog.segments) > 1
            ):
                self._may_free = False
                await disk.remove(next(iter(disk.catalog.segments.values())))

    def _take(self, most: int) -> Ints:
        """From the front of the backlog, without those that have been evicted."""
        taken = [np.zeros(0, np.int64)]
        while self._backlog and most > 0:
            entries, births = self._backlog.popleft()
            if len(entries) > most:
                self._backlog.appendleft((entries[most:], births[most:]))
            entries, births = entries[:most], births[:most]
            taken.append(self._alive(entries, births))
            self._node.counters.add("disk_skipped_entries", len(entries) - len(taken[-1]))
            self.queued, most = self.queued - len(entries), most - len(entries)
        return np.concatenate(taken)

    def _alive(self, entries: Ints, births: Ints) -> Ints:
        alive: Ints = entries[
            (self._table.birth[entries] == births) & (self._table.state[entries] == State.READY)
        ]
        return alive

    def _skip(self, entries: Ints) -> None:
        self._table.on_disk[entries] = 0
        self._node.counters.add("disk_skipped_entries", len(entries))
