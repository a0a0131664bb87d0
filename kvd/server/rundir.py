"""One daemon a run directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvd_client import paths

from ..errors import StartError

_LONGEST_SOCKET_PATH = 107


@contextmanager
def claim(run_dir: Path) -> Iterator[None]:
    """The kernel drops the lock when its holder dies, so a killed daemon never blocks the next one."""
    sockets = [run_dir / paths.LIFELINE, run_dir / paths.REQUESTS]
    if max(len(bytes(path)) for path in sockets) > _LONGEST_SOCKET_PATH:
        raise StartError(
            f"the run directory {run_dir} is too long for a Unix socket; choose a shorter --run-dir"
        )
    try:
        run_dir.mkdir(0o750, parents=True, exist_ok=True)
        lock = os.open(run_dir / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o660)
    except OSError as error:
        raise StartError(
            f"cannot use the run directory {run_dir} ({error.strerror}); choose a writable one with --run-dir"
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            pid = os.read(lock, 32).decode(errors="replace").strip()
            raise StartError(
                f"another kvd (pid {pid}) is already running in {run_dir}; stop it, or choose another --run-dir"
            ) from None
        os.ftruncate(lock, 0)
        os.write(lock, b"%d\n" % os.getpid())
        _remove(sockets)
        try:
            yield
        finally:
            _remove(sockets)
    finally:
        os.close(lock)


def _remove(sockets: list[Path]) -> None:
    for path in sockets:
        if path.is_socket():
            path.unlink()
        elif os.path.lexists(path):
            raise StartError(
                f"{path} is in the way and is not a socket; move it, or choose another --run-dir"
            )
