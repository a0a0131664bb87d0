"""Least recently used order, updated a whole prefix at a time."""

import numpy as np

from .table import ABSENT, Ints

_OUT = -1
_SCAN = 256


class Recency:
    """A log of uses, oldest first. Only an entry's latest record counts, so a use is one array write."""

    def __init__(self) -> None:
        self._log = np.zeros(0, np.int32)
        self._latest = np.zeros(0, np.int32)  # by entry, its place in the log
        self._head = self._tail = 0

    def __contains__(self, entry: int) -> bool:
        return entry < len(self._latest) and self._latest.item(entry) != _OUT

    def touch(self, prefix: Ints) -> None:
        """Makes `prefix` the most recently used, its head last of all."""
        if not len(prefix):
            return
        if (highest := int(prefix.max())) >= len(self._latest):
            extra = highest + highest // 4 + 1 - len(self._latest)
            self._latest = np.concatenate([self._latest, np.full(extra, _OUT, np.int32)])
        if self._tail + len(prefix) > len(self._log):
            self._compact(len(prefix))
        start, self._tail = self._tail, self._tail + len(prefix)
        self._log[start : self._tail] = prefix[::-1]
        self._latest[prefix] = np.arange(self._tail - 1, start - 1, -1)

    def forget(self, entries: Ints) -> None:
        if self._head < self._tail:
            self._latest[entries[entries < len(self._latest)]] = _OUT

    def peek(self) -> int:
        """The least recently used entry, or ABSENT."""
        while self._head < self._tail:
            entry: int = self._log.item(self._head)
            if self._latest.item(entry) == self._head:
                return entry
            self._head += 1
            if (
                self._head < self._tail
                and self._latest.item(self._log.item(self._head)) == self._head
            ):
                continue
            end = min(self._head + _SCAN, self._tail)
            current = self._current(end)
            self._head = int(current[0]) if len(current) else end
        return ABSENT

    def oldest(self, most: int) -> Ints:
        """At least one, unless it is empty."""
        self.peek()
        return self._log[self._current(min(self._head + most, self._tail))].astype(np.int64)

    def _current(self, end: int) -> Ints:
        places = np.arange(self._head, end)
        current: Ints = places[self._latest[self._log[self._head : end]] == places]
        return current

    def _compact(self, room: int) -> None:
        entries = self._log[self._current(self._tail)]
        self._head, self._tail = 0, len(entries)
        self._log = np.concatenate([entries, np.zeros(2 * len(entries) + 16 * room, np.int32)])
        self._latest[entries] = np.arange(len(entries))
