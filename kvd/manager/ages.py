"""Measures the time from an entry's last use until its eviction."""

import time
from bisect import bisect_right
from collections import Counter

from kvd.cache.entries import Ints, Listener
from kvd.cache.view import CacheView
from kvd.metrics.counters import Counters

_BETWEEN_MARKS = 0.25
_MOST_MARKS = 4096


class EvictionAges(Listener):
    """The cache's clock counts uses. Marks of its reading at known times turn that into seconds."""

    def __init__(self, cache: CacheView, counters: Counters) -> None:
        self._cache = cache
        self._counters = counters
        self._uses = [0]
        self._times = [time.monotonic()]

    def used(self, entries: Ints) -> None:
        now = time.monotonic()
        if now > self._times[-1] + _BETWEEN_MARKS and len(entries):
            self._uses.append(self._cache.last_uses(entries[-1:]).item())
            self._times.append(now)
            if len(self._uses) > _MOST_MARKS:
                self._thin(now)

    def evicting(self, entries: Ints) -> None:
        now = time.monotonic()
        last_uses = self._cache.last_uses(entries).tolist()
        marks = Counter(bisect_right(self._uses, use) - 1 for use in last_uses)
        for mark, count in marks.items():
            self._counters.observe("eviction_age_seconds", now - self._times[mark], count=count)

    def _thin(self, now: float) -> None:
        """Keep enough marks for every age to be right within a hundredth."""
        kept = [0]
        for mark, when in enumerate(self._times):
            if when - self._times[kept[-1]] > (now - when) / 100:
                kept.append(mark)
        self._uses = [self._uses[mark] for mark in kept]
        self._times = [self._times[mark] for mark in kept]
