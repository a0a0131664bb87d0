"""The pool's memory."""

import ctypes
import logging
import mmap
import os
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from kvd_client.memory import populate

from ..errors import StartError
from ..units import format_size
from . import numa

CHUNK_BYTES = 2 << 30
HEADROOM = 128 << 20  # for the daemon itself
_MOST_THREADS = 8
_CAP_IPC_LOCK = 14
log = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, nbytes: int, mapping: mmap.mmap, start: int = 0, fd: int | None = None
    ) -> None:
        """The pool is `nbytes` of `mapping` from `start`. A file's mapping comes with its `fd`."""
        self._mapping = mapping
        self._start = start
        self._fd = fd
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTDUMP, mmap.MADV_DONTFORK):
            with suppress(OSError):
                mapping.madvise(advice)
        self.view = memoryview(mapping)[start : start + nbytes]
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.view))
        self.chunks = self.chunks_of(nbytes)

    @classmethod
    def anonymous(cls, nbytes: int) -> "Pool":
        require_room(nbytes, nbytes)
        try:
            return cls(nbytes, mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))
        except OSError as error:
            raise no_memory(nbytes, error) from None

    @staticmethod
    def chunks_of(nbytes: int) -> list[tuple[int, int]]:
        return [
            (start, min(start + CHUNK_BYTES, nbytes)) for start in range(0, nbytes, CHUNK_BYTES)
        ]

    def fault_in(self, abandon: Callable[[], bool] = bool) -> None:
        """A page lands on the NUMA node that first touches it, so the chunks take turns with the nodes.

        That needs no privilege, whereas containers forbid `mbind`.
        """
        nodes = numa.nodes()

        def touch(number: int) -> None:
            start, end = self.chunks[number]
            if not abandon():
                numa.run_on(nodes[number % len(nodes)])
                populate(self._mapping, self._start + start, end - start)
                if (
                    self._fd is not None
                ):  # on a kernel that cannot populate, a full tmpfs would end in SIGBUS
                    os.posix_fallocate(self._fd, self._start + start, end - start)

        try:
            self.for_each_chunk("faulting in the pool", touch)
        except OSError as error:
            raise no_memory(len(self.view), error) from None

    def for_each_chunk(self, doing: str, work: Callable[[int], None]) -> None:
        """Runs `work` on every chunk's number, in parallel. With a large pool that is slow enough to log."""
        total, done = len(self.view), 0
        with ThreadPoolExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0)))) as threads:
            for (start, end), _ in zip(
                self.chunks, threads.map(work, range(len(self.chunks))), strict=True
            ):
                tenth, done = done * 10 // total, done + end - start
                if len(self.chunks) > 1 and done * 10 // total > tenth:
                    log.info("%s: %s of %s", doing, format_size(done), format_size(total))


def require_room(pool_size: int, needed: int) -> None:
    available, bound = available_memory()
    if needed + HEADROOM > available:
        raise StartError(
            f"a pool of {format_size(pool_size)} does not fit: {bound} has {format_size(available)} of memory "
            f"available, and the daemon needs {format_size(HEADROOM)}. Lower --pool-size, or add memory"
        )


def no_memory(nbytes: int, error: OSError) -> StartError:
    return StartError(
        f"cannot allocate a pool of {format_size(nbytes)} ({error.strerror}). Lower --pool-size, or raise the "
        "process's limits (ulimit -v and -f); for a pool file, enlarge its file system or reserve more huge pages"
    )


def available_memory(root: Path = Path("/")) -> tuple[int, str]:
    """Bytes that this process can still take without being killed, and what sets that bound."""
    machine = _numbers(root / "proc/meminfo")["MemAvailable:"] * 1024
    return min([(machine, "this machine"), *((room, "its cgroup") for room in _cgroup_rooms(root))])


def lockable_memory() -> int | None:
    """None for no limit."""
    capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return (
        None
        if limit == resource.RLIM_INFINITY or int(capabilities, 16) >> _CAP_IPC_LOCK & 1
        else limit
    )


def _cgroup_rooms(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit, usage, prefix = (
                "memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in (root / "sys/fs/cgroup" / mount / level for level in (own, *own.parents)):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                stat = _numbers(group / "memory.stat")
                reclaimable = stat.get(f"{prefix}inactive_file", 0) + stat.get(
                    f"{prefix}active_file", 0
                )
                yield max(
                    0,
                    int((group / limit).read_text())
                    - int((group / usage).read_text())
                    + reclaimable,
                )


def _numbers(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
