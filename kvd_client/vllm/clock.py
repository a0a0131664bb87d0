"""Times vLLM's steps from the scheduler's side."""

import time
from typing import Any


class StepClock:
    """Steps may overlap. One begins when it is planned, or when the one before it has ended."""

    def __init__(self) -> None:
        self.planned_at = 0.0  # of the newest step
        self._newest_unfinished: Any = None
        self._began_at = 0.0  # of the oldest unfinished step

    def plan(self, step: Any) -> None:
        self.planned_at = time.monotonic()
        if self._newest_unfinished is None:
            self._began_at = self.planned_at
        self._newest_unfinished = step

    def finish(self, step: Any) -> float:
        """Returns the seconds that the step has taken."""
        now = time.monotonic()
        seconds = now - self._began_at
        self._began_at = now
        if step is self._newest_unfinished:
            self._newest_unfinished = None
        return seconds
