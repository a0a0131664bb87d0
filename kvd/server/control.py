"""The listening end of the control sockets."""

import asyncio
import errno
import logging
import socket
import struct
from collections.abc import Callable
from pathlib import Path

from kvd.rpc import descriptors
from kvd.rpc.channel import private_sockets

_CREDENTIALS = struct.Struct("3i")  # pid, uid and gid
_REST_WITHOUT_DESCRIPTORS = 1.0
log = logging.getLogger(__name__)


class ControlListener:
    def __init__(self, path: Path, on_client: Callable[[socket.socket, int], None]) -> None:
        """`on_client` gets each new connection, with the pid at its other end."""
        self._on_client = on_client
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with private_sockets():
            self._socket.bind(str(path))
        # A client connects here first, and then over ZMQ, which accepts without asking. So this
        # backlog bounds the descriptors that clients can take before the daemon has seen them.
        self._socket.listen(min(socket.SOMAXCONN, descriptors.limit() // 16))
        self._rest: asyncio.TimerHandle | None = None
        self._listen()

    def accept_all(self) -> None:
        while self._socket.fileno() >= 0 and not self._rest and self._accept():
            pass

    def close(self) -> None:
        if self._rest:
            self._rest.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _listen(self) -> None:
        self._rest = None
        self._loop.add_reader(self._socket, self._accept)

    def _accept(self) -> bool:
        try:
            connection, _ = self._socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._take_a_rest()
            return False
        connection.setblocking(False)
        options = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, _, _ = _CREDENTIALS.unpack(options)
        self._on_client(connection, pid)
        # Clients are refused at their hello well before this. Those that send none end up here.
        if descriptors.are_low():
            self._take_a_rest()
        return True

    def _take_a_rest(self) -> None:
        log.error("cannot accept more clients: out of file descriptors; raise `ulimit -n`")
        self._loop.remove_reader(self._socket)
        self._rest = self._loop.call_later(_REST_WITHOUT_DESCRIPTORS, self._listen)
