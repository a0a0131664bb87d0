"""Hands jobs to one GPU's native copy loop, and their outcomes back to the event loop."""

import asyncio
import itertools
import os
import struct
import threading
from typing import NamedTuple

from kvd_client import driver
from kvd_client.driver import CudaError, call, cu, current
from kvd_client.errors import TransferFailed

from ...errors import die
from .. import numa
from ..mapping import Mapping
from ..rectangles import Descriptors, Direction
from . import _loop

# In the order of `Driver` in native/driver.h, each with the CUDA version whose signature it has.
_ENTRY_POINTS = {
    "cuEventQuery": 12000,
    "cuEventRecord": 12000,
    "cuIpcOpenEventHandle": 12000,
    "cuLaunchKernel": 12000,
    "cuMemcpy2DAsync": 12000,
    "cuMemcpyAsync": 12000,
    "cuMemcpyBatchAsync": 12080,
    "cuStreamSynchronize": 12000,
}
_OPTIONAL = {"cuMemcpyBatchAsync"}


class _Job(NamedTuple):
    mapping: Mapping
    future: asyncio.Future[None]


class Copier:
    """`submit` and `cancel` are for the event loop. Everything else blocks."""

    def __init__(
        self, name: str, context: object, cpus: set[int], event_loop: asyncio.AbstractEventLoop
    ) -> None:
        self._name = name
        self._event_loop = event_loop
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        functions = _entry_points()
        with current(context):
            loads = _new_lane()
            stores = _new_lane()
        self._ended_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._native = _loop.new_loop(functions, loads, stores, self._ended_fd)
        self._thread = threading.Thread(
            target=self._run, args=(context, cpus), name=f"kvd-{name}", daemon=True
        )
        self._thread.start()
        event_loop.call_soon_threadsafe(event_loop.add_reader, self._ended_fd, self._finish_ended)

    def submit(
        self,
        mapping: Mapping,
        native: "_loop.Mapping",
        direction: Direction,
        descriptors: Descriptors,
        fence: bytes,
        fence_timeout: float,
        urgent: bool,
    ) -> asyncio.Future[None]:
        number = next(self._numbers)
        is_store = direction is Direction.STORE
        _loop.submit(
            self._native, native, number, is_store, urgent, fence, fence_timeout, descriptors
        )
        future: asyncio.Future[None] = self._event_loop.create_future()
        self._jobs[number] = _Job(mapping, future)
        return future

    def cancel(self, native: "_loop.Mapping") -> None:
        _loop.cancel(self._native, native)

    def pause(self) -> None:
        """Returns once no batch is queued on the GPU."""
        _loop.pause(self._native)

    def resume(self) -> None:
        _loop.resume(self._native)

    def stop(self) -> None:
        """Only when every job has ended. The streams and events go with the context."""
        _loop.stop(self._native)
        self._thread.join()
        self._event_loop.call_soon_threadsafe(self._stop_listening)

    def _stop_listening(self) -> None:
        self._event_loop.remove_reader(self._ended_fd)
        os.close(self._ended_fd)

    def _run(self, context: object, cpus: set[int]) -> None:
        numa.run_on(cpus)
        with current(context):
            ruin = _loop.run(self._native)
        if ruin:
            failure, recovery = map(_error_of, ruin)
            die(f"the CUDA context on {self._name} is ruined ({failure}, then {recovery})")

    def _finish_ended(self) -> None:
        os.eventfd_read(self._ended_fd)
        for number, timed_out, failure in _loop.take_ended(self._native):
            job = self._jobs.pop(number)
            try:
                # Even after the last batch: what a dead worker's fence says is undefined.
                job.mapping.check()
                if timed_out:
                    raise TransferFailed("the engine's GPU work did not end within fence_timeout")
                if error := _error_of(failure):
                    raise TransferFailed(f"CUDA failed on {self._name} ({error})")
            except TransferFailed as error:
                job.future.set_exception(error)
            else:
                job.future.set_result(None)


def _entry_points() -> bytes:
    driver_version = call("cuDriverGetVersion")
    addresses = [
        0 if name in _OPTIONAL and driver_version < version else driver.entry_point(name, version)
        for name, version in _ENTRY_POINTS.items()
    ]
    return _pack(addresses)


def _new_lane() -> bytes:
    stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
    events = [call("cuEventCreate", flags) for _ in range(_loop.MOST_BATCHES)]
    return _pack([int(handle) for handle in (stream, *events)])


def _pack(pointers: list[int]) -> bytes:
    return struct.pack(f"{len(pointers)}P", *pointers)


def _error_of(failure: "_loop.Failure") -> CudaError | None:
    function, status = failure
    return CudaError(function, driver.status_name(status)) if function else None
