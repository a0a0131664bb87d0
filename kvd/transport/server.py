"""The worker that peers read from. It makes no endpoint, and closes none.

On RDMA it has nothing to do once a peer has connected. On TCP a peer asks for pieces with an active
message, and gets each as a tagged message on the connection that the peer made.
"""

import secrets
import struct
from typing import NamedTuple

from msgspec import Struct

from kvd_client.wire import Id

from . import ucp
from .memory import Memory, Region, Span
from .progress import LONG_TRANSFER_BYTES, ProgressThread

_ASK_FORMAT = struct.Struct("<QQII")
_MOST_IN_ONE_ASK = 1024


class Source(Struct, frozen=True):
    """Pieces that a peer may read. The lists are empty if the holder has no RDMA."""

    id: Id
    addresses: list[Id] = []  # by piece
    regions: list[Region] = []  # sorted by address


class Ask(NamedTuple):
    """So many `pieces` of a source, from number `first`. Piece `i` gets the tag `tag + i`."""

    source: int
    tag: int
    first: int
    pieces: int

    def pack(self) -> bytes:
        return _ASK_FORMAT.pack(*self)


class _Exposed(NamedTuple):
    memory: Memory
    spans: list[Span]
    is_long: bool


class Server(ProgressThread):
    def __init__(self, context: ucp.Context) -> None:
        self._exposed: dict[int, _Exposed] = {}  # The event loop changes it.
        super().__init__("kvd-ucx-server", context)

    def expose(self, memory: Memory, spans: list[Span]) -> Source:
        source_id = secrets.randbits(63)
        is_long = sum(end - start for start, end in spans) > LONG_TRANSFER_BYTES
        self._exposed[source_id] = _Exposed(memory, spans, is_long)
        if is_long:
            self.long_transfers += 1
        if not self._context.has_rdma:
            return Source(source_id)
        addresses = [memory.address + start for start, _ in spans]
        return Source(source_id, addresses, memory.regions_of(spans))

    def withdraw(self, source: Source) -> None:
        """This stops neither a one-sided read nor a message that is on its way."""
        if self._exposed.pop(source.id).is_long:
            self.long_transfers -= 1

    def _open_worker(self) -> None:
        super()._open_worker()
        self._worker.answer_with(self._answer)

    def _answer(self, question: bytes, asker: ucp.Asker) -> None:
        """A piece that is not exposed is sent empty, so that the peer need not wait to find out."""
        if len(question) != _ASK_FORMAT.size:
            return
        ask = Ask(*_ASK_FORMAT.unpack(question))
        exposed = self._exposed.get(ask.source)
        for number in range(ask.first, ask.first + min(ask.pieces, _MOST_IN_ONE_ASK)):
            tag = ask.tag + number
            if exposed and number < len(exposed.spans):
                memory = exposed.memory
                start, end = exposed.spans[number]
                parameters = memory.parameters(start, end)
                works = asker.send(memory.address + start, end - start, tag, parameters)
            else:
                works = asker.send(0, 0, tag, ucp.UNREGISTERED)
            if not works:
                return
