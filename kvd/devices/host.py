"""Copies between the pool and engines that keep their blocks in host memory.

Each copy is a job in one priority queue. A single copy thread takes the first job, runs one batch
of it, and puts it back, so a load waits for at most one batch of a store. A large batch is split
between that thread and a few helper threads.

What must stay true:
- Loads go before stores, urgent jobs before others, and otherwise older jobs before newer ones.
- A job's future is resolved only when no thread is copying for it any more, even if it failed.
- Futures are resolved only on the event loop.
"""

import asyncio
import heapq
import itertools
import math
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from kvd_client.errors import BadRequest, TransferFailed
from kvd_client.wire import HostLayers, HostMemory

from . import memfds
from .copier import COPIER, copy
from .mapping import Mapping
from .pool import Pool
from .rectangles import Descriptors, Direction, batches, size_of

# A batch takes about 2 ms, which is the longest that a load waits behind a store.
_BATCH_BYTES = 32 << 20
# One core cannot use all of the memory's bandwidth.
_MAX_THREADS = 4
# With less to copy than this, waking a thread costs more than it saves.
_MIN_BYTES_PER_THREAD = 2 << 20
_CANCELLED_PRIORITY = -1


class HostMapping(Mapping):
    method = COPIER

    def __init__(
        self, device: "HostDevice", memory: HostMemory | HostLayers, fds: Sequence[int]
    ) -> None:
        try:
            if isinstance(memory, HostMemory):
                self._mapping = memfds.map_one(fds[0], memory.nbytes)
            else:
                self._mapping, starts = memfds.map_side_by_side(fds, memory.sizes)
                self.layer_offsets = [starts[memfd] for memfd in memory.layers]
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
        self._device.move_to_front(self)

    async def close(self) -> None:
        self.view.release()
        await asyncio.to_thread(self._mapping.close)


@dataclass(order=True, slots=True)
class _Job:
    priority: int  # Lower values run first.
    sequence_number: int
    direction: Direction = field(compare=False)
    mapping: HostMapping = field(compare=False)
    batches: Iterator[Descriptors] = field(compare=False)
    future: asyncio.Future[None] = field(compare=False)


class HostDevice:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._loop = asyncio.get_running_loop()
        self._sequence_numbers = itertools.count()
        self._jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._max_threads = 1
        if COPIER == "native":
            self._max_threads = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        self._helpers = ThreadPoolExecutor(_MAX_THREADS - 1, "kvd-copy")
        threading.Thread(target=self._run, name="kvd-copy", daemon=True).start()

    async def map(self, memory: HostMemory | HostLayers, fds: Sequence[int]) -> HostMapping:
        return await asyncio.to_thread(HostMapping, self, memory, fds)

    def submit(
        self, mapping: HostMapping, direction: Direction, descriptors: Descriptors, urgent: bool
    ) -> asyncio.Future[None]:
        job = _Job(
            priority=_priority(direction, urgent),
            sequence_number=next(self._sequence_numbers),
            direction=direction,
            mapping=mapping,
            batches=batches(descriptors, _BATCH_BYTES),
            future=self._loop.create_future(),
        )
        self._jobs.put(job)
        return job.future

    def move_to_front(self, mapping: HostMapping) -> None:
        """Put a cancelled mapping's jobs first, so that closing it need not wait for others."""
        with self._jobs.mutex:
            for job in self._jobs.queue:
                if job.mapping is mapping:
                    job.priority = _CANCELLED_PRIORITY
            heapq.heapify(self._jobs.queue)

    def _run(self) -> None:
        while True:
            job = self._jobs.get()
            try:
                self._advance(job)
            except (TransferFailed, ValueError) as error:
                failure = TransferFailed(str(error))
                self._loop.call_soon_threadsafe(job.future.set_exception, failure)

    def _advance(self, job: _Job) -> None:
        """Run the job's next batch and queue the job again, or finish it if none is left."""
        batch = next(job.batches, None)
        if batch is None:
            self._loop.call_soon_threadsafe(job.future.set_result, None)
            return
        job.mapping.check()
        if job.direction is Direction.LOAD:
            self._copy_batch(job.mapping.view, self._pool.view, batch)
        else:
            self._copy_batch(self._pool.view, job.mapping.view, batch)
        # A job that was cancelled during this batch was not in the queue to be moved to the front.
        job.mapping.check()
        self._jobs.put(job)

    def _copy_batch(self, destination: memoryview, source: memoryview, batch: Descriptors) -> None:
        """Copy the first part of the batch on this thread, and any other parts on helpers."""
        threads = max(1, min(self._max_threads, size_of(batch) // _MIN_BYTES_PER_THREAD))
        part_length = math.ceil(len(batch) / threads)
        helper_parts = [
            self._helpers.submit(copy, destination, source, batch[start : start + part_length])
            for start in range(part_length, len(batch), part_length)
        ]
        try:
            copy(destination, source, batch[:part_length])
        finally:
            wait(helper_parts)
        for part in helper_parts:
            part.result()  # This raises the helper's error, if it had one.


def _priority(direction: Direction, urgent: bool) -> int:
    if direction is Direction.LOAD:
        return 0 if urgent else 1
    return 2 if urgent else 3
