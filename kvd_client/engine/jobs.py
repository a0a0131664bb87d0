"""The copies that a scheduler asks of its workers, and what the workers report of them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from ..wire import About

NULL_BLOCK = 0
"""The id that stands in a block table for a block that has left the window. It holds no KV."""


class LoadRefusal(StrEnum):
    """Why a load fails without reaching the daemon. The values appear in the log."""

    OTHER_PREFIX = "the engine has taken another prefix than the one offered"
    OTHER_WEIGHTS = "the weights or the adapter have changed"


class Target(NamedTuple):
    """Whose KV a job copies. A worker refuses the job if it computes with something else."""

    namespace: str
    salt: bytes


class LoadPart(NamedTuple):
    group: int
    start: int  # the number of the first block within the hit
    block_ids: list[int]


class StorePart(NamedTuple):
    group: int
    hashes: list[bytes]
    parent: bytes | None
    chained: bool
    block_ids: list[int]
    start: int  # the number of the first block within the request
    # These three are set only if somebody listens to KV events.
    tokens: list[int] | None = None
    extra_keys: list[Any] | None = None
    about: About | None = None


@dataclass(frozen=True)
class LoadJob:
    number: int
    boot: int
    target: Target
    request_id: str
    hit_id: int
    parts: list[LoadPart]
    refusal: LoadRefusal | None = None  # The engine waits for this load, so it is sent to fail.


@dataclass(frozen=True)
class StoreJob:
    number: int
    boot: int
    target: Target
    parts: list[StorePart]


@dataclass
class JobReports:
    """Job numbers. Each rank lists each job exactly once in `ended`."""

    ended: list[int] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)  # These have not ended, and may still write.

    def merged(self, other: "JobReports") -> "JobReports":
        return JobReports(self.ended + other.ended, self.overdue + other.overdue)
