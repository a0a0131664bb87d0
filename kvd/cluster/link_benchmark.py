"""Measures the link from a peer as a pull uses it, with checksums, but outside both pools."""

import asyncio
import math
import os
import secrets
import time
from statistics import median
from typing import Any

from xxhash import xxh3_64_intdigest

from kvd.transport.ucx import Transfer, Ucx
from kvd_client.errors import Overloaded, TransferFailed
from kvd_client.wire import Ping, Refused

from . import messages
from .peer import Peer

_PIECE_BYTES = 2 << 20
_SLOTS = 32  # more than are in flight, and than a CPU's cache holds
_PINGS = 21


class LinkBenchmark:
    def __init__(self, ucx: Ucx, timeout: float) -> None:
        self._ucx = ucx
        self._timeout = timeout
        self._is_sending = False

    async def measure(self, peer: Peer, nbytes: int) -> dict[str, Any]:
        round_trips = [await self._ping(peer) for _ in range(_PINGS)]
        memory = await asyncio.to_thread(_scratch)
        spans = _spans(math.ceil(nbytes / _PIECE_BYTES))
        tag = secrets.randbits(62)
        reply = await self._call(peer, messages.Sample(self._ucx.worker, tag, len(spans)))
        actual = []

        def on_piece(number: int) -> None:
            actual.append(_checksum(memory, spans[number]))

        start = time.perf_counter()
        transfer = Transfer(memory, peer.worker, tag, spans, on_piece)
        self._ucx.start(transfer)
        error = await transfer.error
        seconds = time.perf_counter() - start
        if error:
            raise TransferFailed(f"the transfer from {peer.address} failed: {error}")
        by_slot = reply.checksums[0] if isinstance(reply, messages.Sending) else []
        if actual != (by_slot * math.ceil(len(spans) / _SLOTS))[: len(spans)]:
            raise TransferFailed(
                f"the bytes from {peer.address} arrived damaged; check the network's hardware"
            )
        return {
            "bytes": len(spans) * _PIECE_BYTES,
            "seconds": seconds,
            "round_trip": median(round_trips),
            "transport": peer.transport,
        }

    async def send(self, sample: messages.Sample) -> messages.Sending:
        if self._is_sending:
            raise Overloaded("the peer is being measured already; try again when that has ended")
        self._is_sending = True
        memory = await asyncio.to_thread(_scratch)
        checksums = await asyncio.to_thread(
            lambda: [_checksum(memory, span) for span in _spans(_SLOTS)]
        )
        transfer = Transfer(memory, sample.worker, sample.tag, _spans(sample.pieces), None)
        transfer.error.add_done_callback(self._on_sent)
        self._ucx.start(transfer)
        return messages.Sending([checksums])

    def _on_sent(self, _error: object) -> None:
        self._is_sending = False

    async def _ping(self, peer: Peer) -> float:
        start = time.perf_counter()
        await self._call(peer, Ping())
        return time.perf_counter() - start

    async def _call(self, peer: Peer, request: messages.Request) -> messages.Reply:
        call = peer.call(request)
        await asyncio.wait([call], timeout=self._timeout)
        if not call.done():
            raise TransferFailed(f"{peer.address} did not answer within peer_timeout")
        reply = call.result()
        if isinstance(reply, Refused):
            raise TransferFailed(f"{peer.address} cannot be measured: {reply.message}")
        return reply


def _scratch() -> memoryview:
    """The pattern is one byte longer than a piece, so that the slots all differ."""
    return memoryview(bytearray(os.urandom(_PIECE_BYTES + 1)) * _SLOTS)


def _spans(pieces: int) -> list[tuple[int, int]]:
    starts = [number % _SLOTS * _PIECE_BYTES for number in range(pieces)]
    return [(start, start + _PIECE_BYTES) for start in starts]


def _checksum(memory: memoryview, span: tuple[int, int]) -> int:
    start, end = span
    return xxh3_64_intdigest(memory[start:end])
