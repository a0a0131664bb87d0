"""A plain ZMQ socket on the event loop: twice as quick to answer as `zmq.asyncio`."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import zmq

from kvd_client.codec import Encoder

# Messages handled before the rest of the loop gets a turn. The copies that they ask for start only then.
_BURST = 4
# As plain integers: arithmetic on pyzmq's enums costs microseconds.
_NOBLOCK, _MORE, _EVENTS, _POLLIN = (
    int(zmq.NOBLOCK),
    int(zmq.SNDMORE),
    int(zmq.EVENTS),
    int(zmq.POLLIN),
)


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
        """Call after any use of the socket, which may have consumed the edge that its descriptor signals."""
        if not self._will_drain:
            self._will_drain = True
            self._loop.call_soon(self._drain)

    def close(self) -> None:
        self._loop.remove_reader(self.socket.fileno())
        self.socket.close()

    def _drain(self) -> None:
        self._will_drain = more = True
        try:
            for _ in range(_BURST):
                if self.socket.closed or not cast(int, self.socket.get(_EVENTS)) & _POLLIN:
                    more = False
                    return
                frame = self.socket.recv(copy=False)
                frames = [frame.bytes]
                while frame.more:
                    frame = self.socket.recv(copy=False)
                    frames.append(frame.bytes)
                self._receive(frames)
        finally:
            self._will_drain = False
            if more:
                self.poke()


@contextmanager
def private_sockets() -> Iterator[None]:
    """Sockets bound inside are born with mode 0660, which is all the access control there is."""
    before = os.umask(0o117)
    try:
        yield
    finally:
        os.umask(before)
