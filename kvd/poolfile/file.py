"""The file itself: its lock, its header and its size."""

import fcntl
import logging
import mmap
import os
import secrets
import stat
import struct
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from kvd_client.memory import F_GET_SEALS

from ..errors import StartError
from ..units import format_size

VERSION = 1
BLOCKS_AT = 64 << 10
_MAGIC = b"\x89kvdpool"
_FIELDS = struct.Struct("<8sQQQ16s")  # magic, version, pool size, seed, digest of the cache epoch
_HEADER_BYTES = _FIELDS.size + 8
log = logging.getLogger(__name__)


class Header(NamedTuple):
    pool_size: int
    seed: int  # of the records' checksums, so that no earlier record, and no hash or token, passes for one

    @property
    def records_at(self) -> int:
        return BLOCKS_AT + _round_up(self.pool_size, BLOCKS_AT)


class PoolFile:
    """Locked while this object or any mapping lives. hugetlbfs has no `write`, so all writing is through mappings."""

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self.path = path
        self.fd = _open_and_lock(path, create)
        weakref.finalize(self, os.close, self.fd)
        self.in_memory = False
        with suppress(OSError):
            fcntl.fcntl(self.fd, F_GET_SEALS)  # which only tmpfs and hugetlbfs have
            self.in_memory = True
        self._page = os.fstatvfs(self.fd).f_bsize if self.in_memory else mmap.PAGESIZE
        # A daemon killed before it wrote the header leaves nothing, or one page of zeros.
        blank = self.size in (0, self._page) and not any(os.pread(self.fd, mmap.PAGESIZE, 0))
        if not blank and os.pread(self.fd, len(_MAGIC), 0) != _MAGIC:
            raise StartError(
                f"{path} is not a kvd pool file, and was left as it is; choose another --pool-file"
            )
        if create:
            os.fchmod(self.fd, 0o600)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def memory_needed(self, pool_size: int) -> int:
        """Negative if the file has more already. Huge pages are set aside beforehand, and are not available memory."""
        needed = BLOCKS_AT + pool_size - os.fstat(self.fd).st_blocks * 512
        system = os.fstatvfs(self.fd)
        if system.f_blocks and needed > (free := system.f_bavail * system.f_frsize):
            raise StartError(
                f"a pool of {format_size(pool_size)} does not fit: the file system of {self.path} has "
                f"{format_size(free)} free. Lower --pool-size, or enlarge it (for Docker's /dev/shm, --shm-size)"
            )
        return needed if self._page == mmap.PAGESIZE else 0

    def read_header(self, epoch: str) -> Header | None:
        """None if nothing in the file can be used."""
        data = os.pread(self.fd, _HEADER_BYTES, 0).ljust(_HEADER_BYTES, b"\0")
        magic, version, pool_size, seed, epoch_digest = _FIELDS.unpack_from(data)
        if magic != _MAGIC or (version, pool_size) == (VERSION, 0):
            return None
        if version > VERSION:
            trouble = f"has the format {version} of a newer kvd, and this one reads only {VERSION}"
        elif data != _with_checksum(data[: _FIELDS.size]):
            trouble = "has a damaged header"
        elif epoch_digest != xxh3_128_digest(epoch.encode()):
            trouble = "is of another cache_epoch"
        elif self.size < (header := Header(pool_size, seed)).records_at:
            trouble = "has been cut short"
        else:
            return header
        log.warning("the pool file %s %s; starting with an empty cache", self.path, trouble)
        return None

    def trim(self, header: Header) -> None:
        """Cuts off a hole at the end, which a kill leaves while the pool grows, and which would pass for records."""
        end = header.records_at
        with suppress(OSError):  # no data after `end`
            while True:
                end = os.lseek(self.fd, os.lseek(self.fd, end, os.SEEK_DATA), os.SEEK_HOLE)
        os.ftruncate(self.fd, _round_up(end, self._page))

    def begin(self, pool_size: int, epoch: str) -> Header:
        """Discards all records, and leaves the blocks."""
        header = Header(pool_size, secrets.randbits(64))
        os.ftruncate(self.fd, _round_up(header.records_at, self._page))
        if self.size > header.records_at:
            records = self.map(header.records_at, self.size)
            records[:] = bytes(len(records))
        self.write_header(header, epoch)
        return header

    def map_blocks(self, pool_size: int) -> mmap.mmap:
        """From the start of the file, which grows if it must."""
        if self.size <= self._page:
            os.ftruncate(self.fd, self._page)
            self.write_header(Header(0, 0), "")
        before, needed = self.size, _round_up(BLOCKS_AT + pool_size, self._page)
        try:
            os.ftruncate(self.fd, max(before, needed))
            return mmap.mmap(self.fd, needed)
        except OSError:
            os.ftruncate(self.fd, before)
            raise

    def map(self, start: int, end: int) -> memoryview:
        """At least that range. It is allocated first, since a mapping reports a full file system with SIGBUS."""
        first, end = start - start % self._page, _round_up(end, self._page)
        os.posix_fallocate(self.fd, first, end - first)
        return memoryview(mmap.mmap(self.fd, end - first, offset=first))[start - first :]

    def write_header(self, header: Header, epoch: str) -> None:
        fields = _FIELDS.pack(_MAGIC, VERSION, *header, xxh3_128_digest(epoch.encode()))
        self.map(0, _HEADER_BYTES)[:_HEADER_BYTES] = _with_checksum(fields)


def _open_and_lock(path: Path, create: bool) -> int:
    while True:
        try:
            if create:
                path.parent.mkdir(0o750, parents=True, exist_ok=True)
            fd = os.open(
                path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_CREAT * create, 0o600
            )
        except OSError as error:
            why = "it is a symbolic link" if os.path.islink(path) else error.strerror
            raise StartError(
                f"cannot open the pool file {path} ({why}); give --pool-file a file on tmpfs, such as /dev/shm/kvd.pool"
            ) from None
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode):
                raise StartError(f"{path} is not a regular file; choose another --pool-file")
            if create and found.st_uid != os.geteuid():  # who could put wrong blocks into it
                raise StartError(
                    f"the pool file {path} belongs to another user; chown it, or choose another"
                )
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartError(
                    f"the pool file {path} is in use by another kvd; stop it, or choose another --pool-file"
                ) from None
        except StartError:
            os.close(fd)
            raise
        if os.fstat(fd).st_nlink:  # or a purge has removed it meanwhile
            return fd
        os.close(fd)


def _with_checksum(fields: bytes) -> bytes:
    return fields + xxh3_64_intdigest(fields).to_bytes(8, "little")


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
