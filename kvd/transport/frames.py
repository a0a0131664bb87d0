"""The headers of the two active messages with which pieces are read over TCP."""

import struct
from typing import NamedTuple, Self

ASK = 0  # the ids of the messages
FRAME = 1

# With its header, a frame fits into one TCP segment of UCX, and into a core's cache.
FRAME_BYTES = 512 << 10
MOST_PIECES_IN_AN_ASK = 1024

_ASK_FORMAT = struct.Struct("<QQII")
_FRAME_FORMAT = struct.Struct("<QIQ")


class Ask(NamedTuple):
    """So many `pieces` of a source, from number `first`, as frames of the reader's `stream`."""

    source: int
    stream: int
    first: int
    pieces: int

    def pack(self) -> bytes:
        return _ASK_FORMAT.pack(*self)

    @classmethod
    def unpack(cls, header: bytes) -> Self | None:
        return cls(*_ASK_FORMAT.unpack(header)) if len(header) == _ASK_FORMAT.size else None


class Frame(NamedTuple):
    """Bytes of a piece, from `offset` on. A frame without bytes says that the source is gone."""

    stream: int
    piece: int
    offset: int

    def pack(self) -> bytes:
        return _FRAME_FORMAT.pack(*self)

    @classmethod
    def unpack(cls, header: bytes) -> Self | None:
        return cls(*_FRAME_FORMAT.unpack(header)) if len(header) == _FRAME_FORMAT.size else None
