"""Which entry has which key and slot, and which one goes when room is needed.

Entries form a tree of prefixes: a block's parent is the block before it. Eviction takes the first
entry in the eviction order that has no reference and no child, so a prefix loses its tail first.

An entry that cannot be evicted when its turn comes is taken out of the order. If it had a
reference, it returns when that is released. If it had children, it becomes *overdue* when the last
of them goes, and is then evicted before all others, unless it is used again first.

What must stay true:
- An entry with a reference keeps its slot, even after it has been dropped from the index.
- An entry with no reference and no child is in the order or overdue, so it can be evicted.
- An entry is linked to its parent only when it is inserted, so the links cannot form a cycle.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kvd_client.layout import Namespace

from .entries import ABSENT, Ints, Listener, Mask, State
from .eviction import DEFAULT_POLICY
from .eviction.order import EvictionOrder
from .restored import NO_PARENT, RestoredEntries
from .slabs import Slabs, Span
from .view import CacheView

# Evicting entries of another size helps only when a slab empties. After this many slabs' worth
# in vain, one is emptied outright: otherwise a new model could flush most of a scattered pool.
_PATIENCE_SLABS = 4
_LOOK_AHEAD = 64  # entries of the order that are examined at once
_MOST_ANCESTORS = 1 << 13  # Following that many links holds the event loop for some milliseconds.


class Index(CacheView):
    def __init__(self, chunks: Sequence[tuple[int, int]], policy: str = DEFAULT_POLICY) -> None:
        super().__init__()
        self.slabs = Slabs(chunks)
        self.evictions = 0
        self.listeners: list[Listener] = []
        self._uses = 0
        self._order = EvictionOrder(self._table, policy)
        self._overdue: dict[int, None] = {}  # an ordered set

    def drop(self, entries: Ints) -> None:
        """Remove entries from the index. They must be distinct, and in it."""
        if len(entries):
            self._unlist(entries)
            self._free(entries[self._table.refs[entries] == 0])

    def hit_rates(self, factors: Sequence[float]) -> list[float] | None:
        """Estimates for pools of these multiples of the size, or None with nothing to go by."""
        entries = self._entries_when_full()
        if not entries:
            return None
        return self._order.hit_rates([factor * entries for factor in factors])

    def check_integrity(self) -> None:
        table = self._table
        has_slot = table.state != State.FREE
        starts = table.offset[has_slot]
        ends = starts + table.size[has_slot]
        self.slabs.check_integrity(list(map(Span, starts.tolist(), ends.tolist())))
        listed = table.by_key.rows()
        assert sorted(listed) == self.all_entries().tolist()
        assert self.counts() == Counter(self.namespaces(self.all_entries()))
        for keys in self.keys(self.all_entries()):
            assert (self.find(keys.namespace, keys.hashes) == keys.entries).all()
        assert (table.refs[table.state == State.FREE] == 0).all()
        assert (table.refs[table.state == State.DROPPED] > 0).all()
        children = Counter(map(table.parent_of, listed))
        for entry in listed:
            assert table.children[entry] == children[entry]
            if not table.refs[entry] and not children[entry]:
                assert entry in self._order or entry in self._overdue

    # Entries of an earlier run

    def restore(self, namespaces: Sequence[Namespace], found: RestoredEntries) -> Ints:
        """Move `found` into an empty index, and return the entries in the same order.

        Its keys are distinct. Its slots are sorted and apart, and each lies within a chunk.
        """
        self.slabs.adopt(found.offset, found.size)
        entries = self._add_restored_rows(namespaces, found)
        self._touch(entries[np.argsort(found.used)[::-1]])
        self._order.expect(int(self._entries_when_full()))
        found.clear()
        return entries

    def _add_restored_rows(self, namespaces: Sequence[Namespace], found: RestoredEntries) -> Ints:
        table = self._table
        parents = found.parent_positions()
        rows = table.add_restored(found.generation)
        entries = np.arange(rows.start, rows.stop)
        numbers = np.zeros(len(namespaces), np.int64)
        for position, count in enumerate(np.bincount(found.space).tolist()):
            if count:
                numbers[position] = self._spaces.add_entries(namespaces[position], count)
        table.keys.set(entries, numbers[found.space], found.hash.tolist())
        table.by_key.insert(entries)
        table.offset[rows] = found.offset
        table.size[rows] = found.size
        table.checksum[rows] = found.checksum
        table.event_metadata[rows] = found.event_metadata
        table.state[rows] = State.READY
        table.sealed[rows] = True
        table.unverified[rows] = True
        has_parent = parents != NO_PARENT
        table.parent[rows] = np.where(has_parent, entries[parents], ABSENT)
        table.children[rows] = np.bincount(parents[has_parent], minlength=len(entries))
        return entries

    # References

    def _hold(self, entries: Ints) -> None:
        """Take a reference on each of `entries`, which are distinct."""
        self._table.refs[entries] += 1

    def _release(self, prefix: Ints) -> None:
        """Give references back. This is what counts as a use."""
        table = self._table
        table.refs[prefix] -= 1
        dropped = table.state[prefix] == State.DROPPED
        if dropped.any():
            self._free(prefix[dropped & (table.refs[prefix] == 0)])
            prefix = prefix[~dropped]
        self._touch(prefix)

    def _touch(self, prefix: Ints) -> None:
        """Record a use. The first entry is the most recent, so a tail is older than its head."""
        self._order.touch(prefix)
        self._uses += len(prefix)
        self._table.used[prefix] = np.arange(self._uses, self._uses - len(prefix), -1)
        for listener in self.listeners:
            listener.used(prefix)

    # Inserting and removing

    def _insert(
        self, namespace: Namespace, hashes: Sequence[bytes], state: int, *, evict: bool
    ) -> Ints:
        """Make an entry with one reference for each leading hash that there is room for."""
        table = self._table
        size = namespace.entry_bytes
        offsets = self._take_slots(size, len(hashes), evict=evict)
        if not offsets:
            return np.zeros(0, np.int64)
        entries = table.add(len(offsets))
        space = self._spaces.add_entries(namespace, len(entries))
        table.keys.set(entries, space, hashes[: len(entries)])
        table.by_key.insert(entries)
        table.event_metadata[entries] = None
        table.offset[entries] = sorted(offsets)
        table.size[entries] = size
        table.state[entries] = state
        table.parent[entries] = ABSENT
        table.refs[entries] = 1
        self._order.expect(int(self._entries_when_full()))
        self._order.inserted(entries)
        return entries

    def _link(self, new_entries: Ints, parents: Ints) -> None:
        self._table.parent[new_entries] = parents
        self._table.children[parents[parents != ABSENT]] += 1

    def _unshared_ancestors(self, entry: int) -> Ints:
        """The nearest entries that lead to this one and to no other, from the head on."""
        table = self._table
        ancestors: list[int] = []
        parent = table.parent_of(entry)
        while parent != ABSENT and table.children.item(parent) == 1:
            ancestors.append(parent)
            if len(ancestors) == _MOST_ANCESTORS:
                break
            parent = table.parent_of(parent)
        return np.array(ancestors[::-1], np.int64)

    def _unlist(self, entries: Ints) -> None:
        """Take the entries out of the index and the order. They keep their rows and slots."""
        for listener in self.listeners:
            listener.dropping(entries)
        table = self._table
        parents = table.parents_of(entries)
        table.by_key.remove(entries)
        for space, count in Counter(table.keys.space[entries].tolist()).items():
            self._spaces.remove_entries(space, count)
        table.event_metadata[entries] = None
        table.state[entries] = State.DROPPED
        self._order.forget(entries)
        if self._overdue:
            for entry in entries.tolist():
                self._overdue.pop(entry, None)

        parents = parents[table.state[parents] > State.DROPPED]
        np.subtract.at(table.children, parents, 1)
        for parent in parents[table.children[parents] == 0].tolist():
            if parent not in self._order:
                self._overdue[parent] = None

    def _free(self, entries: Ints) -> None:
        for offset in self._table.offset[entries].tolist():
            self.slabs.give(offset)
        self._table.remove(entries)

    def _entries_when_full(self) -> float:
        """How many entries of today's average size the pool holds."""
        return self.slabs.capacity * self.slabs.count / max(1, self.slabs.used)

    # Eviction

    def _take_slots(self, size: int, count: int, *, evict: bool) -> list[int]:
        """Return the offsets of up to `count` slots."""
        if size > self.slabs.largest:
            return []
        table = self._table
        offsets: list[int] = []
        bytes_in_vain = 0
        while len(offsets) < count:
            offset = self.slabs.take(size)
            if offset is not None:
                offsets.append(offset)
                bytes_in_vain = 0
                continue
            if not evict:
                break
            victims = self._next_victims(size, count - len(offsets))
            if not len(victims):
                break
            self._announce_eviction(victims)
            if table.size.item(victims[0]) == size:  # their slots can be taken as they are
                self._unlist(victims)
                table.remove(victims)
                offsets += table.offset[victims].tolist()
                bytes_in_vain = 0
                continue
            self.drop(victims)
            bytes_in_vain += int(table.size[victims].sum())
            if bytes_in_vain > size + _PATIENCE_SLABS * self.slabs.slab_bytes:
                self._vacate(self.slabs.span(table.offset.item(victims[0]), size))
                bytes_in_vain = 0
        return offsets

    def _next_victims(self, size: int, count: int) -> Ints:
        """The next entries to evict for `count` slots of `size`, as many as can be told at once.

        They have one size, and at most the bytes that are wanted, unless there is only one.
        """
        table = self._table
        while self._overdue:
            entry, _ = self._overdue.popitem()
            if not (table.refs[entry] or table.children[entry] or entry in self._order):
                return self._with_overdue_parents(entry, self._most_victims(entry, size, count))
        while True:
            entries = self._order.first(max(count, _LOOK_AHEAD))
            if not len(entries):
                return entries
            passed_over = _count_leading((table.refs[entries] > 0) | (table.children[entries] > 0))
            if passed_over:
                self._order.forget(entries[:passed_over])
                entries = entries[passed_over:]
            if len(entries):
                return self._evictable_run(entries[: self._most_victims(entries[0], size, count)])

    def _evictable_run(self, entries: Ints) -> Ints:
        """The leading entries that would also go one at a time. The first is evictable."""
        table = self._table
        parents = table.parents_of(entries[:-1])
        later = entries[1:]
        is_parent = parents == later
        # Otherwise the parent of the entry before may be overdue, and would have to go first.
        parent_can_wait = (parents == ABSENT) | (table.used[parents] > table.used[later])
        has_no_other_child = table.children[later] == is_parent
        follows = (is_parent | parent_can_wait) & has_no_other_child
        follows &= (table.refs[later] == 0) & (table.size[later] == table.size[entries[0]])
        return entries[: 1 + _count_leading(follows)]

    def _most_victims(self, victim: int, size: int, count: int) -> int:
        """Slots of another size are given up slowly, since any one may be the last of its slab."""
        victim_size: int = self._table.size.item(victim)
        return count if victim_size == size else max(1, size // victim_size)

    def _with_overdue_parents(self, entry: int, most: int) -> Ints:
        """The entry, and those of its ancestors that would each become overdue in turn."""
        table = self._table
        chain = [entry]
        while len(chain) < most:
            parent = table.parent_of(chain[-1])
            if parent == ABSENT:
                break
            if table.refs.item(parent) or table.children.item(parent) > 1 or parent in self._order:
                break
            chain.append(parent)
        return np.array(chain, np.int64)

    def _vacate(self, span: Span) -> None:
        """Evict every entry in this range of the pool, unless one of them has a reference."""
        table = self._table
        is_inside = (table.offset >= span.start) & (table.offset < span.end)
        inside = np.flatnonzero(is_inside & (table.state != State.FREE))
        if not table.refs[inside].any():
            self._announce_eviction(inside)
            self.drop(inside)

    def _announce_eviction(self, entries: Ints) -> None:
        self.evictions += len(entries)
        for listener in self.listeners:
            listener.evicting(entries)


def _count_leading(flags: Mask) -> int:
    """How many are true before the first that is false."""
    return len(flags) if flags.all() else int(flags.argmin())
