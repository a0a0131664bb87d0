"""Computes the checksums of a transfer's pieces on several threads, while later ones arrive.

Bytes that pass through the CPU's cache on their way, as they do on TCP, are summed there instead.

What must stay true: results are committed in order, on the event loop, and none after `finish`.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import accumulate, chain, repeat
from typing import NamedTuple

from xxhash import xxh3_64

from kvd.transport.memory import Span

from .threads import byte_threads

# A batch is small enough to be in the CPU's cache still.
_BATCH_BYTES = 4 << 20
# Waking the event loop and a copy thread for each batch costs a fifth of the throughput on two
# cores. The first batch is committed at once, and towards the end what is left keeps halving.
_COMMIT_BYTES = 64 << 20
_LONGEST_WAIT = 0.02  # for either, on a slow link


class _Batch(NamedTuple):
    end: int  # the number of the piece after its last
    checksums: Future[list[int]]


class _InPassing:
    """The checksums of the blocks that have passed whole."""

    def __init__(self, spans: Sequence[Span], counts: Sequence[int]) -> None:
        self.checksums: list[int] = []
        self._sizes = chain.from_iterable(
            repeat((end - start) // count, count)
            for (start, end), count in zip(spans, counts, strict=True)
        )
        self._state = xxh3_64()
        self._left = 0  # bytes of the current block

    def add(self, data: memoryview) -> None:
        while data:
            self._left = self._left or next(self._sizes)
            part = data[: self._left]
            data = data[len(part) :]
            self._state.update(part)
            self._left -= len(part)
            if not self._left:
                self.checksums.append(self._state.intdigest())
                self._state.reset()


class Verifier:
    def __init__(
        self,
        spans: list[Span],
        counts: Sequence[int],
        compute: Callable[[slice], list[int]],
        commit: Callable[[slice, list[int]], None],
    ) -> None:
        """Each piece has so many blocks of one size, and each block has a checksum.

        Both functions get a slice of the pieces. `compute` is called on any thread.
        """
        self.spans = spans
        self._blocks_before = [0, *accumulate(counts)]
        self._in_passing = _InPassing(spans, counts)
        self.passing = self._in_passing.add
        self._compute = compute
        self._commit = commit
        self._bytes_before = [0, *accumulate(end - start for start, end in spans)]
        self._loop = asyncio.get_running_loop()
        self._submitted = 0  # pieces
        self._next_batch_time = 0.0
        self._lock = threading.Lock()  # for the rest
        self._batches: deque[_Batch] = deque()
        self._handed_over = 0
        self._computed = 0
        self._checksums: list[int] = []  # of the pieces between those two
        self._next_commit_time = 0.0
        self._commits: deque[tuple[slice, list[int]]] = deque()

    def landed(self, count: int) -> None:
        """The first `count` pieces are there. Only one thread at a time calls this."""
        now = time.monotonic()
        while self._submitted < count:
            start = self._submitted
            end = self._end_of_batch(start, count)
            is_due = self._is_enough(start, end, _BATCH_BYTES) or now > self._next_batch_time
            if not is_due:
                return
            self._submitted = end
            self._next_batch_time = now + _LONGEST_WAIT
            checksums = self._checksums_of(start, end)
            with self._lock:
                self._batches.append(_Batch(end, checksums))
            checksums.add_done_callback(self._gather)

    async def finish(self) -> None:
        """Call this when no more can land. Afterwards no thread reads the memory."""
        with self._lock:
            batches = [asyncio.wrap_future(batch.checksums) for batch in self._batches]
        if batches:
            await asyncio.wait(batches)
        self._gather()
        self._commit_queued()
        for batch in batches:
            batch.result()

    def _checksums_of(self, start: int, end: int) -> Future[list[int]]:
        summed = self._in_passing.checksums
        if len(summed) < self._blocks_before[end]:
            return byte_threads().submit(self._compute, slice(start, end))
        known: Future[list[int]] = Future()
        known.set_result(summed[self._blocks_before[start] : self._blocks_before[end]])
        return known

    def _end_of_batch(self, start: int, landed: int) -> int:
        end = start + 1
        while end < landed and self._bytes_before[end] - self._bytes_before[start] < _BATCH_BYTES:
            end += 1
        return end

    def _is_enough(self, start: int, end: int, nbytes: int) -> bool:
        """Whether these pieces have `nbytes`, or as many as are still to come."""
        before = self._bytes_before
        return before[end] - before[start] >= min(nbytes, before[-1] - before[end])

    def _gather(self, _batch: object = None) -> None:
        with self._lock:
            batches = self._batches
            while batches and batches[0].checksums.done() and not batches[0].checksums.exception():
                batch = batches.popleft()
                self._computed = batch.end
                self._checksums += batch.checksums.result()
            start = self._handed_over
            end = self._computed
            now = time.monotonic()
            is_due = self._is_enough(start, end, _COMMIT_BYTES) or now > self._next_commit_time
            if start == end or not is_due:
                return
            self._commits.append((slice(start, end), self._checksums))
            self._handed_over = end
            self._checksums = []
            self._next_commit_time = now + _LONGEST_WAIT
        self._loop.call_soon_threadsafe(self._commit_queued)

    def _commit_queued(self) -> None:
        while self._commits:
            self._commit(*self._commits.popleft())
