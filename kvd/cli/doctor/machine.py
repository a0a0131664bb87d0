"""The daemon, its sockets, its memory and its files."""

import grp
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from kvd_client import KvdError, Unavailable, paths

from ...devices.host import COPIER
from ...devices.pool import HEADROOM, available_memory, lockable_memory
from ...settings import Settings
from ...units import format_size
from .findings import FAIL, OK, WARN, Finding, Status
from .network import usable_rdma


def daemon(settings: Settings, status: Status, refusal: KvdError | None) -> Iterator[Finding]:
    if status:
        yield Finding(
            OK, "daemon", f"kvd {status['version']}, pid {status['pid']}, in {settings.run_dir}"
        )
        if status["paused"]:
            yield Finding(
                WARN, "daemon", "it is paused, so every lookup misses", "run `kvd resume`"
            )
        for line in status["cannot_share"]:
            yield Finding(WARN, "engines", line, "start the engines alike in those fields")
    elif isinstance(refusal, Unavailable):
        yield Finding(
            WARN, "daemon", f"none answers in {settings.run_dir}; checking whether one could start"
        )
    else:
        yield Finding(FAIL, "daemon", str(refusal), "read its log, and restart it")
    if (status["copier"] if status else COPIER) != "native":
        yield Finding(
            WARN,
            "copies",
            "host copies use numpy, which is slow",
            "reinstall kvd with a C compiler present",
        )


def check(settings: Settings, status: Status) -> Iterator[Finding]:
    size = status["pool"]["capacity_bytes"] if status else settings.pool_size
    path = (
        (status["pool"]["file"] and Path(status["pool"]["file"])) if status else settings.pool_file
    )
    needed = 0 if status else max(0, size - _allocated(path))
    yield _sockets(settings.run_dir)
    yield _memory(status, needed)
    yield _memlock(status, size)
    yield _pool_file(path, needed, is_ours=bool(status))
    if status and (disk := status["disk"]):
        yield _disk(Path(disk["dir"]), disk["capacity_bytes"] - disk["used_bytes"])
    elif not status and settings.disk_dir and not _can_make_files(settings.disk_dir):
        yield Finding(
            FAIL, "disk", f"cannot make files in {settings.disk_dir}", "give a writable --disk-dir"
        )
    elif not status and settings.disk_dir and settings.disk_size:
        yield _disk(
            settings.disk_dir,
            settings.disk_size - sum(map(_allocated, settings.disk_dir.glob("*"))),
        )


def _sockets(run_dir: Path) -> Finding:
    try:
        found = {name: (run_dir / name).stat() for name in (paths.LIFELINE, paths.REQUESTS)}
    except PermissionError:
        return Finding(
            FAIL,
            "sockets",
            f"this user cannot enter {run_dir}",
            "run as the daemon's user, or in its group",
        )
    except OSError:
        if _can_make_files(run_dir):
            return Finding(OK, "sockets", f"can be made in {run_dir}")
        return Finding(
            FAIL,
            "sockets",
            f"cannot be made in {run_dir}",
            "make that directory, or give another --run-dir",
        )
    for name, each in found.items():
        if (mode := stat.S_IMODE(each.st_mode)) != 0o660:
            effect = "lets anybody read the cache" if mode & 0o002 else "may lock engines out"
            return Finding(
                FAIL,
                "sockets",
                f"the mode {mode:o} of {name} {effect}",
                f"chmod 660 {run_dir / name}",
            )
    group = str(gid := found[paths.LIFELINE].st_gid)
    with suppress(KeyError):
        group = grp.getgrgid(gid).gr_name
    if not os.access(run_dir / paths.LIFELINE, os.W_OK):
        return Finding(FAIL, "sockets", "this user cannot use them", f"add it to the group {group}")
    if not (directory := run_dir.stat()).st_mode & (0o011 if directory.st_gid == gid else 0o001):
        fix = f"chgrp {group} {run_dir} && chmod g+x {run_dir}"
        return Finding(WARN, "sockets", f"the group {group} cannot enter {run_dir}", fix)
    return Finding(OK, "sockets", f"open to the daemon's user and the group {group}")


def _memory(status: Status, needed: int) -> Finding:
    available, bound = status["limits"]["memory"] if status else available_memory()
    found = f"{bound} has {format_size(available)} available"
    found += f", and the pool needs {format_size(needed)}" if needed else " beside the pool"
    if needed + HEADROOM <= available:
        return Finding(OK, "memory", found)
    more = "raise MemoryMax= or the container's memory limit" if "cgroup" in bound else "add memory"
    return Finding(FAIL, "memory", found, f"lower --pool-size, or {more}")


def _memlock(status: Status, size: int) -> Finding:
    limit = status["limits"]["memlock"] if status else lockable_memory()
    if limit is None or limit >= size:
        return Finding(OK, "memlock", "covers the pool")
    if not usable_rdma(status):
        return Finding(
            OK, "memlock", f"{format_size(limit)}; only RDMA would need it to cover the pool"
        )
    fix = "set LimitMEMLOCK=infinity or `ulimit -l unlimited`, or grant IPC_LOCK"
    return Finding(
        FAIL, "memlock", f"{format_size(limit)}, and RDMA must lock {format_size(size)}", fix
    )


def _pool_file(path: Path | None, needed: int, *, is_ours: bool) -> Finding:
    if not path:
        return Finding(OK, "pool file", "none, so the pool goes with the daemon")
    place = _nearest(path.parent)
    mounts = [
        each
        for each in psutil.disk_partitions(all=True)
        if place.resolve().is_relative_to(each.mountpoint)
    ]
    kind = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype
    system = os.statvfs(place)
    if not (is_ours or _can_make_files(place)):
        return Finding(
            FAIL, "pool file", f"this user cannot write in {place}", "give it a directory there"
        )
    if not is_ours and os.path.exists(path) and path.stat().st_uid != os.geteuid():
        return Finding(
            FAIL,
            "pool file",
            f"{path} is another user's",
            "run this as the daemon's user, or chown it",
        )
    if system.f_blocks and needed > (free := system.f_bavail * system.f_frsize):
        found = f"{place} has {format_size(free)} free, and the pool needs {format_size(needed)}"
        return Finding(
            FAIL, "pool file", found, "lower --pool-size, or enlarge it: mount -o remount,size=..."
        )
    if kind not in ("tmpfs", "hugetlbfs"):
        found = f"{path} is on {kind}: stores wear its disk, and a GPU cannot pin it"
        return Finding(
            FAIL, "pool file", found, "put it on tmpfs or hugetlbfs, such as /dev/shm/kvd.pool"
        )
    return Finding(OK, "pool file", f"{path}, on {kind}")


def _disk(path: Path, needed: int) -> Finding:
    if (free := psutil.disk_usage(str(_nearest(path))).free) >= needed:
        return Finding(OK, "disk", f"{path} has room for the disk tier")
    found = f"{path} has {format_size(free)} free, and the disk tier may take {format_size(needed)} more"
    return Finding(FAIL, "disk", found, "lower --disk-size, or make room")


def _allocated(path: Path | None) -> int:
    with suppress(OSError):
        return path.stat().st_blocks * 512 if path else 0
    return 0


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _can_make_files(directory: Path) -> bool:
    return (place := _nearest(directory)).is_dir() and os.access(place, os.W_OK | os.X_OK)
