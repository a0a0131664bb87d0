"""The log, as plain text or as one JSON object a line."""

import faulthandler
import json
import logging
from datetime import UTC, datetime

from ..settings import Settings


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {
            "time": time,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(
            line | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {})
        )


def start(settings: Settings) -> None:
    handler, plain = (
        logging.StreamHandler(),
        logging.Formatter("%(asctime)s %(levelname)s %(message)s"),
    )
    handler.setFormatter(_Json() if settings.log_format == "json" else plain)
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    faulthandler.enable()  # so that a crash, or a watchdog's SIGABRT, says where each thread was
    set_level(settings)


def set_level(settings: Settings) -> None:
    logging.getLogger("kvd").setLevel(settings.log_level.upper())
