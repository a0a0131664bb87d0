"""Block hashes in the form in which the index keeps them: cells of one width, and their lengths.

A cell has at most 32 bytes, which is the length of vLLM's hashes. A longer hash is represented by
its SHA-256, with a length of `LONG`, so that it cannot be confused with a hash of 32 bytes.
"""

import hashlib
from typing import NamedTuple

from kvd_client.wire import AnyHashes, PackedHashes

CELL_BYTES = 32
LONG = CELL_BYTES + 1


class Cells(NamedTuple):
    data: bytes  # each hash is padded with zeros to `width`
    width: int
    lengths: bytes


def cells_of(hashes: AnyHashes) -> Cells:
    if isinstance(hashes, PackedHashes):
        if hashes.width <= CELL_BYTES:
            return Cells(hashes.data, hashes.width, bytes([hashes.width]) * len(hashes))
    else:
        widths = set(map(len, hashes))
        if len(widths) == 1 and max(widths) <= CELL_BYTES:
            return Cells(b"".join(hashes), max(widths), bytes(widths) * len(hashes))
    lengths = bytes([min(len(block_hash), LONG) for block_hash in hashes])
    return Cells(b"".join(map(_cell, hashes)), CELL_BYTES, lengths)


def _cell(block_hash: bytes) -> bytes:
    if len(block_hash) > CELL_BYTES:
        return hashlib.sha256(block_hash).digest()
    return block_hash.ljust(CELL_BYTES, b"\0")
