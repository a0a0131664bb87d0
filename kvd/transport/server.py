"""The worker that peers read from. It makes no endpoint, and closes none.

On RDMA it has nothing to do once a peer has connected. On TCP it answers each ask with frames, on
the connection that the peer made.
"""

import secrets
from typing import NamedTuple

from msgspec import Struct

from kvd_client.wire import Id

from . import ucp
from .frames import ASK, FRAME, FRAME_BYTES, MOST_PIECES_IN_AN_ASK, Ask, Frame
from .memory import Memory, Region, Span
from .ports import SocketAddress
from .progress import LONG_TRANSFER_BYTES, ProgressThread


class Source(Struct, frozen=True):
    """Pieces that a peer may read. The last two lists are empty if the holder has no RDMA."""

    id: Id
    ports: list[SocketAddress] = []  # on which the holder's UCX listens
    addresses: list[Id] = []  # by piece
    regions: list[Region] = []  # sorted by address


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
        ports = [port.address for port in self._ports]
        if not self._context.has_rdma:
            return Source(source_id, ports)
        addresses = [memory.address + start for start, _ in spans]
        return Source(source_id, ports, addresses, memory.regions_of(spans))

    def withdraw(self, source: Source) -> None:
        """This stops neither a one-sided read nor a message that is on its way."""
        if self._exposed.pop(source.id).is_long:
            self.long_transfers -= 1

    def _open_worker(self) -> None:
        super()._open_worker()
        self._worker.on_message(ASK, self._answer)

    def _answer(self, header: bytes, _data: memoryview, asker: ucp.Asker | None) -> None:
        ask = Ask.unpack(header)
        if not ask or not asker:
            return
        exposed = self._exposed.get(ask.source)
        end = ask.first + ask.pieces
        if not exposed or end > len(exposed.spans) or ask.pieces > MOST_PIECES_IN_AN_ASK:
            asker.send(FRAME, Frame(ask.stream, ask.first, 0).pack(), 0, 0, ucp.UNREGISTERED)
            return
        memory = exposed.memory
        for piece in range(ask.first, end):
            piece_start, piece_end = exposed.spans[piece]
            for start in range(piece_start, piece_end, FRAME_BYTES):
                nbytes = min(FRAME_BYTES, piece_end - start)
                frame = Frame(ask.stream, piece, start - piece_start).pack()
                parameters = memory.parameters(start, start + nbytes)
                if not asker.send(FRAME, frame, memory.address + start, nbytes, parameters):
                    return
