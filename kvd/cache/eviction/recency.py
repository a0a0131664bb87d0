"""A queue in least recently used order, which is updated a whole prefix at a time.

A linked list would cost several Python operations for each entry. This is a log of uses instead,
oldest first, and a use appends to it. Only an entry's latest position in the log is current. The
stale ones are skipped when the log is read, and removed when it is full.

What must stay true: an entry is in the queue if and only if its *mark* names this queue and a
position, and that position is between `_head` and `_tail`.
"""

import numpy as np

from ..entries import ABSENT, Ints

_NOT_QUEUED = -1
_SCAN = 256  # positions that one step skips at most


class Marks:
    """Each entry's queue and position. Queues that never have an entry in common can share them."""

    def __init__(self, queues: int = 1) -> None:
        self.queues = queues
        self.by_entry = np.zeros(0, np.int32)

    def make_room(self, highest_entry: int) -> None:
        if highest_entry >= len(self.by_entry):
            extra = highest_entry + highest_entry // 4 + 1 - len(self.by_entry)
            self.by_entry = np.concatenate([self.by_entry, np.full(extra, _NOT_QUEUED, np.int32)])


class Recency:
    def __init__(self, marks: Marks | None = None, number: int = 0) -> None:
        """`number` tells this queue from the others that share `marks`."""
        self._marks = marks or Marks()
        self._number = number
        self._log = np.zeros(0, np.int32)
        self._head = 0
        self._tail = 0

    def __contains__(self, entry: int) -> bool:
        marks = self._marks.by_entry
        mark: int = marks.item(entry) if entry < len(marks) else _NOT_QUEUED
        return mark != _NOT_QUEUED and mark % self._marks.queues == self._number

    def touch(self, prefix: Ints) -> None:
        """Make these entries the most recently used, with the first as the most recent of all."""
        if not len(prefix):
            return
        self._marks.make_room(int(prefix.max()))
        if self._tail + len(prefix) > len(self._log):
            self._compact(len(prefix))
        start = self._tail
        self._tail += len(prefix)
        self._log[start : self._tail] = prefix[::-1]
        self._marks.by_entry[prefix[::-1]] = self._marks_of(start, self._tail)

    def forget(self, entries: Ints) -> None:
        """None of them is in another queue that shares the marks."""
        if self._head < self._tail:
            marks = self._marks.by_entry
            marks[entries[entries < len(marks)]] = _NOT_QUEUED

    def peek(self) -> int:
        """The least recently used entry, or ABSENT."""
        stale = 0
        while self._head < self._tail:
            entry: int = self._log.item(self._head)
            if self._marks.by_entry.item(entry) == self._mark_of(self._head):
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
        marks = self._marks.by_entry[self._log[self._head : end]]
        return self._head + np.flatnonzero(marks == self._marks_of(self._head, end))

    def _mark_of(self, position: int) -> int:
        return position * self._marks.queues + self._number

    def _marks_of(self, start: int, end: int) -> Ints:
        return np.arange(self._mark_of(start), self._mark_of(end), self._marks.queues)

    def _compact(self, room: int) -> None:
        entries = self._log[self._current_positions(self._tail)]
        self._head = 0
        self._tail = len(entries)
        self._log = np.zeros(2 * len(entries) + 16 * room, np.int32)
        self._log[: len(entries)] = entries
        self._marks.by_entry[entries] = self._marks_of(0, len(entries))
