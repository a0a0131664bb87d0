"""What the rest of the daemon may read of the cache. Each call takes an array of entries."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace

from .entries import ABSENT, Column, Ints, Keys, Mask, State
from .table import Table

_ONE_TURN = 2048  # entries between turns of the event loop


@dataclass(eq=False, slots=True)
class Space:
    """The entries of one namespace, by block hash."""

    namespace: Namespace
    entries: dict[bytes, int] = field(default_factory=dict)
    tag_seed: int = field(init=False)  # makes a hash of a block hash into a hash of the whole key

    def __post_init__(self) -> None:
        prefix = f"{self.namespace.name} {self.namespace.group}".encode()
        self.tag_seed = xxh3_64_intdigest(prefix + self.namespace.salt)


class CacheView:
    def __init__(self) -> None:
        self._table = Table()
        self._spaces: dict[Namespace, Space] = {}

    def find(self, namespace: Namespace, hashes: Sequence[bytes]) -> Ints:
        """The entry for each hash, or ABSENT."""
        space = self._spaces.get(namespace)
        if not space:
            return np.zeros(len(hashes), np.int64)
        return np.fromiter(map(space.entries.get, hashes, repeat(ABSENT)), np.int64, len(hashes))

    def keys(self, entries: Ints) -> list[Keys]:
        """Group entries of the index by namespace, and keep their order within each."""
        spaces = self._table.space[entries].tolist()
        if spaces and spaces.count(spaces[0]) == len(spaces):
            return [Keys(spaces[0].namespace, entries, self._table.hash[entries].tolist())]
        groups = defaultdict(list)
        for space, entry in zip(spaces, entries.tolist(), strict=True):
            groups[space].append(entry)
        return [
            Keys(space.namespace, np.array(members, np.int64), self._table.hash[members].tolist())
            for space, members in groups.items()
        ]

    def counts(self) -> dict[Namespace, int]:
        """The number of entries in each namespace that has any."""
        return {namespace: len(space.entries) for namespace, space in self._spaces.items()}

    def count_in(self, namespace: Namespace) -> int:
        space = self._spaces.get(namespace)
        return len(space.entries) if space else 0

    def emptied_without(self, entries: Ints) -> list[Namespace]:
        """The namespaces that have no entries but these."""
        counts = Counter(self._table.space[entries].tolist())
        return [space.namespace for space, count in counts.items() if count == len(space.entries)]

    def hashes_in(self, namespace: Namespace) -> list[bytes]:
        space = self._spaces.get(namespace)
        return list(space.entries) if space else []

    def in_turns(self, name: str | None) -> Iterator[Ints]:
        """The entries of one namespace name or of all, newest first, a few at a time.

        The cache may change between the turns.
        """
        chosen = [namespace for namespace in self._spaces if name in (None, namespace.name)]
        for namespace, hashes in [(namespace, self.hashes_in(namespace)) for namespace in chosen]:
            hashes.reverse()
            for start in range(0, len(hashes), _ONE_TURN):
                entries = self.find(namespace, hashes[start : start + _ONE_TURN])
                yield entries[entries != ABSENT]

    def all_entries(self) -> Ints:
        return np.flatnonzero(self._table.state > State.DROPPED)

    def all_unverified(self) -> Ints:
        return np.flatnonzero(self._table.unverified & (self._table.state == State.READY))

    @property
    def rows(self) -> int:
        """At least the number of entries that have ever been in the cache at once."""
        return len(self._table.state)

    def new_column(self, dtype: type[np.integer]) -> Column:
        """A number for each entry, for the caller's own use. It is 0 for a new entry."""
        return self._table.new_column(dtype)

    def namespaces(self, entries: Ints) -> list[Namespace]:
        return [space.namespace for space in self._table.space[entries].tolist()]

    def hashes(self, entries: Ints) -> list[bytes]:
        hashes: list[bytes] = self._table.hash[entries].tolist()
        return hashes

    def states(self, entries: Ints) -> NDArray[np.int8]:
        return self._table.state[entries]

    def offsets(self, entries: Ints) -> Ints:
        """Where each entry's slot starts in the pool."""
        return self._table.offset[entries]

    def sizes(self, entries: Ints) -> Ints:
        return self._table.size[entries]

    def checksums(self, entries: Ints) -> NDArray[np.uint64]:
        return self._table.checksum[entries]

    def generations(self, entries: Ints) -> Ints:
        """Rows are reused. A generation tells apart the entries that have had one row."""
        return self._table.generation[entries]

    def parent_generations(self, entries: Ints) -> Ints:
        """The generation of each entry's parent, or 0 if no parent is in the index."""
        return self._table.generation[self._table.parents_of(entries)]

    def last_uses(self, entries: Ints) -> Ints:
        """On a clock that counts uses."""
        return self._table.used[entries]

    def event_metadata(self, entries: Ints) -> list[bytes | None]:
        return [metadata or None for metadata in self._table.event_metadata[entries].tolist()]

    def ready(self, entries: Ints) -> Mask:
        ready: Mask = self._table.state[entries] == State.READY
        return ready

    def still_ready(self, entries: Ints, generations: Ints) -> Mask:
        """For a caller with no reference: whether each row still has the entry that it saw."""
        same: Mask = self._table.generation[entries] == generations
        return same & self.ready(entries)

    def missing(self, entries: Ints) -> Mask:
        """Neither in the pool nor on its way from another tier."""
        return self._table.state[entries] < State.ARRIVING

    def vacant(self, entries: Ints) -> Mask:
        """Missing, and with nobody writing it or waiting for it."""
        return self.missing(entries) & ~self.referenced(entries)

    def sealed(self, entries: Ints) -> Mask:
        return self._table.sealed[entries]

    def unverified(self, entries: Ints) -> Mask:
        """Whether each entry must be compared with its checksum before anything reads it."""
        return self._table.unverified[entries]

    def referenced(self, entries: Ints) -> Mask:
        return self._table.refs[entries] > 0

    def pinned(self, entries: Ints) -> Mask:
        return self._table.pins[entries] > 0

    def lent(self, entries: Ints) -> Mask:
        """Pinned for a peer."""
        return self._table.lent[entries] > 0
