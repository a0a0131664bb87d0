"""The directory and its files. Every call blocks, so the event loop makes none."""

import errno
import fcntl
import logging
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..errors import StartError
from . import records

VERSION = 1
_FILE = re.compile(r"kvd(\d+)-(\d{1,11})-([0-9a-f]{16})\.(blocks|index|draft)")
log = logging.getLogger(__name__)


class Name(NamedTuple):
    number: int
    seed: int  # of its records' checksums, so that no hash or token passes for a record

    @classmethod
    def new(cls, number: int) -> "Name":
        return cls(number, secrets.randbits(64))


class Directory:
    """Locked while this object lives. Files that are not named as kvd's are left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.direct = True
        try:
            path.mkdir(0o700, parents=True, exist_ok=True)
            self._fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            weakref.finalize(self, os.close, self._fd)
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartError(
                f"the disk directory {path} is in use by another kvd; stop it, or choose another --disk-dir"
            ) from None
        except OSError as error:
            raise StartError(
                f"cannot use the disk directory {path} ({error.strerror}); choose another --disk-dir"
            ) from None

    def names(self) -> list[Name]:
        """Oldest first."""
        found = list(self._matches())
        if newer := {int(each[1]) for each in found} - {VERSION}:
            log.warning(
                "%s has files in the format %d of another kvd; they are not read, and not counted",
                self.path,
                max(newer),
            )
        return sorted(
            {Name(int(each[2]), int(each[3], 16)) for each in found if int(each[1]) == VERSION}
        )

    def sizes(self, name: Name) -> tuple[int, int]:
        blocks, index = (self._path(name, kind).stat().st_size for kind in ("blocks", "index"))
        return blocks, index

    def create(self, name: Name) -> None:
        try:
            for kind in ("blocks", "index"):
                os.close(
                    os.open(self._path(name, kind), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
                )
            os.fsync(self._fd)
        except OSError:
            self.remove(name)
            raise

    def remove(self, name: Name) -> None:
        for kind in ("index", "draft", "blocks"):
            self._path(name, kind).unlink(missing_ok=True)

    def remove_all(self) -> None:
        for each in list(self._matches()):
            (self.path / each[0]).unlink()
        os.fsync(self._fd)

    def read_blocks(self, name: Name, offset: int, buffers: Sequence[memoryview]) -> int:
        """Less than the buffers hold if the file ends early. All is aligned."""
        with self._open(name, "blocks", os.O_RDONLY) as fd:
            return _transfer(os.preadv, fd, buffers, offset)

    def write_blocks(self, name: Name, offset: int, buffers: Sequence[memoryview]) -> None:
        with self._open(name, "blocks", os.O_WRONLY) as fd:
            _write(fd, buffers, offset)
            if not self.direct:
                os.posix_fadvise(fd, offset, 0, os.POSIX_FADV_DONTNEED)

    def read_index(self, name: Name) -> tuple[list[records.Batch], int]:
        with self._open(name, "index", os.O_RDONLY) as fd, open(fd, "rb", closefd=False) as file:
            return records.scan(file.read(), name.seed)

    def append_index(self, name: Name, data: bytes) -> None:
        with self._open(name, "index", os.O_WRONLY) as fd:
            _write(fd, [memoryview(data)], os.fstat(fd).st_size)

    def replace_index(self, name: Name, batches: list[records.Batch]) -> None:
        with self._open(name, "draft", os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as fd:
            _write(
                fd, [memoryview(b"".join(records.encode(each, name.seed) for each in batches))], 0
            )
        self._path(name, "draft").replace(self._path(name, "index"))
        os.fsync(self._fd)

    def _matches(self) -> Iterator[re.Match[str]]:
        return filter(None, map(_FILE.fullmatch, os.listdir(self.path)))

    def _path(self, name: Name, kind: str) -> Path:
        return self.path / f"kvd{VERSION}-{name.number:08d}-{name.seed:016x}.{kind}"

    @contextmanager
    def _open(self, name: Name, kind: str, flags: int) -> Iterator[int]:
        """Each use opens anew, so that a file that was deleted is noticed and its room is freed."""
        fd = os.open(self._path(name, kind), flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        try:
            if os.fstat(fd).st_uid != os.geteuid():  # who could have put wrong blocks into it
                raise PermissionError(
                    errno.EPERM, "it belongs to another user", str(self._path(name, kind))
                )
            if kind == "blocks" and self.direct:
                try:
                    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
                except OSError:
                    self.direct = False
            yield fd
        finally:
            os.close(fd)


def _write(fd: int, buffers: Sequence[memoryview], offset: int) -> None:
    if _transfer(os.pwritev, fd, buffers, offset) < sum(map(len, buffers)):
        raise OSError(errno.EIO, "a write was cut short")
    os.fdatasync(fd)


def _transfer(
    call: Callable[[int, Sequence[memoryview], int], int],
    fd: int,
    buffers: Sequence[memoryview],
    offset: int,
) -> int:
    """One call moves at most 2 GiB, and may move less."""
    left, total = list(filter(len, buffers)), 0
    while left and (moved := call(fd, left, offset + total)):
        total += moved
        if moved % records.ALIGN and call is os.preadv:  # the end of the file
            break
        while left and moved >= len(left[0]):
            moved -= len(left.pop(0))
        left[:1] = [each[moved:] for each in left[:1]]
    return total
