"""Maps the memfds that hold an engine's host memory. Everything here blocks."""

import ctypes
import fcntl
import itertools
import mmap
import os
from collections.abc import Sequence
from contextlib import ExitStack

from kvd_client.errors import BadRequest
from kvd_client.memory import F_GET_SEALS, F_SEAL_SHRINK, populate

# Python's `mmap` cannot choose an address, and has no names for these.
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def map_one(fd: int, nbytes: int) -> mmap.mmap:
    _check(fd, nbytes)
    mapping = mmap.mmap(fd, nbytes)
    populate(mapping, 0, nbytes)
    return mapping


def map_side_by_side(fds: Sequence[int], sizes: Sequence[int]) -> tuple[mmap.mmap, list[int]]:
    """Return one mapping of all the memfds, and where each starts. Closing it unmaps them all."""
    for fd, nbytes in zip(fds, sizes, strict=True):
        _check(fd, nbytes)
    whole_pages = [nbytes + -nbytes % mmap.PAGESIZE for nbytes in sizes]
    *starts, span = itertools.accumulate(whole_pages, initial=0)
    with ExitStack() as undo:
        mapping = undo.enter_context(mmap.mmap(-1, span, mmap.MAP_PRIVATE | _MAP_NORESERVE))
        base = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        for fd, nbytes, start in zip(fds, sizes, starts, strict=True):
            _map_at(base + start, fd, nbytes)
            populate(mapping, start, nbytes)
        undo.pop_all()
    return mapping, starts


def _map_at(address: int, fd: int, nbytes: int) -> None:
    protection = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, nbytes, protection, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))


def _check(fd: int, nbytes: int) -> None:
    if not fcntl.fcntl(fd, F_GET_SEALS) & F_SEAL_SHRINK:
        raise BadRequest(
            "the memory could shrink: seal it with F_SEAL_SHRINK, as SharedMemory does"
        )
    size = os.fstat(fd).st_size
    if size < nbytes:
        raise BadRequest(f"the memory has {size} bytes, not {nbytes}")
