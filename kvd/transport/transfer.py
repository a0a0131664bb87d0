"""A transfer: spans of this daemon's memory, and what to do with each.

Each span is a *piece*. A `Read` takes pieces from the peer's `Server`: on RDMA by one-sided reads,
and on TCP as a `Stream`. `Send` and `Receive` are for daemons of release 0.1.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import ucp
from .libucx import RequestParameters, UcxError, check
from .memory import Memory, Span, end_of_region, region_at
from .server import Source

# A larger piece is read in parts, so that a slow link still shows progress.
_LONGEST_READ = 8 << 20
# On a link of 400 Gb/s, this lasts longer than a wait for the GIL.
BYTES_IN_FLIGHT = 64 << 20
_REQUESTS_IN_FLIGHT = 256


class Read(NamedTuple):
    source: Source


class Receive(NamedTuple):
    tag: int  # of the first piece; the others count up from it


class Send(NamedTuple):
    tag: int


class Posted(NamedTuple):
    request: ucp.Request
    nbytes: int
    ends_piece: bool


def _new_future() -> asyncio.Future[Any]:
    return asyncio.get_running_loop().create_future()


@dataclass(eq=False)
class Transfer:
    worker: bytes  # the peer's
    memory: Memory
    spans: list[Span]
    operation: Read | Receive | Send
    landed: Callable[[int], None] | None = None  # told how many pieces are done, on UCX's thread
    passing: Callable[[memoryview], None] | None = None  # shown all bytes in order, if a `Stream`
    error: asyncio.Future[str | None] = field(default_factory=_new_future)
    ended: asyncio.Future[None] = field(default_factory=_new_future)  # UCX has let go of the spans
    finished: int = 0  # pieces

    @property
    def finished_bytes(self) -> int:
        return sum(end - start for start, end in self.spans[: self.finished])

    @property
    def unfinished_bytes(self) -> int:
        return sum(end - start for start, end in self.spans[self.finished :])


class Running:
    """A transfer's requests. Only UCX's thread uses this."""

    def __init__(self, transfer: Transfer, worker: ucp.Worker, endpoint: ucp.Endpoint) -> None:
        self.transfer = transfer
        self.started = time.monotonic()
        self.progressed = 0.0
        self.posted: deque[Posted] = deque()
        self._worker = worker
        self._endpoint = endpoint
        self._bytes_in_flight = 0
        # Each step of this iterator posts one request.
        self._posts: Iterator[Posted]
        match transfer.operation:
            case Read(source):
                self._posts = self._reads(source)
            case Receive(tag):
                self._posts = self._messages(worker.receive, tag)
            case Send(tag):
                self._posts = self._messages(endpoint.send, tag)

    def advance(self) -> bool:
        """Return whether all pieces are done, or raise UcxError."""
        transfer = self.transfer
        finished_before = transfer.finished
        self._post()
        while self.posted and self._worker.is_done(self.posted[0].request):
            posted = self.posted.popleft()
            check(self._worker.free(posted.request))
            self._bytes_in_flight -= posted.nbytes
            self.progressed = time.monotonic()
            if posted.ends_piece:
                transfer.finished += 1
            self._post()
        if transfer.landed and transfer.finished > finished_before:
            transfer.landed(transfer.finished)
        return not self.posted

    def _post(self) -> None:
        while self._bytes_in_flight < BYTES_IN_FLIGHT and len(self.posted) < _REQUESTS_IN_FLIGHT:
            posted = next(self._posts, None)
            if not posted:
                return
            self.posted.append(posted)
            self._bytes_in_flight += posted.nbytes

    def _reads(self, source: Source) -> Iterator[Posted]:
        """No read crosses the edge of a region, on either side."""
        memory = self.transfer.memory
        if len(source.addresses) != len(self.transfer.spans):
            raise UcxError("the peer's addresses do not match the request")
        for (start, end), address in zip(self.transfer.spans, source.addresses, strict=True):
            while start < end:
                region = region_at(source.regions, address)
                if not region:
                    raise UcxError("the peer named an address outside its regions")
                nbytes = min(end, end_of_region(start)) - start
                nbytes = min(nbytes, region.end - address, _LONGEST_READ)
                parameters = memory.parameters(start, start + nbytes)
                request = self._endpoint.read(
                    memory.address + start, nbytes, address, region.key, parameters
                )
                start += nbytes
                address += nbytes
                yield Posted(request, nbytes, ends_piece=start == end)

    def _messages(
        self, post: Callable[[int, int, int, RequestParameters], ucp.Request], first_tag: int
    ) -> Iterator[Posted]:
        memory = self.transfer.memory
        for tag, (start, end) in enumerate(self.transfer.spans, first_tag):
            request = post(memory.address + start, end - start, tag, memory.parameters(start, end))
            yield Posted(request, end - start, ends_piece=True)
