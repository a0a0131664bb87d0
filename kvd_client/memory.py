"""Memory that the daemon can map."""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

from .errors import BadRequest

# A Python that was built against an old C library, as conda's are, has no names for these. It has
# no `os.memfd_create` either.
F_GET_SEALS = 1034
F_SEAL_SHRINK = 2
_F_ADD_SEALS = 1033
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_libc = ctypes.CDLL(None, use_errno=True)


class SharedMemory:
    """Zeroed memory in a memfd. It has no name, so a crash leaves nothing behind."""

    def __init__(self, nbytes: int) -> None:
        if nbytes < 1:
            raise BadRequest(f"SharedMemory needs a positive size, not {nbytes}")
        self.nbytes = nbytes
        self.fd: int = _libc.memfd_create(b"kvd", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if self.fd < 0:
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        self._close_fd = weakref.finalize(self, os.close, self.fd)
        os.ftruncate(self.fd, nbytes)
        # A mapping of a file that shrinks raises SIGBUS, so the daemon insists on this seal.
        fcntl.fcntl(self.fd, _F_ADD_SEALS, F_SEAL_SHRINK)
        self._mapping = mmap.mmap(self.fd, nbytes)
        populate(self._mapping, 0, nbytes)
        self.buffer = memoryview(self._mapping)

    def close(self) -> None:
        """Frees the memory, once no daemon has it attached and no array refers to it."""
        self._close_fd()
        self.fd = -1
        with suppress(BufferError):
            self.buffer.release()
            self._mapping.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class VmmTensors:
    """Contiguous CUDA tensors in memory from `cuMemCreate`.

    Such memory reaches the daemon as file descriptors. Together the tensors count as one memory
    that starts at the lowest address. It may have gaps between layers.
    """

    def __init__(self, tensors: Iterable[object]) -> None:
        self.tensors = list(tensors)
        if not self.tensors:
            raise BadRequest("VmmTensors needs at least one tensor")


def populate(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Faults pages in before the first copy, which would otherwise run at a tenth of the speed."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + start
    # Through ctypes because `mmap.madvise` keeps the GIL.
    failed = _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _MADV_POPULATE_WRITE)
    code = ctypes.get_errno()
    if failed and code != errno.EINVAL:  # An older kernel gives EINVAL.
        raise OSError(code, os.strerror(code))
