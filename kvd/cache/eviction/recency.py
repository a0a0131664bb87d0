"""A queue in least recently used order, which is updated a whole prefix at a time.

A linked list would cost several Python operations for each entry. This is a log of uses instead,
oldest first, and a use appends to it. Only an entry's latest position in the log is current. The
stale ones are skipped when the log is read, and removed when it is full.

What must stay true: an entry is in the queue if and only if `_latest` has a position for it, and
that position is between `_head` and `_tail`.
"""

import numpy as np

from ..entries import ABSENT, Ints

_NOT_QUEUED = -1
_SCAN = 256  # positions that one step skips at most


class Recency:
    def __init__(self) -> None:
        self._log = np.zeros(0, np.int32)
        self._latest = np.zeros(0, np.int32)  # by entry, its current position in the log
        self._head = 0
        self._tail = 0

    def __contains__(self, entry: int) -> bool:
        return entry < len(self._latest) and self._latest.item(entry) != _NOT_QUEUED

    def touch(self, prefix: Ints) -> None:
        """Make these entries the most recently used, with the first as the most recent of all."""
        if not len(prefix):
            return
        highest = int(prefix.max())
        if highest >= len(self._latest):
            extra = highest + highest // 4 + 1 - len(self._latest)
            self._latest = np.concatenate([self._latest, np.full(extra, _NOT_QUEUED, np.int32)])
        if self._tail + len(prefix) > len(self._log):
            self._compact(len(prefix))
        start = self._tail
        self._tail += len(prefix)
        self._log[start : self._tail] = prefix[::-1]
        self._latest[prefix] = np.arange(self._tail - 1, start - 1, -1)

    def forget(self, entries: Ints) -> None:
        if self._head < self._tail:
            self._latest[entries[entries < len(self._latest)]] = _NOT_QUEUED

    def peek(self) -> int:
        """The least recently used entry, or ABSENT."""
        stale = 0
        while self._head < self._tail:
            entry: int = self._log.item(self._head)
            if self._latest.item(entry) == self._head:
                return entry
            self._head += 1
            stale += 1
            if stale > 1:  # stale positions come alone or in long runs
                end = min(self._head + _SCAN, self._tail)
                current = self._current_positions(end)
                self._head = int(current[0]) if len(current) else end
        return ABSENT

    def oldest(self, most: int) -> Ints:
        """The least recently used entries. There is at least one, unless the queue is empty."""
        self.peek()  # moves the head to a current position
        end = min(self._head + most, self._tail)
        return self._log[self._current_positions(end)].astype(np.int64)

    def _current_positions(self, end: int) -> Ints:
        positions = np.arange(self._head, end)
        current: Ints = positions[self._latest[self._log[self._head : end]] == positions]
        return current

    def _compact(self, room: int) -> None:
        entries = self._log[self._current_positions(self._tail)]
        self._head = 0
        self._tail = len(entries)
        self._log = np.zeros(2 * len(entries) + 16 * room, np.int32)
        self._log[: len(entries)] = entries
        self._latest[entries] = np.arange(len(entries))
