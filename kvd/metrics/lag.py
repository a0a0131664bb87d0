"""Measures how late the event loop runs a timer. An idle daemon takes no samples."""

import asyncio
import time

from .counters import Counters

_SAMPLE_SECONDS = 0.05


class Lag:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._due: float | None = None

    def sample(self) -> None:
        if self._due is None:
            self._due = time.monotonic() + _SAMPLE_SECONDS
            asyncio.get_running_loop().call_later(_SAMPLE_SECONDS, self._observe, self._due)

    def _observe(self, due: float) -> None:
        self._counters.observe("loop_lag_seconds", max(0.0, time.monotonic() - due))
        self._due = None
