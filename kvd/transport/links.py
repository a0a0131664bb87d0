"""The worker that makes endpoints, one for each peer, and runs this daemon's transfers on them.

What must stay true:
- Cancelling a UCX request does not stop its write. A transfer that fails therefore closes its
  endpoint and reports the failure at once, but its end only when every request has completed.
- An endpoint with sends under way is never closed by force. With unsent data on TCP, UCX would go
  on to use memory that it has freed. Such a close waits until the peer wakes or its host is gone.
- UCX keeps the TCP connection of a closed endpoint for as long as the peer lives, and never uses it
  again. So a close also hangs up on the peer's `Server`.
"""

import asyncio
import time
from dataclasses import dataclass, field

from . import libucx, ucp
from .adapters import is_rdma
from .frames import FRAME, Frame
from .libucx import UcxError
from .ports import SocketAddress, hang_up
from .progress import LONG_TRANSFER_BYTES, ProgressThread
from .stream import Stream
from .transfer import Read, Running, Send, Transfer

_LOST = "the connection was lost"
_TRANSFERS_IN_ONE_TIMEOUT = 16


@dataclass(eq=False)
class _Link:
    endpoint: ucp.Endpoint
    transfers: list[Running | Stream] = field(default_factory=list)
    progressed: float = 0.0
    ports: set[SocketAddress] = field(default_factory=set)  # of the peer's `Server`


@dataclass(eq=False)
class _ClosedLink:
    endpoint: ucp.Endpoint
    incoming: list[Transfer]
    requests: list[ucp.Request]


