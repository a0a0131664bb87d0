"""`kvd pause`, `kvd resume` and `kvd purge`."""

import os
from pathlib import Path

from kvd_client import Client, Unavailable

from ..disk.files import Directory
from ..errors import StartError
from ..poolfile.file import PoolFile
from .status import TIMEOUT

_PURGE_TIMEOUT = 600.0


def pause(run_dir: Path, paused: bool) -> None:
    with Client(run_dir, timeout=TIMEOUT, operator=True) as client:
        (client.pause() if paused else client.resume()).result(TIMEOUT)
    print(
        "paused: engines compute everything themselves until `kvd resume`" if paused else "resumed"
    )


def purge(
    run_dir: Path, pool_file: Path | None, disk_dir: Path | None, namespace: str | None
) -> None:
    if namespace == "":
        raise StartError(
            "--namespace is empty; give a name from `kvd status`, or leave it out to purge all"
        )
    try:
        client = Client(run_dir, timeout=TIMEOUT, operator=True)
    except Unavailable as error:
        if not (pool_file or disk_dir):
            raise StartError(
                f"{error}. To remove what a stopped daemon has left, give --pool-file or --disk-dir"
            ) from None
        if namespace is not None:
            raise StartError(
                "only a running daemon can purge one namespace; start it, or leave --namespace out"
            ) from None
        _remove(pool_file, disk_dir)
        return
    with client:
        status = client.status()
        for given, its in [
            (pool_file, status["pool"]["file"]),
            (disk_dir, status["disk"] and status["disk"]["dir"]),
        ]:
            if given and not (its and os.path.realpath(its) == os.path.realpath(given)):
                raise StartError(
                    f"the daemon in {run_dir} does not use {given}, so nothing was purged. Leave that path out to "
                    "purge this daemon, or give the --run-dir of the one that it belongs to"
                )
        print(f"purged {client.purge(namespace).result(_PURGE_TIMEOUT)} entries")


def _remove(pool_file: Path | None, disk_dir: Path | None) -> None:
    """Both are locked before either is touched."""
    file = PoolFile(pool_file, create=False) if pool_file and os.path.lexists(pool_file) else None
    directory = Directory(disk_dir) if disk_dir and disk_dir.exists() else None
    try:
        if file:
            file.path.unlink()
            print(f"removed {file.path}")
        if directory:
            directory.remove_all()
            print(f"emptied {directory.path}")
    except OSError as error:
        raise StartError(
            f"cannot remove {error.filename} ({error.strerror}); run this as the daemon's user"
        ) from None
    if not (file or directory):
        print("no daemon is running, and there is nothing to remove")
