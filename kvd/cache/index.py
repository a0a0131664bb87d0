"""Which entry has which key and slot, and which one goes when room is needed.

Invariants:
- An entry with a reference keeps its slot, even after it has been dropped from the index.
- Eviction takes the first entry in the order that has no reference and no child, so a prefix
  loses its tail first. An entry that is passed over waits outside the order, and goes next once
  its last child has gone, unless it is used again before.
- An entry is linked to its parent only at birth, so the links cannot form a cycle.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace

from . import survivors
from .order import POLICIES, Order
from .slabs import Slabs
from .table import ABSENT, Ints, State, Table

# Evicting entries of another size helps only when a slab empties. After this many slabs' worth
# in vain, one is emptied outright: otherwise a new model could flush most of a scattered pool.
_PATIENCE_SLABS = 4
_LOOK_AHEAD = 64
_ONE_TURN = 2048  # entries between turns of the event loop


@dataclass(eq=False, slots=True)
class Space:
    namespace: Namespace
    entries: dict[bytes, int] = field(default_factory=dict)


class Witness:
    """Keeps something outside the index in step with it."""

    def visible(self, entries: Ints) -> None:
        """They have become READY, or gained a note."""

    def sealed(self, entries: Ints) -> None:
        pass

    def used(self, entries: Ints) -> None:
        pass

    def evicting(self, entries: Ints) -> None:
        """Comes before `dropping`."""

    def dropping(self, entries: Ints) -> None:
        """Comes before their slots can be written again."""


class Index:
    def __init__(self, chunks: Sequence[tuple[int, int]], policy: str = POLICIES[0]) -> None:
        self.table = Table()
        self.slabs = Slabs(chunks)
        self.spaces: dict[Namespace, Space] = {}
        self.evictions = 0
        self.witnesses: list[Witness] = []
        self._uses = 0
        self.order = Order(self.table, policy)
        self._overdue: dict[int, None] = {}  # passed over for their children, and now childless

    def find(self, namespace: Namespace, hashes: Sequence[bytes]) -> Ints:
        if space := self.spaces.get(namespace):
            return np.fromiter(
                map(space.entries.get, hashes, repeat(ABSENT)), np.int64, len(hashes)
            )
        return np.zeros(len(hashes), np.int64)

    def in_turns(self, name: str | None) -> Iterator[Ints]:
        """The entries of one name or of all, newest first, a few at a time. The index may change in between."""
        held = [
            (each, list(space.entries))
            for each, space in self.spaces.items()
            if name in (None, each.name)
        ]
        for namespace, hashes in held:
            hashes.reverse()
            for start in range(0, len(hashes), _ONE_TURN):
                entries = self.find(namespace, hashes[start : start + _ONE_TURN])
                yield entries[entries != ABSENT]

    def hold(self, entries: Ints) -> None:
        """Takes a reference on each of `entries`, which are distinct."""
        self.table.refs[entries] += 1

    def release(self, prefix: Ints) -> None:
        """Gives references back. This is what counts as a use."""
        table = self.table
        table.refs[prefix] -= 1
        dropped = table.state[prefix] == State.DROPPED
        if dropped.any():
            self._free(prefix[dropped & (table.refs[prefix] == 0)])
            prefix = prefix[~dropped]
        self._touch(prefix)

    def restore(self, namespaces: Sequence[Namespace], found: survivors.Survivors) -> Ints:
        """Fills an empty index, and returns the entries in the order of `found`. Their slots are in place and apart."""
        table = self.table
        entries = table.add_born(found["birth"])
        for column in ("hash", "offset", "size", "checksum", "record", "note"):
            getattr(table, column)[entries] = found[column]
        table.state[entries] = State.READY
        table.sealed[entries] = table.suspect[entries] = True
        by_offset = entries[np.argsort(found["offset"])]
        self.slabs.adopt(table.offset[by_offset], table.size[by_offset])
        places = survivors.parents(found)
        table.parent[entries] = np.where(places >= 0, entries[places], ABSENT)
        np.add.at(table.children, entries[places[places >= 0]], 1)
        by_space = np.argsort(found["space"], kind="stable")
        numbers, starts = np.unique(found["space"][by_space], return_index=True)
        for number, members in zip(
            numbers.tolist(), np.split(entries[by_space], starts[1:]), strict=False
        ):
            table.space[members] = space = self.spaces.setdefault(
                namespaces[number], Space(namespaces[number])
            )
            space.entries.update(zip(table.hash[members].tolist(), members.tolist(), strict=True))
            self._tag(space, members)
        self._touch(entries[np.argsort(found["used"])[::-1]])
        return entries

    def insert(
        self, namespace: Namespace, hashes: Sequence[bytes], state: int, *, evict: bool
    ) -> Ints:
        """New entries, each with one reference, for as many leading `hashes` as there is room for."""
        size, table = namespace.entry_bytes, self.table
        offsets = self._slots(size, len(hashes), evict) if size <= self.slabs.largest else []
        entries = table.add(len(offsets))
        if offsets:
            space = self.spaces.setdefault(namespace, Space(namespace))
            space.entries.update(zip(hashes, entries.tolist(), strict=False))
            table.hash[entries] = np.fromiter(hashes, object, len(offsets))
            table.space[entries] = space
            table.note[entries] = None
            table.offset[entries] = sorted(offsets)
            table.size[entries] = size
            table.state[entries] = state
            table.parent[entries] = ABSENT
            table.refs[entries] = 1
            self._tag(space, entries)
            self.order.inserted(entries)
        return entries

    def link(self, newborn: Ints, parents: Ints) -> None:
        self.table.parent[newborn] = parents
        self.table.children[parents[parents != ABSENT]] += 1

    def drop(self, entries: Ints) -> None:
        """They are distinct, and in the index."""
        if len(entries):
            self._unlist(entries)
            self._free(entries[self.table.refs[entries] == 0])

    def unrecorded(self) -> Ints:
        """Sealed, but not in the pool file."""
        table = self.table
        return np.flatnonzero(table.sealed & (table.state == State.READY) & (table.record == 0))

    def hit_rates(self, factors: Sequence[float]) -> list[float] | None:
        """Estimates for pools of these multiples of the size. None until there is something to go by."""
        entries = self.slabs.capacity * self.slabs.count / max(1, self.slabs.used)
        return (
            self.order.history.hit_rates(
                [each * entries for each in factors], by_age=self.order.by_age
            )
            if entries
            else None
        )

    def check_integrity(self) -> None:
        table = self.table
        rows = np.flatnonzero(table.state).tolist()
        self.slabs.check_integrity([(int(table.offset[row]), int(table.size[row])) for row in rows])
        listed = [entry for space in self.spaces.values() for entry in space.entries.values()]
        assert sorted(listed) == np.flatnonzero(table.state > State.DROPPED).tolist()
        assert all(space.entries for space in self.spaces.values())
        assert (table.refs[table.state == State.FREE] == 0).all()
        assert (table.refs[table.state == State.DROPPED] > 0).all()
        children = Counter(map(table.parent_of, listed))
        for entry in listed:
            assert table.space[entry].entries[table.hash[entry]] == entry
            assert table.children[entry] == children[entry]
            assert (
                table.refs[entry]
                or children[entry]
                or entry in self.order
                or entry in self._overdue
            )

    def _tag(self, space: Space, entries: Ints) -> None:
        seed = xxh3_64_intdigest(
            f"{space.namespace.name} {space.namespace.group}".encode() + space.namespace.salt
        )
        tags = np.fromiter(
            map(xxh3_64_intdigest, self.table.hash[entries].tolist(), repeat(seed)),
            np.uint64,
            len(entries),
        )
        self.table.tag[entries] = tags >> np.uint64(1)
        self.order.history.make_room(
            self.slabs.capacity * self.slabs.count // max(1, self.slabs.used)
        )

    def _touch(self, prefix: Ints) -> None:
        self.order.touch(prefix)
        self._uses += len(prefix)
        self.table.used[prefix] = np.arange(self._uses, self._uses - len(prefix), -1)
        for witness in self.witnesses:
            witness.used(prefix)

    def _unlist(self, entries: Ints) -> None:
        for witness in self.witnesses:
            witness.dropping(entries)
        table, parents = self.table, self.table.parents_of(entries)
        for space, key in zip(
            table.space[entries].tolist(), table.hash[entries].tolist(), strict=True
        ):
            del space.entries[key]
            if not space.entries:
                del self.spaces[space.namespace]
        table.hash[entries] = table.space[entries] = table.note[entries] = None
        table.state[entries] = State.DROPPED
        self.order.forget(entries)
        for entry in entries.tolist() if self._overdue else ():
            self._overdue.pop(entry, None)
        parents = parents[table.state[parents] > State.DROPPED]
        np.subtract.at(table.children, parents, 1)
        for parent in parents[table.children[parents] == 0].tolist():
            if parent not in self.order:
                self._overdue[parent] = None

    def _free(self, entries: Ints) -> None:
        for offset in self.table.offset[entries].tolist():
            self.slabs.give(offset)
        self.table.remove(entries)

    def _slots(self, size: int, count: int, evict: bool) -> list[int]:
        table, offsets, in_vain = self.table, list[int](), 0
        while len(offsets) < count:
            if (offset := self.slabs.take(size)) is not None:
                offsets.append(offset)
                in_vain = 0
                continue
            if not (evict and len(victims := self._victims(size, count - len(offsets)))):
                break
            self._note_eviction(victims)
            if table.size.item(victims[0]) == size:
                self._unlist(victims)
                table.remove(victims)
                offsets += table.offset[victims].tolist()
                in_vain = 0
                continue
            self.drop(victims)
            in_vain += int(table.size[victims].sum())
            if in_vain > size + _PATIENCE_SLABS * self.slabs.slab_bytes:
                self._vacate(*self.slabs.span(table.offset.item(victims[0]), size))
                in_vain = 0
        return offsets

    def _victims(self, size: int, count: int) -> Ints:
        """The next to go, as many as can be told at once. They have one size, and at most the bytes that are wanted."""
        table = self.table
        while self._overdue:
            entry = self._overdue.popitem()[0]
            if not (table.refs[entry] or table.children[entry] or entry in self.order):
                return self._with_overdue_parents(entry, self._how_many(entry, size, count))
        while len(entries := self.order.first(max(count, _LOOK_AHEAD))):
            is_kept = (table.refs[entries] > 0) | (table.children[entries] > 0)
            if passed := _leading(is_kept):
                self.order.forget(entries[:passed])
            if passed < len(entries):
                entries = entries[passed:][: self._how_many(entries[passed], size, count)]
                parents, later = table.parents_of(entries[:-1]), entries[1:]
                is_parent = parents == later
                can_wait = (parents == ABSENT) | (
                    table.used[parents] > table.used[later]
                )  # it is not overdue
                follows = (is_parent | can_wait) & (table.children[later] == is_parent)
                follows &= (table.refs[later] == 0) & (table.size[later] == table.size[entries[0]])
                return entries[: 1 + _leading(follows)]
        return entries

    def _how_many(self, victim: int, size: int, count: int) -> int:
        """Slots of another size are given up slowly, since any one may be the last of its slab."""
        its_size: int = self.table.size.item(victim)
        return count if its_size == size else max(1, size // its_size)

    def _with_overdue_parents(self, entry: int, most: int) -> Ints:
        table, chain = self.table, [entry]
        while len(chain) < most and (entry := table.parent_of(entry)):
            if table.refs.item(entry) or table.children.item(entry) > 1 or entry in self.order:
                break
            chain.append(entry)
        return np.array(chain, np.int64)

    def _vacate(self, start: int, end: int) -> None:
        table = self.table
        inside = np.flatnonzero(
            (table.state != State.FREE) & (table.offset >= start) & (table.offset < end)
        )
        if not table.refs[inside].any():
            self._note_eviction(inside)
            self.drop(inside)

    def _note_eviction(self, entries: Ints) -> None:
        self.evictions += len(entries)
        for witness in self.witnesses:
            witness.evicting(entries)


def _leading(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
