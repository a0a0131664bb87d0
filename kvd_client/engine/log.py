"""Logging for a shim. The shim supplies the logger, so that lines appear in its engine's log."""

import logging
import re
import time

_QUIET_SECONDS = 60.0


class Throttled:
    """Logs each kind of warning once a minute, for trouble that every request would report."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._last_logged: dict[str, float] = {}

    def warning(self, message: str, *arguments: object) -> None:
        """Warnings that differ only in their numbers are of one kind."""
        now = time.monotonic()
        kind = re.sub(r"\d+", "", message % arguments)
        if kind not in self._last_logged or now > self._last_logged[kind] + _QUIET_SECONDS:
            self._last_logged[kind] = now
            self._log.warning(message, *arguments, stacklevel=2)
