"""Measures the link from a peer as a pull uses it, checksums included, but with memory outside both pools."""

import asyncio
import os
import secrets
import time
from statistics import median
from typing import Any

from xxhash import xxh3_64_intdigest

from kvd_client.errors import Overloaded, TransferFailed
from kvd_client.wire import Ping, Refused

from ..node import Node
from . import messages
from .peer import Peer
from .ucx import Transfer, Ucx

_PIECE = 2 << 20
_SLOTS = 32  # more than are in flight, and than a CPU's cache holds
_PINGS = 21


class Gauge:
    def __init__(self, node: Node, ucx: Ucx) -> None:
        self._node = node
        self._ucx = ucx
        self._sending = False

    async def measure(self, peer: Peer, nbytes: int) -> dict[str, Any]:
        trips = []
        for _ in range(_PINGS):
            start = time.perf_counter()
            await self._call(peer, Ping())
            trips.append(time.perf_counter() - start)
        memory, tag, spans = await _scratch(), secrets.randbits(62), _spans(-(-nbytes // _PIECE))
        reply, actual = (
            await self._call(peer, messages.Sample(self._ucx.worker, tag, len(spans))),
            [],
        )

        def landed(number: int) -> None:
            actual.append(xxh3_64_intdigest(memory[slice(*spans[number])]))

        start = time.perf_counter()
        self._ucx.start(transfer := Transfer(memory, peer.worker, tag, spans, landed))
        if error := await transfer.error:
            raise TransferFailed(f"the transfer from {peer.address} failed: {error}")
        seconds = time.perf_counter() - start
        if (
            not isinstance(reply, messages.Sending)
            or actual != (reply.checksums[0] * len(spans))[: len(spans)]
        ):
            raise TransferFailed(
                f"the bytes from {peer.address} arrived damaged; check the network's hardware"
            )
        return {
            "bytes": len(spans) * _PIECE,
            "seconds": seconds,
            "round_trip": median(trips),
            "transport": peer.transport,
        }

    async def send(self, sample: messages.Sample) -> messages.Sending:
        if self._sending:
            raise Overloaded("the peer is being measured already; try again when that has ended")
        self._sending = True
        memory = await _scratch()
        sums = await asyncio.to_thread(
            lambda: [xxh3_64_intdigest(memory[slice(*each)]) for each in _spans(_SLOTS)]
        )
        self._ucx.start(
            transfer := Transfer(memory, sample.worker, sample.tag, _spans(sample.pieces), None)
        )
        transfer.error.add_done_callback(lambda _: setattr(self, "_sending", False))
        return messages.Sending([sums])

    async def _call(self, peer: Peer, request: messages.Request) -> messages.Reply:
        await asyncio.wait([call := peer.call(request)], timeout=self._node.settings.peer_timeout)
        if not call.done():
            raise TransferFailed(f"{peer.address} did not answer within peer_timeout")
        if isinstance(reply := call.result(), Refused):
            raise TransferFailed(f"{peer.address} cannot be measured: {reply.message}")
        return reply


async def _scratch() -> memoryview:
    return memoryview(await asyncio.to_thread(lambda: bytearray(os.urandom(_PIECE + 1)) * _SLOTS))


def _spans(pieces: int) -> list[tuple[int, int]]:
    return [(number % _SLOTS * _PIECE, (number % _SLOTS + 1) * _PIECE) for number in range(pieces)]