class Links(ProgressThread):
    def __init__(self, context: ucp.Context, timeout: float, *, require_rdma: bool) -> None:
        super().__init__("kvd-ucx-links", context)
        self.lanes: dict[bytes, str] = {}  # by the peer's worker; the event loop reads it
        self._require_rdma = require_rdma
        self._timeout = timeout
        self._links: dict[bytes, _Link] = {}
        self._busy: dict[bytes, _Link] = {}
        self._closed: list[_ClosedLink] = []
        self._streams: dict[int, Stream] = {}
        self._long: set[Transfer] = set()

    @property
    def quarantined_bytes(self) -> int:
        closed = list(self._closed)
        return sum(transfer.unfinished_bytes for link in closed for transfer in link.incoming)

    def run(self, transfer: Transfer) -> None:
        self._command(lambda: self._start(transfer))

    def check_rdma(self, worker: bytes) -> asyncio.Future[str | None]:
        """Have UCX choose its lanes to a peer, and say why not if they lack RDMA."""
        outcome: asyncio.Future[str | None] = self._loop.create_future()
        self._command(lambda: self._report(outcome, self._open(worker, require_rdma=True)))
        return outcome

    def forget(self, worker: bytes) -> None:
        """Close the endpoint to `worker`, and fail its transfers."""
        self._command(lambda: self._fail(worker, _LOST))

    def _open_worker(self) -> None:
        super()._open_worker()
        self._worker.on_message(FRAME, self._take_frame)

    def _take_frame(self, header: bytes, data: memoryview, _asker: ucp.Asker | None) -> None:
        frame = Frame.unpack(header)
        if frame and frame.stream in self._streams:
            self._streams[frame.stream].take(frame, data)

    def _open(self, worker: bytes, *, require_rdma: bool) -> str | None:
        """Return why there is no endpoint, or None."""
        if worker in self._links and self._links[worker].endpoint.status == libucx.OK:
            return None
        self._fail(worker, _LOST)
        try:
            endpoint = ucp.Endpoint(self._worker, worker)
            self._links[worker] = _Link(endpoint)
            lanes = ",".join(endpoint.lanes())
        except UcxError as error:
            self._fail(worker, _LOST)
            return f"UCX cannot reach the peer ({error})"
        self.lanes[worker] = lanes
        if require_rdma and not is_rdma(lanes):
            refusal = f"UCX chose {lanes}, and require_rdma is set; run `kvd doctor` on both"
            self._fail(worker, refusal)
            return refusal
        return None

    def _start(self, transfer: Transfer) -> None:
        worker = transfer.worker
        refusal = self._open(worker, require_rdma=self._require_rdma)
        if refusal:
            self._report(transfer.error, refusal)
            self._report(transfer.ended, None)
            return
        link = self._mark_busy(worker)
        link.transfers.append(self._begin(transfer, link))
        if transfer.unfinished_bytes > LONG_TRANSFER_BYTES:
            self._long.add(transfer)

    def _begin(self, transfer: Transfer, link: _Link) -> Running | Stream:
        if isinstance(transfer.operation, Read):
            source = transfer.operation.source
            link.ports.update(source.ports)
            if not (source.regions and is_rdma(self.lanes[transfer.worker])):
                stream = Stream(transfer, source.id, link.endpoint)
                self._streams[stream.id] = stream
                return stream
        return Running(transfer, self._worker, link.endpoint)

    def _mark_busy(self, worker: bytes) -> _Link:
        link = self._links[worker]
        if worker not in self._busy:
            self._busy[worker] = link
            link.progressed = time.monotonic()
        return link

    def _advance(self) -> bool:
        while self._worker.failed:
            self._fail_if_broken(self._worker.failed.pop())
        for worker, link in list(self._busy.items()):
            try:
                self._advance_link(link)
            except UcxError as error:
                # UCX cancels a request on a sound endpoint when it has no protocol for it. It
                # chooses protocols only once, and finds none if it has no descriptor just then.
                is_canceled = str(error) == libucx.describe(libucx.CANCELED)
                self._is_spoilt |= is_canceled and link.endpoint.status == libucx.OK
                self._fail(worker, f"UCX: {error}")
            else:
                if not link.transfers:
                    del self._busy[worker]
                elif self._is_stalled(link):
                    self._fail(worker, f"no progress for {self._timeout:g} s")
        for closed in list(self._closed):
            if all(map(self._worker.is_done, closed.requests)):
                self._dispose_of(closed)
        self.long_transfers = len(self._long)
        return bool(self._busy or self._closed)

    def _fail_if_broken(self, worker: bytes) -> None:
        link = self._links.get(worker)
        if link and link.endpoint.status != libucx.OK:
            self._fail(worker, f"UCX: {libucx.describe(link.endpoint.status)}")

    def _advance_link(self, link: _Link) -> None:
        for running in list(link.transfers):
            is_done = running.advance()
            link.progressed = max(link.progressed, running.progressed)
            if is_done:
                self._end(link, running, running.error if isinstance(running, Stream) else None)

    def _end(self, link: _Link, running: Running | Stream, error: str | None) -> None:
        """It has no requests left. A stream never has any, and so can fail alone."""
        link.transfers.remove(running)
        self._forget(running)
        self._report(running.transfer.error, error)
        self._report(running.transfer.ended, None)

    def _is_stalled(self, link: _Link) -> bool:
        """A send or receive that the far side has given up stalls alone, but may also just wait."""
        now = time.monotonic()
        tagged = [
            max(running.started, running.progressed)
            for running in link.transfers
            if isinstance(running, Running) and not isinstance(running.transfer.operation, Read)
        ]
        patience = self._timeout * (1 + len(tagged) // _TRANSFERS_IN_ONE_TIMEOUT)
        return now > link.progressed + self._timeout or now > min(tagged, default=now) + patience

    def _fail(self, worker: bytes, why: str) -> None:
        link = self._links.pop(worker, None)
        if not link:
            return
        self.lanes.pop(worker, None)
        self._busy.pop(worker, None)
        incoming: list[Transfer] = []
        requests: list[ucp.Request] = []
        for running in link.transfers:
            transfer = running.transfer
            self._report(transfer.error, why)
            if isinstance(transfer.operation, Send):
                # It only reads, and the peer compares checksums. An unmatched one never completes.
                for request in self._forget(running):
                    self._worker.free(request)
                self._report(transfer.ended, None)
            else:
                incoming.append(transfer)
                requests += self._forget(running)
        for request in requests:
            self._worker.cancel(request)
        # UCX wants keys freed before their endpoint, and after their reads. Only the close can end
        # a read, so with reads in flight they are freed last.
        if not requests:
            link.endpoint.free_keys()
        has_sends = len(incoming) < len(link.transfers)
        requests.append(link.endpoint.close(force=not has_sends))
        self._closed.append(_ClosedLink(link.endpoint, incoming, requests))
        if link.ports:
            hang_up(link.ports)

    def _forget(self, running: Running | Stream) -> list[ucp.Request]:
        """Return the requests that it still has."""
        self._long.discard(running.transfer)
        if isinstance(running, Stream):
            del self._streams[running.id]
            return []
        return [posted.request for posted in running.posted]

    def _dispose_of(self, closed: _ClosedLink) -> None:
        self._closed.remove(closed)
        for request in closed.requests:
            self._worker.free(request)
        closed.endpoint.free_keys()
        for transfer in closed.incoming:
            self._report(transfer.ended, None)

    def _let_go_of_worker(self) -> None:
        for worker in list(self._links):
            self._fail(worker, "the UCX worker was replaced")
