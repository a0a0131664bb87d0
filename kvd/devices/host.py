"""Copies between the pool and engines that keep their blocks in host memory."""

import asyncio
import fcntl
import heapq
import itertools
import mmap
import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

from kvd_client.errors import BadRequest, TransferFailed
from kvd_client.memory import F_GET_SEALS, F_SEAL_SHRINK, populate

from .mapping import Mapping
from .pool import Pool
from .rectangles import Descriptors, Direction, batches, size_of

try:
    from ._copy import copy

    COPIER = "native"
except ImportError:
    from .numpy_copy import copy

    COPIER = "numpy"

_BATCH_BYTES = 32 << 20  # about 2 ms: the longest that a load waits behind a store
_MOST_THREADS = 4  # one core cannot use the memory's bandwidth
_LEAST_SHARE = 2 << 20  # of a thread, or waking it costs more than it saves


class HostMapping(Mapping):
    method = COPIER

    def __init__(self, device: "HostDevice", fd: int, nbytes: int) -> None:
        try:
            if not fcntl.fcntl(fd, F_GET_SEALS) & F_SEAL_SHRINK:
                raise BadRequest(
                    "the memory could shrink: seal it with F_SEAL_SHRINK, as SharedMemory does"
                )
            if (size := os.fstat(fd).st_size) < nbytes:
                raise BadRequest(f"the memory has {size} bytes, not {nbytes}")
            self._mapping = mmap.mmap(fd, nbytes)
            populate(self._mapping, 0, nbytes)
        except OSError as error:
            raise BadRequest(
                f"cannot map the memory ({error.strerror}); use SharedMemory"
            ) from None
        self._device = device
        self.view = memoryview(self._mapping)

    def copy(
        self, direction: Direction, descriptors: Descriptors, fence: bytes | None, urgent: bool
    ) -> asyncio.Future[None]:
        return self._device.submit(self, direction, descriptors, urgent)

    def cancel(self) -> None:
        super().cancel()
        self._device.hurry(self)

    async def close(self) -> None:
        self.view.release()
        await asyncio.to_thread(self._mapping.close)


@dataclass(order=True, slots=True)
class _Job:
    priority: int
    number: int
    direction: Direction = field(compare=False)
    mapping: HostMapping = field(compare=False)
    batches: Iterator[Descriptors] = field(compare=False)
    future: asyncio.Future[None] = field(compare=False)


class HostDevice:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count()
        self._jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._threads = (
            min(_MOST_THREADS, len(os.sched_getaffinity(0))) if COPIER == "native" else 1
        )
        self._helpers = ThreadPoolExecutor(_MOST_THREADS - 1, "kvd-copy")
        threading.Thread(target=self._run, name="kvd-copy", daemon=True).start()

    async def map(self, fd: int, nbytes: int) -> HostMapping:
        return await asyncio.to_thread(HostMapping, self, fd, nbytes)

    def submit(
        self, mapping: HostMapping, direction: Direction, descriptors: Descriptors, urgent: bool
    ) -> asyncio.Future[None]:
        future: asyncio.Future[None] = self._loop.create_future()
        work = batches(descriptors, _BATCH_BYTES)
        self._jobs.put(
            _Job(
                2 * direction + (not urgent), next(self._numbers), direction, mapping, work, future
            )
        )
        return future

    def hurry(self, mapping: HostMapping) -> None:
        """A cancelled mapping's jobs go first, so that its memory does not wait for others' copies."""
        with self._jobs.mutex:
            for job in self._jobs.queue:
                if job.mapping is mapping:
                    job.priority = -1
            heapq.heapify(self._jobs.queue)

    def _run(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                if self._advance(job):
                    job.mapping.check()
                    self._jobs.put(job)
                else:
                    self._loop.call_soon_threadsafe(job.future.set_result, None)
            except (TransferFailed, ValueError) as error:
                self._loop.call_soon_threadsafe(
                    job.future.set_exception, TransferFailed(str(error))
                )

    def _advance(self, job: _Job) -> bool:
        """Runs one batch. False when none was left."""
        if (batch := next(job.batches, None)) is None:
            return False
        job.mapping.check()
        target, source = (job.mapping.view, self._pool.view)[
            :: 1 if job.direction is Direction.LOAD else -1
        ]
        run = partial(copy, target, source)
        shares = max(1, min(self._threads, size_of(batch) // _LEAST_SHARE))
        step = -(-len(batch) // shares)
        others = [
            self._helpers.submit(run, batch[at : at + step]) for at in range(step, len(batch), step)
        ]
        try:
            run(batch[:step])
        finally:
            wait(others)
        for each in others:
            each.result()
        return True
