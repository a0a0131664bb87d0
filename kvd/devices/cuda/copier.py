"""Hands jobs to one GPU's native copy loop, and their outcomes back to the event loop.

The native loop runs on a thread of its own, without the GIL. `submit` gives it a numbered job. When
jobs end, it signals an eventfd, and the event loop collects them and resolves their futures.

What must stay true:
- Only the event loop touches the table of jobs and their futures.
- A job keeps its mapping alive until the native loop has reported its end.
- If the CUDA context cannot be recovered after a failure, the daemon exits.
"""

import asyncio
import itertools
import os
import struct
import threading
from typing import NamedTuple

from kvd.config.errors import die
from kvd.devices import numa
from kvd.devices.mapping import Mapping
from kvd.devices.rectangles import Descriptors, Direction
from kvd_client import driver
from kvd_client.driver import CudaError, call, cu, current
from kvd_client.errors import TransferFailed

from . import _loop

# The driver functions that the native loop calls, in the order of `Driver` in native/driver.h. The
# number is the CUDA version whose signature the loop expects.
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
    """Call `submit` and `cancel` on the event loop. The other methods block."""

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
        """Wait until no batch is queued on the GPU, and queue none until `resume`."""
        _loop.pause(self._native)

    def resume(self) -> None:
        _loop.resume(self._native)

    def stop(self) -> None:
        """Stop the loop, once every job has ended. Releasing the context frees its streams."""
        _loop.stop(self._native)
        self._thread.join()
        self._event_loop.call_soon_threadsafe(self._stop_listening)

    def _stop_listening(self) -> None:
        self._event_loop.remove_reader(self._ended_fd)
        os.close(self._ended_fd)

    def _run(self, context: object, cpus: set[int]) -> None:
        numa.run_on(cpus)
        with current(context):
            failures = _loop.run(self._native)
        if failures:
            copy_failure, recovery_failure = failures
            die(
                f"the CUDA context on {self._name} is ruined "
                f"({_error_of(copy_failure)}, then {_error_of(recovery_failure)})"
            )

    def _finish_ended(self) -> None:
        os.eventfd_read(self._ended_fd)
        for number, timed_out, failure in _loop.take_ended(self._native):
            job = self._jobs.pop(number)
            try:
                # Check even if every batch ran, because a dead worker's fence cannot be trusted.
                job.mapping.check()
                if timed_out:
                    raise TransferFailed("the engine's GPU work did not end within fence_timeout")
                cuda_error = _error_of(failure)
                if cuda_error:
                    raise TransferFailed(f"CUDA failed on {self._name} ({cuda_error})")
            except TransferFailed as error:
                job.future.set_exception(error)
            else:
                job.future.set_result(None)


def _entry_points() -> bytes:
    """Pack the driver functions' addresses, with 0 for an optional one that the driver lacks."""
    driver_version = call("cuDriverGetVersion")
    addresses = []
    for name, version in _ENTRY_POINTS.items():
        if name in _OPTIONAL and driver_version < version:
            addresses.append(0)
        else:
            addresses.append(driver.entry_point(name, version))
    return _pack(addresses)


def _new_lane() -> bytes:
    """Create and pack the stream for one direction, and an event for each batch in flight."""
    stream = call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
    events = [call("cuEventCreate", flags) for _ in range(_loop.MOST_BATCHES)]
    return _pack([int(handle) for handle in (stream, *events)])


def _pack(pointers: list[int]) -> bytes:
    return struct.pack(f"{len(pointers)}P", *pointers)


def _error_of(failure: "_loop.Failure") -> CudaError | None:
    function, status = failure
    return CudaError(function, driver.status_name(status)) if function else None
