"""Tagged UCX messages between pools, on a thread that sleeps on the worker's epoll descriptor.

ucxx's own progress modes spin, halve the throughput or make a CUDA context, so this drives its
private `_lib` module. The event loop gives the thread commands, and hears back through futures.

What must stay true:
- Only the thread touches the worker and its endpoints.
- Cancelling a UCX request does not stop its write. A transfer that fails therefore closes its
  endpoint and reports the failure at once, but its end only when every request has completed.
"""

import asyncio
import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvd.config.errors import StartError, die

from . import transports
from .ports import listening_sockets

_IN_FLIGHT = 16  # messages of one transfer
_CHECK_MS = 100  # how often deadlines are checked while anything is in flight
# Within a long transfer, the thread polls this long before it sleeps. Where waking a core is slow,
# as in a virtual machine, a sleep for each segment costs a quarter of the throughput. A short
# transfer never polls, since on a busy machine each yield costs a time slice.
_SPIN_SECONDS = 0.001
_LONGEST_CLOSE = 30.0
log = logging.getLogger(__name__)


def _new_future() -> asyncio.Future[Any]:
    return asyncio.get_running_loop().create_future()


@dataclass(eq=False)
class Transfer:
    memory: memoryview
    worker: bytes
    tag: int
    spans: list[tuple[int, int]]  # the start and end of each message in the memory
    landed: Callable[[int], None] | None  # given to receive; called in order, on the UCX thread
    error: asyncio.Future[str | None] = field(default_factory=_new_future)
    ended: asyncio.Future[None] = field(default_factory=_new_future)  # UCX has let go of the spans
    posted: deque[Any] = field(default_factory=deque)
    finished: int = 0  # messages
    started: float = field(default_factory=time.monotonic)
    progressed: float = field(default_factory=time.monotonic)

    @property
    def finished_bytes(self) -> int:
        return sum(end - start for start, end in self.spans[: self.finished])

    @property
    def unfinished_bytes(self) -> int:
        return sum(end - start for start, end in self.spans[self.finished :])


@dataclass(eq=False)
class _Link:
    endpoint: Any
    transfers: list[Transfer] = field(default_factory=list)
    progressed: float = 0.0


