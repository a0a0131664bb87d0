"""Page-locks the pool for DMA.

A registration serves every GPU, but belongs to one context and ends with it. So the pool is pinned
while any GPU is in use, and passes to another context when its own is about to be released.
"""

import math
import mmap
import time
from collections.abc import Sequence
from contextlib import suppress

from kvd.devices.pool import Pool
from kvd_client.driver import CudaError, call, cu, current

from .copier import Copier

_SECONDS_BETWEEN_CHUNKS = 0.02  # This lets the copies that have queued up run.


class Pinning:
    def __init__(self, pool: Pool) -> None:
        self.context: object | None = None
        self._pool = pool

    def pin(self, context: object) -> None:
        try:
            self._pool.for_each_chunk(
                "pinning the pool", lambda chunk: self._register(context, chunk)
            )
        except CudaError:
            self._unregister_all(context)
            raise
        self.context = context

    def unpin(self) -> None:
        self._unregister_all(self.context)
        self.context = None

    def move_to(self, context: object, copiers: Sequence[Copier]) -> None:
        """Register the pool with another context.

        This moves one chunk at a time, so that copies on the remaining GPUs pause only briefly.
        """
        for chunk in range(len(self._pool.chunks)):
            for copier in copiers:
                copier.pause()
            self._unregister(self.context, chunk)
            self._register(context, chunk)
            for copier in copiers:
                copier.resume()
            time.sleep(_SECONDS_BETWEEN_CHUNKS)
        self.context = context

    def _register(self, context: object, chunk: int) -> None:
        start, end = self._pool.chunks[chunk]
        size = math.ceil((end - start) / mmap.PAGESIZE) * mmap.PAGESIZE
        flags = cu.CU_MEMHOSTREGISTER_PORTABLE | cu.CU_MEMHOSTREGISTER_DEVICEMAP
        with current(context):
            call("cuMemHostRegister", self._pool.address + start, size, flags)

    def _unregister(self, context: object, chunk: int) -> None:
        start, _ = self._pool.chunks[chunk]
        with current(context):
            call("cuMemHostUnregister", self._pool.address + start)

    def _unregister_all(self, context: object) -> None:
        for chunk in range(len(self._pool.chunks)):
            with suppress(CudaError):  # Pinning may have failed before it reached this chunk.
                self._unregister(context, chunk)
