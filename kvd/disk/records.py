"""A segment's index file: a record for each batch of entries, and a reader that trusts none of it."""

import struct
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace
from kvd_client.wire import Hash

ALIGN = 4096
_MAGIC = b"\x89kvd"
_HEAD = struct.Struct("<4sIQ")  # magic, length of the body, its checksum
_Place = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)]


class Batch(msgspec.Struct, array_like=True, gc=False):
    """Entries that follow each other in the blocks file, each padded to `ALIGN`."""

    epoch: str
    namespace: Namespace
    offset: _Place
    entries: list[
        tuple[Hash, Annotated[int, msgspec.Meta(ge=0)]] | None
    ]  # hash and checksum, or None for a gap
    notes: list[bytes | None] = []  # by entry, if any has one


_decoder = msgspec.msgpack.Decoder(Batch)


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGN) * ALIGN


def encode(batch: Batch, seed: int) -> bytes:
    body = msgspec.msgpack.encode(batch)
    return _HEAD.pack(_MAGIC, len(body), xxh3_64_intdigest(body, seed)) + body


def scan(data: bytes, seed: int) -> tuple[list[Batch], int]:
    """The whole records, and the number of damaged stretches between them."""
    batches, damaged, expected, view = [], 0, 0, memoryview(data)
    position = data.find(_MAGIC)
    while 0 <= position <= len(data) - _HEAD.size:
        _, length, checksum = _HEAD.unpack_from(data, position)
        body = view[position + _HEAD.size :][:length]
        try:
            if len(body) != length or xxh3_64_intdigest(body, seed) != checksum:
                raise ValueError
            batches.append(_decoder.decode(body))
        except (ValueError, msgspec.DecodeError, RecursionError):
            position = data.find(_MAGIC, position + 1)
        else:
            damaged += position != expected
            expected = position + _HEAD.size + length
            position = data.find(_MAGIC, expected)
    return batches, damaged + (expected != len(data))
