"""The order of eviction: one queue by recency for each kind of entry, and the least worth of their heads goes.

With no evidence that the kinds differ, that is LRU. Demoted entries go before all others, unless they are used again.
"""

import numpy as np

from .history import KINDS, History
from .recency import Recency
from .table import Ints, Table

POLICIES = ("reuse", "lru")


class Order:
    def __init__(self, table: Table, policy: str) -> None:
        self.history = History()
        self.by_age = policy == "lru"
        self._table = table
        self._queues = [Recency() for _ in range(KINDS)]
        self._demoted = Recency()
        self._hits: list[Ints] = []
        self._chosen = (
            0,
            -1,
        )  # the queue that is being evicted from, and the time of that run of entries

    def __contains__(self, entry: int) -> bool:
        return entry in self._queue_of(entry) or entry in self._demoted

    def inserted(self, entries: Ints) -> None:
        self._table.kind[entries] = self.history.access(self._table.tag[entries], 0)

    def tick(self) -> None:
        self._count_hits()
        self.history.tick()

    def hit(self, entries: Ints) -> None:
        """They are held, so counting them can wait until the lookup has been answered."""
        self._hits.append(entries)

    def touch(self, prefix: Ints) -> None:
        self._count_hits()
        self._table.used_at[prefix] = self.history.now
        self._demoted.forget(prefix)
        for queue, members in self._by_queue(prefix):
            queue.touch(members)
        self._chosen = (0, -1)

    def demote(self, entries: Ints) -> None:
        """They go in the order given."""
        self._demoted.touch(entries[::-1])

    def forget(self, entries: Ints) -> None:
        self._demoted.forget(entries)
        for queue, members in self._by_queue(entries):
            queue.forget(members)

    def first(self, most: int) -> Ints:
        """The next to evict. A queue, once chosen, gives a whole request's, and more while it ranks lowest."""
        if self._demoted.peek():
            return self._demoted.oldest(most)
        if self.by_age:
            return self._queues[0].oldest(most)
        table, (kind, used_at) = self._table, self._chosen
        heads = {kind: head for kind, queue in enumerate(self._queues) if (head := queue.peek())}
        if not heads:
            return np.zeros(0, np.int64)
        ranks = {kind: self._rank(kind, head) for kind, head in heads.items()}
        if not (kind in heads and table.used_at.item(heads[kind]) == used_at):
            kind = min(ranks, key=ranks.__getitem__)
            self._chosen = kind, used_at = kind, table.used_at.item(heads[kind])
        del ranks[kind]
        entries = self._queues[kind].oldest(most)
        if not ranks:
            return entries
        (rival_worth, rival_used), times = min(ranks.values()), table.used_at[entries]
        worth = self.history.worth(kind, times)
        is_lower = (worth < rival_worth) | (
            (worth == rival_worth) & (table.used[entries] < rival_used)
        )
        run: Ints = entries[np.logical_and.accumulate((times == used_at) | is_lower)]
        return run

    def _count_hits(self) -> None:
        table = self._table
        while self._hits:
            entries = self._hits.pop()
            self.forget(entries)
            table.kind[entries] = self.history.access(table.tag[entries], table.kind[entries] + 1)

    def _rank(self, kind: int, entry: int) -> tuple[float, int]:
        return float(self.history.worth(kind, self._table.used_at[entry])), self._table.used.item(
            entry
        )

    def _queue_of(self, entry: int) -> Recency:
        return self._queues[0 if self.by_age else self._table.kind.item(entry)]

    def _by_queue(self, entries: Ints) -> list[tuple[Recency, Ints]]:
        kinds = self._table.kind[entries] * (not self.by_age)
        present = np.bincount(kinds).nonzero()[0].tolist()
        return [
            (self._queues[kind], entries[kinds == kind] if len(present) > 1 else entries)
            for kind in present
        ]
