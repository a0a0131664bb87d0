"""Finds the sockets that UCX opens, of which it tells nothing."""

import os
import socket
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

SocketAddress = tuple[str, int]


class ListeningSocket(NamedTuple):
    fd: int
    inode: int
    address: SocketAddress

    @property
    def is_open(self) -> bool:
        """This takes no descriptor, so it works when there is none left."""
        try:
            return os.fstat(self.fd).st_ino == self.inode
        except OSError:
            return False


def listening_sockets() -> set[ListeningSocket]:
    found = set()
    for tcp in _tcp_sockets():
        with suppress(OSError):  # closed meanwhile
            if tcp.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                inode = os.fstat(tcp.fileno()).st_ino
                found.add(ListeningSocket(tcp.fileno(), inode, tcp.getsockname()[:2]))
    return found


def hang_up(addresses: Collection[SocketAddress]) -> None:
    """End this process's connections to these addresses. Their owner then closes the sockets."""
    with suppress(OSError):  # There is no descriptor for the listing.
        for tcp in _tcp_sockets():
            with suppress(OSError):  # not connected
                if tcp.getpeername()[:2] in addresses:
                    tcp.shutdown(socket.SHUT_RDWR)


def _tcp_sockets() -> Iterator[socket.socket]:
    """Each is only borrowed, until the next."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        try:
            borrowed = socket.socket(fileno=fd)
        except OSError:  # not a socket, or closed since the listing
            continue
        try:
            is_ip = borrowed.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip and borrowed.type == socket.SOCK_STREAM:
                yield borrowed
        finally:
            borrowed.detach()
