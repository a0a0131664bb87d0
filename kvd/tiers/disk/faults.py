"""Counts the disk's faults, and logs each kind at most once a minute."""

import logging
import time
from pathlib import Path

from kvd.metrics.counters import Counters
from kvd.metrics.reasons import DiskFault

_BETWEEN_WARNINGS = 60.0
log = logging.getLogger(__name__)


class Faults:
    def __init__(self, path: Path, counters: Counters) -> None:
        self._path = path
        self._counters = counters
        self._next_warning: dict[DiskFault, float] = {}

    def report(self, kind: DiskFault, what: str) -> None:
        self._counters.add("disk_errors", label=kind)
        now = time.monotonic()
        if now >= self._next_warning.get(kind, now):
            self._next_warning[kind] = now + _BETWEEN_WARNINGS
            log.warning("disk tier in %s: %s", self._path, what)
