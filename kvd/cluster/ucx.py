"""Tagged UCX messages between pools, on a thread that sleeps on the worker's epoll descriptor.

ucxx's own progress modes spin, halve the throughput or make a CUDA context, so this drives its
private `_lib` module.

Cancelling a UCX request does not stop its write. A transfer that fails therefore closes its
endpoint, reports the failure at once, and reports its end only when every request has completed.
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

from ..errors import StartError, die
from . import transports

_IN_FLIGHT = 16  # messages a transfer
_CHECK_MS = 100  # how often deadlines are checked while anything is in flight
# Within a long transfer, the thread polls this long before it sleeps. Where waking a core is slow, as in a
# virtual machine, a sleep for each segment costs a quarter of the throughput. A short one never polls: on a
# busy machine each yield costs a time slice.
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
    spans: list[tuple[int, int]]  # (start, end) in the memory, a message each
    landed: Callable[[int], None] | None  # given to receive; called in order, on the UCX thread
    error: asyncio.Future[str | None] = field(default_factory=_new_future)
    ended: asyncio.Future[None] = field(default_factory=_new_future)  # UCX has let go of the spans
    posted: deque[Any] = field(default_factory=deque)
    finished: int = 0
    started: float = field(default_factory=time.monotonic)
    progressed: float = field(default_factory=time.monotonic)

    @property
    def finished_bytes(self) -> int:
        return sum(end - start for start, end in self.spans[: self.finished])


@dataclass(eq=False)
class _Link:
    endpoint: Any
    transfers: list[Transfer] = field(default_factory=list)
    progressed: float = 0.0


class Ucx:
    def __init__(self, timeout: float, *, require_rdma: bool) -> None:
        try:
            from ucxx._lib import arr, libucxx
        except ImportError as error:
            raise StartError(
                f"--listen needs UCX, which did not load ({error}); install kvd with its `ucx` extra"
            ) from None
        self._lib, self._array = libucxx, arr.Array
        try:
            self._worker = libucxx.UCXWorker(
                libucxx.UCXContext({}, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
            )
            self._worker.init_blocking_progress_mode()
        except libucxx.UCXError as error:
            raise StartError(
                f"UCX did not start ({error}); check UCX_NET_DEVICES and UCX_TLS"
            ) from None
        self.worker = bytes(self._worker.address)
        self.transports: dict[bytes, str] = {}  # by worker, while it has an endpoint
        self._require_rdma = require_rdma
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._links: dict[bytes, _Link] = {}
        self._busy: dict[bytes, _Link] = {}  # those with transfers
        self._closing: list[_Link] = []
        self._commands: deque[Callable[[], None]] = deque()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="kvd-ucx", daemon=True)
        self._thread.start()

    @property
    def quarantined_bytes(self) -> int:
        failed = [transfer for link in list(self._closing) for transfer in link.transfers]
        return sum(
            end - start for transfer in failed for start, end in transfer.spans[transfer.finished :]
        )

    def start(self, transfer: Transfer) -> None:
        self._command(lambda: self._start(transfer))

    def connect_by_rdma(self, worker: bytes) -> asyncio.Future[str | None]:
        """Ahead of the first transfer. Gives why not, or None."""
        refusal = _new_future()
        self._command(lambda: self._report(refusal, self._connect(worker, require_rdma=True)))
        return refusal

    def forget(self, worker: bytes, why: str) -> None:
        """Closes the endpoint to `worker`, and fails its transfers."""
        self._command(lambda: self._fail(worker, why))

    def stop(self) -> None:
        self._stopped = True
        os.eventfd_write(self._wake, 1)
        self._thread.join(self._timeout)

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        os.eventfd_write(self._wake, 1)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._wake, select.POLLIN)
        poller.register(self._worker.epoll_file_descriptor, select.POLLIN)
        while not self._stopped:
            if self._commands:
                while self._commands:
                    self._commands.popleft()()
                self._advance()  # posts what there is to poll for
            progressed = self._progress()
            busy = self._advance()
            if not progressed and self._worker.arm():
                events = poller.poll(_CHECK_MS if busy else None)
                if (self._wake, select.POLLIN) in events:
                    os.eventfd_read(self._wake)

    def _progress(self) -> bool:
        is_long = any(
            len(each.spans) > _IN_FLIGHT for link in self._busy.values() for each in link.transfers
        )
        end = time.monotonic() + _SPIN_SECONDS
        while not self._worker.progress_once():
            if not is_long or self._commands or time.monotonic() > end:
                return False
            os.sched_yield()
        return True

    def _connect(self, worker: bytes, *, require_rdma: bool) -> str | None:
        if worker in self._links and self._links[worker].endpoint.alive:
            return None
        self._fail(worker, "the connection was lost")
        try:
            address = self._lib.UCXAddress.create_from_buffer(worker)
            link = self._links[worker] = _Link(
                self._worker.create_endpoint_from_worker_address(address, True)
            )
        except self._lib.UCXError as error:
            return f"UCX cannot reach the peer ({error})"
        self.transports[worker] = transport = transports.of_endpoint(link.endpoint.handle)
        if require_rdma and not transports.is_rdma(transport):
            self._fail(
                worker,
                refusal
                := f"UCX chose {transport}, and require_rdma is set; run `kvd doctor` on both",
            )
            return refusal
        return None

    def _start(self, transfer: Transfer) -> None:
        if refusal := self._connect(transfer.worker, require_rdma=self._require_rdma):
            self._report(transfer.error, refusal)
            self._report(transfer.ended, None)
            return
        link = self._busy[transfer.worker] = self._links[transfer.worker]
        if not link.transfers:
            link.progressed = time.monotonic()
        link.transfers.append(transfer)

    def _advance(self) -> bool:
        """Whether anything is still in flight."""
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
            self._worker.cancel_inflight_requests()  # those of a broken endpoint, which ucxx only sets aside
            if all(request.completed for transfer in link.transfers for request in transfer.posted):
                self._closing.remove(link)
                for transfer in link.transfers:
                    self._report(transfer.ended, None)
        return bool(self._busy or self._closing)

    def _is_stalled(self, link: _Link) -> bool:
        """A transfer that the far side has given up stalls alone. One among many may only be waiting its turn."""
        now, patience = time.monotonic(), self._timeout * (1 + len(link.transfers) // _IN_FLIGHT)
        return (
            now > link.progressed + self._timeout
            or now > min(each.progressed for each in link.transfers) + patience
        )

    def _advance_transfer(self, link: _Link, transfer: Transfer) -> None:
        posted = transfer.posted
        while transfer.finished < len(transfer.spans):
            while len(posted) < _IN_FLIGHT and (number := transfer.finished + len(posted)) < len(
                transfer.spans
            ):
                start, end = transfer.spans[number]
                post = link.endpoint.tag_recv if transfer.landed else link.endpoint.tag_send
                posted.append(
                    post(
                        self._array(transfer.memory[start:end]),
                        self._lib.UCXXTag(transfer.tag + number),
                    )
                )
            if not posted[0].completed:
                return
            posted.popleft().check_error()
            if transfer.landed:
                transfer.landed(transfer.finished)
            transfer.finished += 1
            link.progressed = transfer.progressed = time.monotonic()
        link.transfers.remove(transfer)
        self._report(transfer.error, None)
        self._report(transfer.ended, None)

    def _fail(self, worker: bytes, why: str) -> None:
        if not (link := self._links.pop(worker, None)):
            return
        del self.transports[worker]
        self._busy.pop(worker, None)
        for transfer in link.transfers:
            self._report(transfer.error, why)
        self._closing.append(link)
        # The close is forced, and waits for no peer. Were it to hang, so would every other transfer.
        (
            deadline := threading.Timer(_LONGEST_CLOSE, die, ["UCX hangs in closing an endpoint"])
        ).start()
        try:
            link.endpoint.close_blocking()
        except self._lib.UCXError as error:
            log.debug("closing a UCX endpoint: %s", error)
        finally:
            deadline.cancel()

    def _report(self, future: asyncio.Future[Any], value: str | None) -> None:
        self._loop.call_soon_threadsafe(future.set_result, value)
