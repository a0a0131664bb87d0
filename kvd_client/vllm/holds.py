"""References on the engine blocks that the daemon may read or write.

A deadline does not stop a frozen daemon, which can wake and write. So a block is given back only
when every rank has reported that the copy has ended.
"""

from dataclasses import dataclass
from typing import Any

from ..hits import Hit
from .metadata import Outcomes


@dataclass
class _Hold:
    blocks: list[Any]
    hit: Hit | None
    ranks_left: int


class Holds:
    def __init__(self, block_pool: Any, limit: int, ranks: int) -> None:
        self.room = self._limit = limit
        self.newest_job = 0
        self._block_pool = block_pool
        self._ranks = ranks
        self._holds: dict[int, _Hold] = {}
        self._in_time: set[int] = set()

    @property
    def ending_soon(self) -> bool:
        """Whether some copy is within its deadline."""
        return bool(self._in_time)

    @property
    def held(self) -> int:
        return self._limit - self.room

    def blocks(self) -> list[Any]:
        """Each once for every reference."""
        return [block for hold in self._holds.values() for block in hold.blocks]

    def awaits(self, job: int) -> bool:
        """Whether `job` or an older one is within its deadline."""
        return min(self._in_time, default=job + 1) <= job

    def take(self, block_ids: list[int], hit: Hit | None = None) -> int:
        """Returns the number of the new job."""
        blocks = [self._block_pool.blocks[block_id] for block_id in block_ids]
        self._block_pool.touch(blocks)
        self.room -= len(blocks)
        self.newest_job += 1
        self._holds[self.newest_job] = _Hold(blocks, hit, self._ranks)
        self._in_time.add(self.newest_job)
        return self.newest_job

    def update(self, outcomes: Outcomes) -> None:
        self._in_time.difference_update(outcomes.overdue)
        for job in outcomes.ended:
            if hold := self._holds.get(job):
                hold.ranks_left -= 1
                if not hold.ranks_left:
                    self.give_back(job)

    def give_back(self, job: int) -> None:
        """When every rank has ended the job, or none has been sent it."""
        hold = self._holds.pop(job)
        self._in_time.discard(job)
        self._block_pool.free_blocks(
            reversed(hold.blocks)
        )  # so that vLLM, too, evicts the tail first
        self.room += len(hold.blocks)
        if hold.hit:
            hold.hit.release()
