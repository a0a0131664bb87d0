"""A plain ZMQ socket on the event loop: twice as quick to answer as `zmq.asyncio`."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import zmq

from kvd_client.codec import Encoder

# This much is handled before the rest of the loop gets a turn. The copies that the messages ask for
# start only then, and a long lookup takes tens of milliseconds.
_BURST_MESSAGES = 4
_BURST_BYTES = 256 << 10
# As plain integers, since arithmetic on pyzmq's enums costs microseconds.
_NOBLOCK = int(zmq.NOBLOCK)
_MORE = int(zmq.SNDMORE)
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)


class Channel:
    def __init__(self, socket: zmq.Socket[Any], receive: Callable[[list[bytes]], None]) -> None:
        self.socket = socket
        self._receive = receive
        self._encoder = Encoder()
        self._loop = asyncio.get_running_loop()
        self._will_drain = False
        socket.linger = 0
        self._loop.add_reader(socket.fileno(), self._drain)
        self.poke()

    def send(self, envelope: tuple[object, ...], to: bytes | None = None) -> bool:
        """False if the receiver is gone, or has stopped reading."""
        data = self._encoder.encode(envelope)
        try:
            if to is not None:
                self.socket.send(to, _NOBLOCK | _MORE)
            self.socket.send(data, _NOBLOCK, copy=True)
        except zmq.ZMQError:
            return False
        finally:
            self.poke()
        return True

    def poke(self) -> None:
        """Call this after any use of the socket, which may have eaten its descriptor's signal."""
        if not self._will_drain:
            self._will_drain = True
            self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()

    def _drain(self) -> None:
        self._will_drain = True  # so that the replies do not poke
        may_have_more = True
        try:
            may_have_more = self._receive_burst()
        finally:
            self._will_drain = False
            if may_have_more:
                self.poke()

    def _receive_burst(self) -> bool:
        """Return False if the socket was found empty."""
        nbytes = 0
        for _ in range(_BURST_MESSAGES):
            if self.socket.closed or not cast(int, self.socket.get(_EVENTS)) & _POLLIN:
                return False
            frame = self.socket.recv(copy=False)
            frames = [frame.bytes]
            while frame.more:
                frame = self.socket.recv(copy=False)
                frames.append(frame.bytes)
            self._receive(frames)
            nbytes += len(frames[-1])
            if nbytes > _BURST_BYTES:
                break
        return True


@contextmanager
def private_sockets() -> Iterator[None]:
    """Sockets bound inside are born with mode 0660, which is all the access control there is."""
    before = os.umask(0o117)
    try:
        yield
    finally:
        os.umask(before)
