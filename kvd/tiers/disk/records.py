"""A segment's index file: one record for each batch of entries, and a reader that trusts none."""

import struct
from typing import Annotated, NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace
from kvd_client.wire import Hash

ALIGN = 4096
LARGEST_OFFSET = 1 << 48
_MAGIC = b"\x89kvd"
_HEAD = struct.Struct("<4sIQ")  # the magic, the length of the body, and its checksum

_Offset = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_OFFSET)]
_Checksum = Annotated[int, msgspec.Meta(ge=0)]


class Record(msgspec.Struct, array_like=True, gc=False):
    """Entries that follow each other in the blocks file, each padded to `ALIGN`."""

    epoch: str
    namespace: Namespace
    offset: _Offset
    entries: list[tuple[Hash, _Checksum] | None]  # None stands for a gap
    event_metadata: list[bytes | None] = []  # by entry, if any entry has some


class Scan(NamedTuple):
    records: list[Record]
    damaged: int  # stretches between the whole records


_decoder = msgspec.msgpack.Decoder(Record)


def padded(nbytes: int) -> int:
    return (nbytes + ALIGN - 1) // ALIGN * ALIGN


def encode(record: Record, seed: int) -> bytes:
    body = msgspec.msgpack.encode(record)
    return _HEAD.pack(_MAGIC, len(body), xxh3_64_intdigest(body, seed)) + body


def scan(data: bytes, seed: int) -> Scan:
    view = memoryview(data)
    records = []
    damaged = 0
    end_of_last = 0
    position = data.find(_MAGIC)
    while 0 <= position <= len(data) - _HEAD.size:
        _, length, checksum = _HEAD.unpack_from(data, position)
        body = view[position + _HEAD.size :][:length]
        is_whole = len(body) == length and xxh3_64_intdigest(body, seed) == checksum
        record = _decode(body) if is_whole else None
        if record is None:
            position = data.find(_MAGIC, position + 1)
            continue
        records.append(record)
        if position != end_of_last:
            damaged += 1
        end_of_last = position + _HEAD.size + length
        position = data.find(_MAGIC, end_of_last)
    if end_of_last != len(data):
        damaged += 1
    return Scan(records, damaged)


def _decode(body: memoryview) -> Record | None:
    try:
        return _decoder.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
