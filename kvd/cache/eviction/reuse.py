"""The `reuse` policy: evict the entry with the lowest hit density, as LHD does.

An entry's kind is how often its key has come back, and `History` learns the hit density for each
kind and age. Within a kind the oldest entry has the lowest density. So there is one LRU queue for
each kind, and only the heads of the queues need to be compared. Equal densities are decided by
the last use, so with no evidence that the kinds differ, this is LRU.

Once a queue is chosen, it gives up all entries that one request used, which keeps the batches of
eviction large.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..entries import ABSENT, Ints
from ..table import Table
from .history import KINDS, History
from .recency import Marks, Recency


class _Rank(NamedTuple):
    """The lowest is evicted first."""

    density: float
    last_use: int


class _Choice(NamedTuple):
    """The entries that are being evicted: those of one kind that were used at one time."""

    kind: int
    used_at: int


class ReusePolicy:
    def __init__(self, table: Table, history: History) -> None:
        self._table = table
        self._history = history
        marks = Marks(KINDS)
        self._queues = [Recency(marks, kind) for kind in range(KINDS)]
        self._choice: _Choice | None = None

    def __contains__(self, entry: int) -> bool:
        return entry in self._queues[self._table.kind.item(entry)]

    def touch(self, prefix: Ints) -> None:
        for queue, members in self._by_queue(prefix):
            queue.touch(members)
        self._choice = None

    def forget(self, entries: Ints) -> None:
        for queue, members in self._by_queue(entries):
            queue.forget(members)

    def first(self, most: int) -> Ints:
        """The chosen request's entries, and more of that queue while they rank below all others."""
        heads = self._heads()
        if not heads:
            return np.zeros(0, np.int64)
        ranks = {kind: self._rank(kind, head) for kind, head in heads.items()}
        choice = self._choose(heads, ranks)
        entries = self._queues[choice.kind].oldest(most)
        del ranks[choice.kind]
        if not ranks:
            return entries

        rival = min(ranks.values())
        used_at = self._table.used_at[entries]
        density = self._history.density(choice.kind, used_at)
        is_older = self._table.used[entries] < rival.last_use
        is_lower = (density < rival.density) | ((density == rival.density) & is_older)
        leading: Ints = entries[np.logical_and.accumulate((used_at == choice.used_at) | is_lower)]
        return leading

    def hit_rates(self, capacities: Sequence[float]) -> list[float] | None:
        return self._history.hit_rates(capacities, by_age=False)

    def _heads(self) -> dict[int, int]:
        """The oldest entry of each kind that has any."""
        heads = {}
        for kind, queue in enumerate(self._queues):
            head = queue.peek()
            if head != ABSENT:
                heads[kind] = head
        return heads

    def _choose(self, heads: dict[int, int], ranks: dict[int, _Rank]) -> _Choice:
        """Stay with the last choice while any of its entries are left."""
        used_at = self._table.used_at
        last = self._choice
        if last and last.kind in heads and used_at.item(heads[last.kind]) == last.used_at:
            return last
        kind = min(ranks, key=ranks.__getitem__)
        self._choice = _Choice(kind, used_at.item(heads[kind]))
        return self._choice

    def _rank(self, kind: int, entry: int) -> _Rank:
        density = self._history.density(kind, self._table.used_at[entry])
        return _Rank(float(density), self._table.used.item(entry))

    def _by_queue(self, entries: Ints) -> list[tuple[Recency, Ints]]:
        kinds = self._table.kind[entries]
        present = np.bincount(kinds).nonzero()[0].tolist()
        if len(present) == 1:
            return [(self._queues[present[0]], entries)]
        return [(self._queues[kind], entries[kinds == kind]) for kind in present]