class Ucx:
    worker: bytes
    """The address under which peers reach this daemon. `replace_worker` changes it."""

    def __init__(self, timeout: float, *, require_rdma: bool) -> None:
        try:
            from ucxx._lib import arr, libucxx
        except ImportError as error:
            raise StartError(
                f"--listen needs UCX, which did not load ({error}); "
                "install kvd with its `ucx` extra"
            ) from None
        self._lib = libucxx
        self._array = arr.Array
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            self._context = libucxx.UCXContext({}, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            self._open_worker()
        except libucxx.UCXError as error:
            raise StartError(
                f"UCX did not start ({error}); check UCX_NET_DEVICES and UCX_TLS"
            ) from None
        self.transports: dict[bytes, str] = {}  # by worker, while it has an endpoint
        self._require_rdma = require_rdma
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._links: dict[bytes, _Link] = {}
        self._busy: dict[bytes, _Link] = {}  # those with transfers
        self._closing: list[_Link] = []
        self._commands: deque[Callable[[], None]] = deque()
        self._replacement: asyncio.Future[str | None] | None = None
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="kvd-ucx", daemon=True)
        self._thread.start()

    @property
    def quarantined_bytes(self) -> int:
        closing = list(self._closing)
        return sum(transfer.unfinished_bytes for link in closing for transfer in link.transfers)

    @property
    def is_listening(self) -> bool:
        return all(port.is_open for port in self._ports)

    def start(self, transfer: Transfer) -> None:
        self._command(lambda: self._start(transfer))

    def connect_by_rdma(self, worker: bytes) -> asyncio.Future[str | None]:
        """Connect ahead of the first transfer. The future gives why not, or None."""
        refusal = _new_future()
        self._command(lambda: self._report(refusal, self._connect(worker, require_rdma=True)))
        return refusal

    def forget(self, worker: bytes, why: str) -> None:
        """Close the endpoint to `worker`, and fail its transfers."""
        self._command(lambda: self._fail(worker, why))

    def replace_worker(self) -> asyncio.Future[str | None]:
        """Listen on new ports once nothing is in flight. The future gives why not, or None."""
        error = _new_future()
        self._replacement = error
        os.eventfd_write(self._wake, 1)
        return error

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._wake, 1)
        self._thread.join(self._timeout)

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        os.eventfd_write(self._wake, 1)

    def _open_worker(self) -> None:
        before = listening_sockets()
        worker = self._lib.UCXWorker(self._context)
        worker.init_blocking_progress_mode()
        self._ports = listening_sockets() - before
        self._worker = worker
        self._poller = select.poll()
        self._poller.register(self._wake, select.POLLIN)
        self._poller.register(worker.epoll_file_descriptor, select.POLLIN)
        self.worker = bytes(worker.address)

    def _run(self) -> None:
        while not self._stopped:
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

    def _replace_worker(self, outcome: asyncio.Future[str | None]) -> None:
        self._replacement = None
        for worker in list(self._links):
            self._fail(worker, "the UCX worker was replaced")
        self._closing.clear()  # none of them has a transfer
        try:
            self._open_worker()
        except (self._lib.UCXError, OSError, RuntimeError) as error:
            self._report(outcome, str(error))
        else:
            self._report(outcome, None)

    def _progress(self) -> bool:
        transfers = (transfer for link in self._busy.values() for transfer in link.transfers)
        may_spin = any(len(transfer.spans) > _IN_FLIGHT for transfer in transfers)
        end = time.monotonic() + _SPIN_SECONDS
        while not self._worker.progress_once():
            if not may_spin or self._commands or time.monotonic() > end:
                return False
            os.sched_yield()
        return True

    def _connect(self, worker: bytes, *, require_rdma: bool) -> str | None:
        """Return why there is no endpoint, or None."""
        if worker in self._links and self._links[worker].endpoint.alive:
            return None
        self._fail(worker, "the connection was lost")
        try:
            address = self._lib.UCXAddress.create_from_buffer(worker)
            endpoint = self._worker.create_endpoint_from_worker_address(address, True)
        except self._lib.UCXError as error:
            return f"UCX cannot reach the peer ({error})"
        transport = transports.of_endpoint(endpoint.handle)
        self._links[worker] = _Link(endpoint)
        self.transports[worker] = transport
        if require_rdma and not transports.is_rdma(transport):
            refusal = f"UCX chose {transport}, and require_rdma is set; run `kvd doctor` on both"
            self._fail(worker, refusal)
            return refusal
        return None

    def _start(self, transfer: Transfer) -> None:
        refusal = self._connect(transfer.worker, require_rdma=self._require_rdma)
        if refusal:
            self._report(transfer.error, refusal)
            self._report(transfer.ended, None)
            return
        link = self._links[transfer.worker]
        self._busy[transfer.worker] = link
        if not link.transfers:
            link.progressed = time.monotonic()
        link.transfers.append(transfer)

    def _advance(self) -> bool:
        """Return whether anything is still in flight."""
        for worker, link in list(self._busy.items()):
            try:
                for transfer in list(link.transfers):
                    self._advance_transfer(link, transfer)
                link.endpoint.raise_on_error()
            except self._lib.UCXError as error:
                self._fail(worker, f"UCX: {error}")
            else:
                if not link.transfers:
                    del self._busy[worker]
                elif self._is_stalled(link):
                    self._fail(worker, f"no progress for {self._timeout:g} s")
        for link in list(self._closing):
            # ucxx only sets the requests of a broken endpoint aside.
            self._worker.cancel_inflight_requests()
            if all(request.completed for transfer in link.transfers for request in transfer.posted):
                self._closing.remove(link)
                for transfer in link.transfers:
                    self._report(transfer.ended, None)
        return bool(self._busy or self._closing)

    def _is_stalled(self, link: _Link) -> bool:
        """A transfer that the far side has given up stalls alone, but one of many may just wait."""
        now = time.monotonic()
        patience = self._timeout * (1 + len(link.transfers) // _IN_FLIGHT)
        slowest = min(transfer.progressed for transfer in link.transfers)
        return now > link.progressed + self._timeout or now > slowest + patience

    def _advance_transfer(self, link: _Link, transfer: Transfer) -> None:
        while transfer.finished < len(transfer.spans):
            self._post(link, transfer)
            if not transfer.posted[0].completed:
                return
            transfer.posted.popleft().check_error()
            if transfer.landed:
                transfer.landed(transfer.finished)
            transfer.finished += 1
            transfer.progressed = time.monotonic()
            link.progressed = transfer.progressed
        link.transfers.remove(transfer)
        self._report(transfer.error, None)
        self._report(transfer.ended, None)

    def _post(self, link: _Link, transfer: Transfer) -> None:
        post = link.endpoint.tag_recv if transfer.landed else link.endpoint.tag_send
        first = transfer.finished + len(transfer.posted)
        for number in range(first, min(transfer.finished + _IN_FLIGHT, len(transfer.spans))):
            start, end = transfer.spans[number]
            buffer = self._array(transfer.memory[start:end])
            transfer.posted.append(post(buffer, self._lib.UCXXTag(transfer.tag + number)))

    def _fail(self, worker: bytes, why: str) -> None:
        link = self._links.pop(worker, None)
        if not link:
            return
        del self.transports[worker]
        self._busy.pop(worker, None)
        for transfer in link.transfers:
            self._report(transfer.error, why)
        self._closing.append(link)
        # The close is forced, and waits for no peer. Were it to hang, so would every transfer.
        deadline = threading.Timer(_LONGEST_CLOSE, die, ["UCX hangs in closing an endpoint"])
        deadline.start()
        try:
            link.endpoint.close_blocking()
        except self._lib.UCXError as error:
            log.debug("closing a UCX endpoint: %s", error)
        finally:
            deadline.cancel()

    def _report(self, future: asyncio.Future[Any], value: str | None) -> None:
        self._loop.call_soon_threadsafe(future.set_result, value)
