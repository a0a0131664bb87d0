"""Measures the link from a peer as a pull uses it, with checksums, but outside both pools."""

import asyncio
import math
import os
import time
from statistics import median
from typing import Any

from xxhash import xxh3_64_intdigest

from kvd.rpc.tasks import spawn
from kvd.transport.adapters import MEMLOCK_FIX
from kvd.transport.libucx import UcxError
from kvd.transport.memory import Memory, Span
from kvd.transport.ucx import Ucx
from kvd_client.errors import Overloaded, TransferFailed
from kvd_client.wire import Ping, Refused

from . import messages
from .peer import Peer
from .transfers.receiver import Receiver, Reception
from .transfers.sender import Sender, Sending
from .transfers.verifier import Verifier

_PIECE_BYTES = 2 << 20
_SLOTS = 32  # more than a CPU's cache holds
_PINGS = 21


class _Scratch:
    """Memory for one measurement at a time. It is made for the first, and kept, as UCX needs."""

    def __init__(self, ucx: Ucx) -> None:
        self.is_in_use = False
        self._ucx = ucx
        self._memory: Memory | None = None

    async def take(self) -> Memory:
        if self.is_in_use:
            raise Overloaded("a link is being measured already; try again when that has ended")
        self.is_in_use = True
        try:
            return await asyncio.to_thread(self._prepare)
        except UcxError as error:
            self.is_in_use = False
            raise TransferFailed(f"UCX cannot register memory ({error}); {MEMLOCK_FIX}") from None

    def _prepare(self) -> Memory:
        if not self._memory:
            self._memory = Memory(memoryview(bytearray(_SLOTS * _PIECE_BYTES)))
        self._ucx.register(self._memory)
        # The pattern is one byte longer than a piece, so that the slots all differ.
        view = self._memory.view
        view[:] = memoryview(os.urandom(_PIECE_BYTES + 1) * _SLOTS)[: len(view)]
        return self._memory


class LinkBenchmark:
    """A slot is written again and again, but always with the same bytes, so no check can race."""

    def __init__(self, ucx: Ucx, sender: Sender, receiver: Receiver) -> None:
        self._sender = sender
        self._receiver = receiver
        self._source = _Scratch(ucx)
        self._destination = _Scratch(ucx)

    async def measure(self, peer: Peer, nbytes: int) -> dict[str, Any]:
        round_trips = [await self._ping(peer) for _ in range(_PINGS)]
        spans = _spans(math.ceil(nbytes / _PIECE_BYTES))
        memory = await self._destination.take()
        try:
            seconds = await self._time_transfer(peer, memory, spans)
        finally:
            self._destination.is_in_use = False
        return {
            "bytes": len(spans) * _PIECE_BYTES,
            "seconds": seconds,
            "round_trip": median(round_trips),
            "transport": peer.transport,
        }

    async def send(self, sample: messages.Sample) -> messages.Sending:
        self._sender.check(sample)
        memory = await self._source.take()
        checksums = await asyncio.to_thread(_checksums, memory, _spans(_SLOTS))
        sending = self._sender.start(sample, memory, _spans(sample.pieces))
        spawn("sending a sample", self._see_through(sending))
        return messages.Sending([checksums], grant=sending.grant)

    async def _see_through(self, sending: Sending) -> None:
        await sending.outcome
        self._source.is_in_use = False

    async def _time_transfer(self, peer: Peer, memory: Memory, spans: list[Span]) -> float:
        actual: list[int] = []
        verifier = Verifier(
            spans,
            counts=[1] * len(spans),
            compute=lambda pieces: _checksums(memory, spans[pieces]),
            commit=lambda _pieces, checksums: actual.extend(checksums),
        )
        reception = Reception(self._receiver, peer, memory, verifier)
        request = messages.Sample(
            reception.worker, reception.tag, len(spans), reception.reads, reception.key_share
        )
        reply = await self._call(peer, request)
        if not isinstance(reply, messages.Sending) or not reply.checksums:
            raise TransferFailed(f"{peer.address} cannot be measured: unexpected reply")
        start = time.perf_counter()
        await reception.run(reply.grant, failed=lambda _error: None)
        reception.finish()
        await verifier.finish()
        seconds = time.perf_counter() - start
        if reception.error:
            raise TransferFailed(f"the transfer from {peer.address} failed: {reception.error}")
        if actual != (reply.checksums[0] * math.ceil(len(spans) / _SLOTS))[: len(spans)]:
            raise TransferFailed(
                f"the bytes from {peer.address} arrived damaged; check the network's hardware"
            )
        return seconds

    async def _ping(self, peer: Peer) -> float:
        start = time.perf_counter()
        await self._call(peer, Ping())
        return time.perf_counter() - start

    async def _call(self, peer: Peer, request: messages.Request) -> messages.Reply:
        call = peer.call(request)
        await asyncio.wait([call], timeout=self._receiver.timeout)
        if not call.done():
            raise TransferFailed(f"{peer.address} did not answer within peer_timeout")
        reply = call.result()
        if isinstance(reply, Refused):
            raise TransferFailed(f"{peer.address} cannot be measured: {reply.message}")
        return reply


def _spans(pieces: int) -> list[Span]:
    starts = [number % _SLOTS * _PIECE_BYTES for number in range(pieces)]
    return [(start, start + _PIECE_BYTES) for start in starts]


def _checksums(memory: Memory, spans: list[Span]) -> list[int]:
    return [xxh3_64_intdigest(memory.view[start:end]) for start, end in spans]
