"""What the machine can do without kvd. Run as a module, this is the far end of both socket baselines."""

import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import zmq

from ..devices.pool import Pool
from .launch import child, scratch


def pool_like(nbytes: int) -> memoryview:
    """Memory of the same kind as the daemon's: pre-faulted, in huge pages where the kernel gives them."""
    pool = Pool.anonymous(nbytes)
    pool.fault_in()
    return pool.view


def memcpy_seconds(destination: memoryview, source: memoryview) -> float:
    start = time.perf_counter()
    destination[:] = source
    return time.perf_counter() - start


class FarEnd:
    def __init__(self, stream: socket.socket, dealer: zmq.Socket[bytes]) -> None:
        self._stream = stream
        self._dealer = dealer

    def tcp_seconds(self, destination: memoryview) -> float:
        start = time.perf_counter()
        self._dealer.send(b"")
        while destination:
            if not (received := self._stream.recv_into(destination, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the baseline's sender has gone")
            destination = destination[received:]
        return time.perf_counter() - start

    def echo_seconds(self, payload: bytes) -> float:
        start = time.perf_counter()
        self._dealer.send(payload)
        self._dealer.recv()
        return time.perf_counter() - start


@contextmanager
def far_end(nbytes: int) -> Iterator[FarEnd]:
    context: zmq.Context[Any]
    with (
        scratch() as directory,
        socket.create_server(("127.0.0.1", 0)) as listener,
        zmq.Context() as context,
        closing(context.socket(zmq.DEALER)) as dealer,
    ):
        endpoint = f"ipc://{directory}/echo"
        command = [
            sys.executable,
            "-P",
            "-m",
            __name__,
            endpoint,
            str(listener.getsockname()[1]),
            str(nbytes),
        ]
        with child(command, directory / "log"):
            listener.settimeout(60)
            with listener.accept()[0] as stream:
                dealer.linger = 0
                dealer.connect(endpoint)
                yield FarEnd(stream, dealer)


def _answer(endpoint: str, port: int, nbytes: int) -> None:
    """Echoes every message but the empty one, which asks for `nbytes` over TCP."""
    source = pool_like(nbytes)
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(endpoint)
    stream = socket.create_connection(("127.0.0.1", port))
    while True:
        caller, payload = router.recv(), router.recv()
        if payload:
            router.send(caller, zmq.SNDMORE)
            router.send(payload)
        else:
            stream.sendall(source)


if __name__ == "__main__":
    _answer(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
