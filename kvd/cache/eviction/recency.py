"""A queue in least recently used order, which is updated a whole prefix at a time.

A linked list would cost several Python operations for each entry. This is a log of uses instead,
oldest first, and a use appends to it. Only an entry's latest position in the log is current. The
stale ones are skipped when the log is read, and removed when it is full.

What must stay true: an entry is in the queue if and only if its *mark* names this queue and a
position, and that position is between `_head` and `_tail`.
"""

import numpy as np

from ..entries import ABSENT, Ints, extended

_NOT_QUEUED = -1
_SCAN = 256  # positions that one step skips at most


class Marks:
    """Each entry's queue and position. Queues that never have an entry in common can share them."""

    def __init__(self) -> None:
        self.position = np.zeros(0, np.int32)
        self.queue = np.zeros(0, np.uint8)

    def make_room(self, highest_entry: int) -> None:
        if highest_entry >= len(self.position):
            extra = highest_entry + highest_entry // 4 + 1 - len(self.position)
            self.position = np.concatenate([self.position, np.full(extra, _NOT_QUEUED, np.int32)])
            self.queue = extended(self.queue, extra)


class Recency:
    def __init__(self, marks: Marks | None = None, number: int = 0) -> None:
        """`number` tells this queue from the others that share `marks`."""
        self._marks = marks or Marks()
        self._number = number
        self._log = np.zeros(0, np.int32)
        self._head = 0
        self._tail = 0

    def __contains__(self, entry: int) -> bool:
        marks = self._marks
        if entry >= len(marks.position) or marks.position.item(entry) == _NOT_QUEUED:
            return False
        return bool(marks.queue.item(entry) == self._number)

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
        self._marks.position[prefix[::-1]] = np.arange(start, self._tail)
        self._marks.queue[prefix] = self._number

    def forget(self, entries: Ints) -> None:
        """None of them is in another queue that shares the marks."""
        if self._head < self._tail:
            positions = self._marks.position
            positions[entries[entries < len(positions)]] = _NOT_QUEUED

    def peek(self) -> int:
        """The least recently used entry, or ABSENT."""
        stale = 0
        while self._head < self._tail:
            entry: int = self._log.item(self._head)
            if self._marks.position.item(entry) == self._head and entry in self:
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
        entries = self._log[self._head : end]
        is_current = self._marks.position[entries] == np.arange(self._head, end)
        is_current &= self._marks.queue[entries] == self._number
        return self._head + np.flatnonzero(is_current)

    def _compact(self, room: int) -> None:
        entries = self._log[self._current_positions(self._tail)]
        self._head = 0
        self._tail = len(entries)
        self._log = np.zeros(2 * len(entries) + 4 * room, np.int32)
        self._log[: len(entries)] = entries
        self._marks.position[entries] = np.arange(len(entries))
