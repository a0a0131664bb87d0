"""Two measurements of time that cost an idle daemon nothing."""

import asyncio
import time
from bisect import bisect_right
from collections import Counter
from itertools import repeat

from .cache.index import Witness
from .cache.table import Ints, Table
from .counters import Counters

_LAG_SAMPLE = 0.05
_BETWEEN_MARKS = 0.25
_MOST_MARKS = 4096


class Lag:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._due = 0.0

    def sample(self) -> None:
        if not self._due:
            self._due = time.monotonic() + _LAG_SAMPLE
            asyncio.get_running_loop().call_later(_LAG_SAMPLE, self._observe)

    def _observe(self) -> None:
        self._counters.observe("loop_lag_seconds", max(0.0, time.monotonic() - self._due))
        self._due = 0


class Ages(Witness):
    """The cache's clock counts uses. Marks of what it read at which time turn that into seconds."""

    def __init__(self, table: Table, counters: Counters) -> None:
        self._table = table
        self._counters = counters
        self._uses, self._times = [0], [time.monotonic()]

    def used(self, entries: Ints) -> None:
        if (now := time.monotonic()) > self._times[-1] + _BETWEEN_MARKS and len(entries):
            self._uses.append(self._table.used.item(entries[-1]))
            self._times.append(now)
            if len(self._uses) > _MOST_MARKS:
                self._thin(now)

    def evicting(self, entries: Ints) -> None:
        now, marks = (
            time.monotonic(),
            map(bisect_right, repeat(self._uses), self._table.used[entries].tolist()),
        )
        for mark, count in Counter(marks).items():
            self._counters.observe("eviction_age_seconds", now - self._times[mark - 1], count=count)

    def _thin(self, now: float) -> None:
        """Keeps every age right to within a hundredth."""
        kept = [0]
        for mark, when in enumerate(self._times):
            if when - self._times[kept[-1]] > (now - when) / 100:
                kept.append(mark)
        self._uses, self._times = (
            [self._uses[each] for each in kept],
            [self._times[each] for each in kept],
        )
