"""The settings of a running daemon, some of which a reload can change."""

from dataclasses import dataclass

from .settings import Settings


@dataclass
class LiveSettings:
    """Read `current` at each use of a setting that can be reloaded."""

    current: Settings
