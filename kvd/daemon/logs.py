"""Sets up the daemon's log, as plain text or as one JSON object per line."""

import faulthandler
import json
import logging
from datetime import UTC, datetime

from kvd.config.settings import Settings

_TEXT_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "time": time.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


def start(settings: Settings) -> None:
    """Send the log and Python's warnings to standard error."""
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(_JsonFormatter())
    else:
        handler.setFormatter(logging.Formatter(_TEXT_FORMAT))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    # Print every thread's stack after a crash, or when a watchdog sends SIGABRT.
    faulthandler.enable()
    set_level(settings)


def set_level(settings: Settings) -> None:
    logging.getLogger("kvd").setLevel(settings.log_level.upper())
