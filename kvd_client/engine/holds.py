"""References on the engine blocks that the daemon may read or write.

Every job takes a reference on its blocks, so the engine cannot reuse them even if their request
ends. The number of references is limited, which leaves the engine blocks to run on while the daemon
is frozen.

What must stay true: a block is given back only when every rank has reported that the copy has
ended. A deadline is not enough, because a frozen daemon can wake up and write.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..hits import Hit
from .jobs import JobReports


class EngineBlocks(Protocol):
    """The engine's allocator of KV blocks. A shim implements this."""

    def table(self, request_id: str) -> Sequence[list[int]]:
        """For each cache group, the ids of the request's blocks in order."""

    def retain(self, block_ids: Sequence[int]) -> None:
        """Adds a reference to each block, so that the engine does not reuse it."""

    def release(self, block_ids: Sequence[int]) -> None:
        """Drops the references that one call of `retain` has added."""


@dataclass
class _Hold:
    block_ids: list[int]
    hit: Hit | None
    ranks_left: int


class Holds:
    def __init__(self, blocks: EngineBlocks, limit: int, ranks: int) -> None:
        self.held = 0
        self.newest_job = 0
        self._blocks = blocks
        self._limit = limit
        self._ranks = ranks
        self._holds: dict[int, _Hold] = {}  # by job
        self._within_deadline: set[int] = set()

    @property
    def room(self) -> int:
        """How many more blocks may be held."""
        return self._limit - self.held

    @property
    def ending_soon(self) -> bool:
        """Whether some copy is within its deadline."""
        return bool(self._within_deadline)

    def block_ids(self) -> list[int]:
        """The held blocks. A block appears once for every reference on it."""
        return [block_id for hold in self._holds.values() for block_id in hold.block_ids]

    def awaits(self, job: int) -> bool:
        """Whether `job` or an older one is under way and within its deadline."""
        return any(number <= job for number in self._within_deadline)

    def take(self, block_ids: list[int], hit: Hit | None = None) -> int:
        """Holds the blocks, and the hit of a load, for a new job. Returns the job's number."""
        self._blocks.retain(block_ids)
        self.held += len(block_ids)
        self.newest_job += 1
        self._holds[self.newest_job] = _Hold(block_ids, hit, self._ranks)
        self._within_deadline.add(self.newest_job)
        return self.newest_job

    def update(self, reports: JobReports) -> None:
        self._within_deadline.difference_update(reports.overdue)
        for job in reports.ended:
            hold = self._holds.get(job)
            if hold is None:
                continue
            hold.ranks_left -= 1
            if hold.ranks_left == 0:
                self.give_back(job)

    def give_back(self, job: int) -> None:
        """Call this only when every rank has ended the job, or when none has been sent it."""
        hold = self._holds.pop(job)
        self._within_deadline.discard(job)
        self._blocks.release(hold.block_ids)
        self.held -= len(hold.block_ids)
        if hold.hit:
            hold.hit.release()
