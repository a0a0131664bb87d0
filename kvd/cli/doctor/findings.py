"""What the doctor's checks take and return."""

from enum import StrEnum
from typing import Any, NamedTuple

Status = dict[str, Any] | None
"""The running daemon's status, or None if no daemon answered.

Where there is a status, checks use it instead of the settings that the doctor was given.
"""


class Level(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    level: Level
    subject: str
    message: str
    fix: str | None = None


def ok(subject: str, message: str) -> Finding:
    return Finding(Level.OK, subject, message)


def warn(subject: str, message: str, fix: str | None = None) -> Finding:
    return Finding(Level.WARN, subject, message, fix)


def fail(subject: str, message: str, fix: str) -> Finding:
    return Finding(Level.FAIL, subject, message, fix)
