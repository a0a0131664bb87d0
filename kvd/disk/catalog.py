"""Which key lies where on the disk. Plain data."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np

from kvd_client.layout import Namespace

from ..cache.table import Ints
from .files import Name
from .records import Batch, padded

ROW_BITS = 24
"""A place is a segment's number and a row in it, in one integer. 0 is no place."""


@dataclass(eq=False)
class Segment:
    name: Name
    block_bytes: int = 0
    index_bytes: int = 0
    reads: int = 0  # under way
    offsets: "array[int]" = field(default_factory=lambda: array("q"))  # by row
    checksums: "array[int]" = field(default_factory=lambda: array("Q"))
    notes: dict[int, bytes] = field(default_factory=dict)
    keys: dict[Namespace, list[bytes]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.block_bytes + padded(self.index_bytes)


class Catalog:
    def __init__(self) -> None:
        self.segments: dict[int, Segment] = {}  # oldest first
        self.places: dict[Namespace, dict[bytes, int]] = {}
        self.listeners: list[
            Callable[[Namespace, Iterable[bytes]], None]
        ] = []  # to keys that come and go

    def __len__(self) -> int:
        return sum(map(len, self.places.values()))

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.segments.values())

    def find(self, namespace: Namespace, hashes: Sequence[bytes]) -> Ints:
        return np.fromiter(
            map(self.places.get(namespace, {}).get, hashes, repeat(0)), np.int64, len(hashes)
        )

    def locate(self, place: int) -> tuple[Segment, int, int]:
        """The segment, the offset in it and the checksum."""
        segment, row = self.segments[place >> ROW_BITS], place & ((1 << ROW_BITS) - 1)
        return segment, segment.offsets[row], segment.checksums[row]

    def note_of(self, namespace: Namespace, block_hash: bytes) -> tuple[bool, bytes | None]:
        """Whether the key is on the disk, and its note."""
        place = self.places.get(namespace, {}).get(block_hash)
        return (True, self.segments[place >> ROW_BITS].notes.get(place)) if place else (False, None)

    def add(self, segment: Segment, batch: Batch) -> int:
        """Returns how many of the entries lie beyond the end of the file, and are left out."""
        stride, cut_off = padded(batch.namespace.entry_bytes), 0
        for number, entry in enumerate(batch.entries):
            if entry and (
                batch.offset + (number + 1) * stride > segment.block_bytes
                or len(segment.offsets) >> ROW_BITS
            ):
                cut_off += 1
            elif entry:
                place = segment.name.number << ROW_BITS | len(segment.offsets)
                self.places.setdefault(batch.namespace, {})[entry[0]] = place
                segment.keys.setdefault(batch.namespace, []).append(entry[0])
                segment.offsets.append(batch.offset + number * stride)
                segment.checksums.append(entry[1])
                if note := batch.notes[number] if number < len(batch.notes) else None:
                    segment.notes[place] = note
        for listener in self.listeners:
            listener(batch.namespace, [each[0] for each in batch.entries if each])
        return cut_off

    def forget(self, namespace: Namespace, hashes: Sequence[bytes], segment: Segment) -> None:
        """A key that has been written again since stays."""
        places = self.places.get(namespace, {})
        for key in hashes:
            if places.get(key, 0) >> ROW_BITS == segment.name.number:
                del places[key]
        for listener in self.listeners:
            listener(namespace, hashes)
        if not places:
            self.places.pop(namespace, None)

    def empty(self, segment: Segment) -> None:
        while segment.keys:
            self.forget(*segment.keys.popitem(), segment)
