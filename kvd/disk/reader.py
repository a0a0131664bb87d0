"""Reads entries from the disk into slots of the pool, from the moment of a lookup."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace
from kvd_client.wire import Want

from ..cache import boundary
from ..cache.core import Run
from ..cache.table import Ints, State
from . import buffers
from .catalog import ROW_BITS, Segment
from .records import padded
from .threads import Threads

if TYPE_CHECKING:
    from .tier import Disk

_THREADS = 4  # one verifies while others wait for the disk
_PIECE_BYTES = 8 << 20
_PIECE_ENTRIES = 512


@dataclass
class _Piece:
    """Entries that follow each other in one file."""

    segment: Segment
    offset: int
    entries: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)


class Reader:
    def __init__(self, disk: "Disk") -> None:
        self.pending = 0  # pieces
        self._disk = disk
        self._node = disk.node
        self._threads = Threads("kvd-disk-read", _THREADS)
        self._progressed = 0.0

    @property
    def is_stalled(self) -> bool:
        return (
            bool(self.pending)
            and time.monotonic() > self._progressed + self._node.settings.disk_timeout
        )

    def extend_hit(self, wants: Sequence[Want], found: Sequence[Ints]) -> bool:
        """Starts reading what the disk can add to the hit. False if that is nothing."""
        cache, catalog = self._node.cache, self._disk.catalog
        lacking = [cache.missing(entries) for entries in found]
        if self.is_stalled or (in_memory := boundary.longest(wants, lacking)) == boundary.whole(
            wants
        ):
            return False
        lacking = [
            lacks & (catalog.find(want.namespace, want.hashes) == 0)
            for lacks, want in zip(lacking, wants, strict=True)
        ]
        if (tokens := cache.affordable(wants, found, lacking)) <= in_memory:
            return False
        for want in wants:
            self._fetch(want, want.hashes[boundary.needed(want, tokens)])
        return True

    def fetch_for_peer(self, want: Want, most: int) -> None:
        """A peer names only what it lacks, so a window is taken to end at the last block that is here."""
        cache, places = self._node.cache, self._disk.catalog.find(want.namespace, want.hashes)
        here = (places != 0) | ~cache.missing(cache.find(want.namespace, want.hashes))
        useful = (
            np.flatnonzero(here)[-want.window - 1 :]
            if want.window
            else np.flatnonzero(np.logical_and.accumulate(here))
        )
        if places.any() and not self.is_stalled:
            self._fetch(want, [want.hashes[number] for number in useful[:most].tolist()])

    def _fetch(self, want: Want, hashes: list[bytes]) -> None:
        cache, namespace = self._node.cache, want.namespace
        places = self._disk.catalog.find(namespace, hashes)
        lost = cache.vacant(cache.find(namespace, hashes)) & (
            places == 0
        )  # evicted for an earlier group
        reservation = cache.begin_pull(
            namespace, hashes[: lost.argmax()] if lost.any() else hashes, chained=not want.window
        )
        cache.table.on_disk[reservation.entries] = places[reservation.positions] >> ROW_BITS
        stride, pieces = padded(namespace.entry_bytes), list[_Piece]()
        most = min(_PIECE_ENTRIES, max(1, _PIECE_BYTES // stride))
        for position, entry in zip(
            reservation.positions.tolist(), reservation.entries.tolist(), strict=True
        ):
            segment, offset, checksum = self._disk.catalog.locate(places.item(position))
            last = pieces[-1] if pieces else None
            if (
                not last
                or len(last.entries) == most
                or (last.segment, last.offset + len(last.entries) * stride) != (segment, offset)
            ):
                pieces.append(last := _Piece(segment, offset))
            cache.table.note[entry] = segment.notes.get(places.item(position))
            last.entries.append(entry)
            last.hashes.append(hashes[position])
            last.checksums.append(checksum)
        if not self.pending:
            self._progressed = time.monotonic()
        self.pending += len(pieces)
        reads = []
        for piece in pieces:
            piece.segment.reads += 1
            slots = cache.table.offset[piece.entries].tolist()
            reads.append(
                self._threads.submit(partial(self._read, piece, slots, namespace.entry_bytes))
            )
            reads[-1].add_done_callback(partial(self._land, namespace, piece))
        cache.pin(
            run := Run(namespace, 0, reservation.entries)
        )  # or reads of released hits could take the whole pool
        self._node.spawn(self._see_through(reads, run, reservation.held))

    async def _see_through(
        self, reads: list[asyncio.Future[list[int]]], run: Run, held: Ints
    ) -> None:
        """A read that hangs fails its loads, but keeps its slots until it has ended."""
        left, given_up = set(reads), False
        while left:
            _, left = await asyncio.wait(
                left, timeout=None if given_up else self._node.settings.disk_timeout / 4
            )
            if left and self.is_stalled and not given_up:
                given_up = True
                self._disk.trouble(
                    "timeout", "a read makes no progress; the disk is left out until it ends"
                )
                self._drop(run.entries)
        self._node.cache.unpin(run)
        self._node.cache.release(held)

    def _read(self, piece: _Piece, offsets: list[int], size: int) -> list[int]:
        """On a thread. The checksums of the entries that were read whole."""
        slots = buffers.slots(self._node.pool.view, offsets, size)
        if buffers.are_aligned(offsets, size):
            nbytes = self._disk.directory.read_blocks(piece.segment.name, piece.offset, slots)
        else:
            whole, parts = buffers.bounce(len(slots), size)
            nbytes = self._disk.directory.read_blocks(piece.segment.name, piece.offset, [whole])
            for slot, part in zip(slots, parts, strict=True):
                np.copyto(np.asarray(slot), np.asarray(part))
        return [xxh3_64_intdigest(slot) for slot in slots[: nbytes // padded(size)]]

    def _land(self, namespace: Namespace, piece: _Piece, read: asyncio.Future[list[int]]) -> None:
        node, catalog = self._node, self._disk.catalog
        self.pending, self._progressed = self.pending - 1, time.monotonic()
        piece.segment.reads -= 1
        error, entries = read.exception(), np.array(piece.entries, np.int64)
        actual = [] if error else read.result()
        node.counters.copied("disk_read", len(actual) * namespace.entry_bytes, piece.started)
        if actual != piece.checksums:
            bad = [
                number
                for number, right in enumerate(piece.checksums)
                if actual[number : number + 1] != [right]
            ]
            if isinstance(error, FileNotFoundError):
                self._disk.lose(piece.segment)
            catalog.forget(namespace, [piece.hashes[number] for number in bad], piece.segment)
            self._drop(entries[bad])
            kind = "read" if error else "truncated" if len(actual) < len(entries) else "checksum"
            self._disk.trouble(
                kind, f"dropped {len(bad)} entries that could not be read back ({error or kind})"
            )
        node.cache.arrive(entries, piece.checksums)
        node.announce()

    def _drop(self, entries: Ints) -> None:
        self._node.cache.drop_if(entries, State.ARRIVING)
        self._node.announce()
