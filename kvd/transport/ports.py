"""Finds the listening sockets that a library opens, to learn later whether it has closed one."""

import os
import socket
from contextlib import suppress
from typing import NamedTuple


class ListeningSocket(NamedTuple):
    fd: int
    inode: int

    @property
    def is_open(self) -> bool:
        """This takes no descriptor, so it works when there is none left."""
        try:
            return os.fstat(self.fd).st_ino == self.inode
        except OSError:
            return False


def listening_sockets() -> set[ListeningSocket]:
    found = set()
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # not a socket, or closed since the listing
            borrowed = socket.socket(fileno=fd)
            try:
                if borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(ListeningSocket(fd, os.fstat(fd).st_ino))
            finally:
                borrowed.detach()
    return found
