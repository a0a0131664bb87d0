"""Pins with an owner and an expiry: hits for clients, and offers for peers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from kvd_client.errors import BadRequest, HitExpired

from .cache.core import Run
from .node import Node


@dataclass(eq=False, slots=True)
class Lease:
    owner: object
    timer: asyncio.TimerHandle
    readers: int
    runs: list[Run] = field(default_factory=list)
    released: list[Callable[[], None]] = field(default_factory=list)


class Leases:
    def __init__(self, node: Node, seconds: float) -> None:
        self.seconds = seconds
        self._node = node
        self._loop = asyncio.get_running_loop()
        self._leases: dict[int, Lease] = {}

    def __len__(self) -> int:
        return len(self._leases)

    def open(self, lease_id: int, owner: object, readers: int = 1) -> Lease:
        """The caller pins runs and adds them; the lease unpins them."""
        if lease_id in self._leases:
            raise BadRequest(f"the id {lease_id} is in use; draw one at random for each lookup")
        lease = self._leases[lease_id] = Lease(owner, self._timer(lease_id), readers)
        return lease

    def is_open(self, lease_id: int, lease: Lease) -> bool:
        return self._leases.get(lease_id) is lease

    def get(self, lease_id: int) -> Lease:
        if lease := self._leases.get(lease_id):
            return lease
        raise HitExpired(
            f"the hit was loaded, released or not renewed for {self.seconds:g} s; look it up again"
        )

    def renew(self, lease_id: int) -> None:
        lease = self.get(lease_id)
        lease.timer.cancel()
        lease.timer = self._timer(lease_id)

    def release(self, lease_id: int) -> None:
        if lease := self._leases.pop(lease_id, None):
            lease.timer.cancel()
            for callback in lease.released:
                callback()
            for run in lease.runs:
                self._node.cache.unpin(run)
            if self._node.draining:
                self._node.announce()

    def release_all(self, owner: object) -> None:
        for lease_id in [
            lease_id for lease_id, lease in self._leases.items() if lease.owner is owner
        ]:
            self.release(lease_id)

    def _timer(self, lease_id: int) -> asyncio.TimerHandle:
        return self._loop.call_later(self.seconds, self._expire, lease_id)

    def _expire(self, lease_id: int) -> None:
        self._node.counters.add("expired_pins")
        self.release(lease_id)
