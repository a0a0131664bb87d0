"""Reads pieces over TCP. The reader asks for them, and the holder sends them as *frames*.

UCX could emulate one-sided reads on TCP, but then the holder aborts when a reader dies.

A frame is an active message. The reader's own thread copies it out of UCX's buffer, where it is
still in the CPU's cache. A checksum takes a third of the time there that it would take in the pool,
so the transfer's `passing` sees it first.

What must stay true: only `Stream.take` writes to the memory, so nothing does once the stream has
been forgotten.
"""

import secrets
import time
from itertools import accumulate

from kvd.devices.copier import put

from . import ucp
from .frames import ASK, MOST_PIECES_IN_AN_ASK, Ask, Frame
from .transfer import BYTES_IN_FLIGHT, Transfer


class Stream:
    """One transfer. Only UCX's thread uses this."""

    def __init__(self, transfer: Transfer, source: int, endpoint: ucp.Endpoint) -> None:
        self.id = secrets.randbits(63)
        self.transfer = transfer
        self.progressed = 0.0
        self.error: str | None = None
        self._source = source
        self._endpoint = endpoint
        self._bytes_before = [0, *accumulate(end - start for start, end in transfer.spans)]
        self._asked = 0  # pieces
        self._reported = 0
        self._offset = 0  # within the first unfinished piece

    def take(self, frame: Frame, data: memoryview) -> None:
        """`data` is good only during this call."""
        transfer = self.transfer
        if self.error:
            return
        expected = (transfer.finished, self._offset)
        if not data:
            self.error = "the peer's grant has run out"
        elif (frame.piece, frame.offset) != expected or frame.piece >= self._asked:
            self.error = "a frame came out of order"
        else:
            self._write(data)

    def advance(self) -> bool:
        """Return whether it has ended, well or with an `error`. The endpoint may raise UcxError."""
        transfer = self.transfer
        if transfer.landed and transfer.finished > self._reported:
            self._reported = transfer.finished
            transfer.landed(transfer.finished)
        if self.error:
            return True
        if self._is_within(self._asked, 0.75):
            self._ask()
        return transfer.finished == len(transfer.spans)

    def _write(self, data: memoryview) -> None:
        transfer = self.transfer
        start, end = transfer.spans[transfer.finished]
        start += self._offset
        if start + len(data) > end:
            self.error = "a frame is longer than its piece"
            return
        if transfer.passing:
            transfer.passing(data)
        put(transfer.memory.view, start, data)
        self.progressed = time.monotonic()
        self._offset += len(data)
        if start + len(data) == end:
            transfer.finished += 1
            self._offset = 0

    def _is_within(self, asked: int, share: float) -> bool:
        """Whether there is more to ask for, and less than this share of the window in flight."""
        finished = self.transfer.finished
        nbytes = self._bytes_before[asked] - self._bytes_before[finished]
        has_room = nbytes < share * BYTES_IN_FLIGHT
        has_room &= asked - finished < share * MOST_PIECES_IN_AN_ASK
        return has_room and asked < len(self.transfer.spans)

    def _ask(self) -> None:
        first = self._asked
        while self._is_within(self._asked, 1.0):
            self._asked += 1
        self._endpoint.ask(ASK, Ask(self._source, self.id, first, self._asked - first).pack())
