"""A thread that drives one UCX worker, and sleeps on its descriptor when there is nothing to do.

The event loop gives the thread commands, and hears back through futures. Only the thread touches
the worker, once it has started.
"""

import asyncio
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from . import ucp
from .libucx import UcxError
from .ports import listening_sockets

_CHECK_MS = 100  # how often deadlines are checked while anything is in flight
# Within a long transfer, the thread polls this long before it sleeps. Where waking a core is slow,
# as in a virtual machine, a sleep for each segment costs a quarter of the throughput. A short
# transfer never polls, since on a busy machine each yield costs a time slice.
_SPIN_SECONDS = 0.001
_ROUNDS = 8  # of UCX's progress in a row, each of which may bring only part of a TCP segment
LONG_TRANSFER_BYTES = 32 << 20


class ProgressThread:
    address: bytes
    """The worker's address. `replace_worker` changes it."""

    def __init__(self, name: str, context: ucp.Context) -> None:
        self.long_transfers = 0
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._commands: deque[Callable[[], None]] = deque()
        self._replacement: asyncio.Future[str | None] | None = None
        self._is_stopped = False
        self._open_worker()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    @property
    def is_usable(self) -> bool:
        """A moment with no free descriptor can spoil a worker for good, or close its port."""
        return not self._is_spoilt and all(port.is_open for port in self._ports)

    def start(self) -> None:
        self._thread.start()

    def replace_worker(self) -> asyncio.Future[str | None]:
        """Listen on new ports once nothing is in flight. The future gives why not, or None."""
        error: asyncio.Future[str | None] = self._loop.create_future()
        self._replacement = error
        os.eventfd_write(self._wake, 1)
        return error

    def stop(self, patience: float) -> None:
        self._is_stopped = True
        os.eventfd_write(self._wake, 1)
        self._thread.join(patience)

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        os.eventfd_write(self._wake, 1)

    def _report(self, future: asyncio.Future[Any], value: str | None) -> None:
        self._loop.call_soon_threadsafe(future.set_result, value)

    def _advance(self) -> bool:
        """Do what follows from the worker's progress. Return whether anything is in flight."""
        return False

    def _let_go_of_worker(self) -> None:
        """Close what would keep the worker from being destroyed."""

    def _open_worker(self) -> None:
        before = listening_sockets()
        self._worker = ucp.Worker(self._context)
        self._is_spoilt = False
        self._ports = listening_sockets() - before
        self._poller = select.poll()
        self._poller.register(self._wake, select.POLLIN)
        self._poller.register(self._worker.descriptor, select.POLLIN)
        self.address = self._worker.address

    def _run(self) -> None:
        while not self._is_stopped:
            if self._commands:
                while self._commands:
                    self._commands.popleft()()
                self._advance()  # which posts what there is to poll for
            progressed = self._progress()
            is_busy = self._advance()
            if self._replacement and not is_busy:
                self._replace_worker(self._replacement)
            elif not progressed and self._worker.arm():
                events = self._poller.poll(_CHECK_MS if is_busy else None)
                if (self._wake, select.POLLIN) in events:
                    os.eventfd_read(self._wake)

    def _progress(self) -> bool:
        end = time.monotonic() + _SPIN_SECONDS
        while not self._worker.progress():
            if not self.long_transfers or self._commands or time.monotonic() > end:
                return False
            os.sched_yield()
        for _ in range(_ROUNDS):
            if not self._worker.progress():
                break
        return True

    def _replace_worker(self, outcome: asyncio.Future[str | None]) -> None:
        self._let_go_of_worker()
        if self._advance():
            return  # The next turn tries again.
        self._replacement = None
        old_worker = self._worker
        try:
            self._open_worker()
        except (UcxError, OSError) as error:
            self._report(outcome, str(error))
        else:
            old_worker.destroy()
            self._report(outcome, None)
