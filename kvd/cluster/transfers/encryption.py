"""Encrypts the pieces of a pull with AES-256-GCM.

In the greeting, which CURVE authenticates and encrypts, each end of a control connection gives a
random *key share*. HKDF makes the key of each grant from the two shares and the grant's own salt.

The pieces are cut into *parts*, each of which is one AEAD message. A *batch* is as many parts as
fit into one staging buffer. Both ends cut alike, so only a batch's number travels. A part's nonce
is its batch's number and its place in the batch, so a part decrypts nowhere else.

What must stay true: a batch of a grant is encrypted only once, so that no nonce is used twice.
"""

import asyncio
import hmac
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvd.config.errors import StartError
from kvd.devices.pool import Pool
from kvd.transport.memory import Memory, Span
from kvd_client.errors import TransferFailed

KEY_BYTES = 32
_TAG_BYTES = 16
_BUFFER_BYTES = (4 << 20) + 4096  # The extra page has room for the tags of large pieces.
_BUFFERS = 16
STAGING_BYTES = _BUFFERS * _BUFFER_BYTES
"""What each direction takes."""


def require_library() -> None:
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # noqa: F401
    except ImportError as error:
        raise StartError(
            f"--encrypt needs the package cryptography, which did not load ({error}); "
            "install kvd with its `ucx` extra"
        ) from None


def new_key_share() -> bytes:
    return secrets.token_bytes(KEY_BYTES)


class HolderShares:
    """The holder's key share follows from the caller's, so it keeps nothing for a connection."""

    def __init__(self) -> None:
        self._key = secrets.token_bytes(KEY_BYTES)

    def for_caller(self, callers_share: bytes) -> bytes:
        return hmac.digest(self._key, callers_share, "sha256")


class Batch(NamedTuple):
    number: int
    parts: list[Span]
    pieces_after: int  # how many are complete with this batch

    @property
    def nbytes(self) -> int:
        return sum(end - start + _TAG_BYTES for start, end in self.parts)


def cut_into_batches(spans: Sequence[Span]) -> Iterator[Batch]:
    number = 0
    parts: list[Span] = []
    room = _BUFFER_BYTES
    for piece, (start, end) in enumerate(spans):
        while start < end:
            if room <= _TAG_BYTES:
                yield Batch(number, parts, piece)
                number += 1
                parts = []
                room = _BUFFER_BYTES
            nbytes = min(end - start, room - _TAG_BYTES)
            parts.append((start, start + nbytes))
            start += nbytes
            room -= nbytes + _TAG_BYTES
    yield Batch(number, parts, len(spans))


class Cipher:
    """The key of one grant. Its methods release the GIL, and are for any thread."""

    def __init__(self, callers_share: bytes, holders_share: bytes, salt: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        derivation = HKDF(SHA256(), KEY_BYTES, salt, info=b"kvd blocks 1")
        self._aead = AESGCM(derivation.derive(callers_share + holders_share))

    def encrypt(self, batch: Batch, memory: memoryview, buffer: memoryview) -> None:
        for nonce, plain, sealed in _parts(batch, memory, buffer):
            self._aead.encrypt_into(nonce, plain, None, sealed)

    def decrypt(self, batch: Batch, memory: memoryview, buffer: memoryview) -> None:
        from cryptography.exceptions import InvalidTag

        try:
            for nonce, plain, sealed in _parts(batch, memory, buffer):
                self._aead.decrypt_into(nonce, sealed, None, plain)
        except InvalidTag:
            raise TransferFailed("the blocks were altered on their way") from None


def _parts(
    batch: Batch, memory: memoryview, buffer: memoryview
) -> Iterator[tuple[bytes, memoryview, memoryview]]:
    """Each part's nonce, plaintext and ciphertext."""
    position = 0
    for place, (start, end) in enumerate(batch.parts):
        nonce = batch.number.to_bytes(8) + place.to_bytes(4)
        nbytes = end - start + _TAG_BYTES
        yield nonce, memory[start:end], buffer[position : position + nbytes]
        position += nbytes


class Staging:
    """Registered buffers for ciphertext, each known by its offset. Takers are served in turn."""

    def __init__(self) -> None:
        pool = Pool.anonymous(STAGING_BYTES)
        pool.fault_in()
        self.memory = Memory(pool.view)
        self._free = list(range(0, STAGING_BYTES, _BUFFER_BYTES))
        self._count = asyncio.Semaphore(_BUFFERS)

    async def take(self) -> int:
        await self._count.acquire()
        return self._free.pop()

    def give_back(self, offset: int) -> None:
        self._free.append(offset)
        self._count.release()

    def view(self, offset: int) -> memoryview:
        return self.memory.view[offset : offset + _BUFFER_BYTES]
