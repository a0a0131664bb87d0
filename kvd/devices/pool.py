"""The pool's memory, and how much memory the daemon may take.

The pool is one mapping, either anonymous or of a pool file. It is divided into chunks, and each
chunk is faulted in and pinned for the GPU as a unit. The whole pool is faulted in at the start, so
that a lack of memory stops the start with a clear message instead of killing a running daemon.
"""

import ctypes
import logging
import mmap
import os
import resource
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvd.config.errors import StartError
from kvd.config.units import format_size
from kvd_client.memory import populate

from . import numa

CHUNK_BYTES = 2 << 30
HEADROOM = 128 << 20  # The memory that the daemon needs besides the pool.
_MAX_THREADS = 8
_CAP_IPC_LOCK = 1 << 14

log = logging.getLogger(__name__)


class AvailableMemory(NamedTuple):
    nbytes: int
    limited_by: str  # The words that messages use: "this machine" or "its cgroup".


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps a group's memory figures."""

    mount: str
    limit: str
    usage: str
    stat_prefix: str


_CGROUP_V1 = _CgroupFiles(
    mount="sys/fs/cgroup/memory",
    limit="memory.limit_in_bytes",
    usage="memory.usage_in_bytes",
    stat_prefix="total_",
)
_CGROUP_V2 = _CgroupFiles(
    mount="sys/fs/cgroup",
    limit="memory.max",
    usage="memory.current",
    stat_prefix="",
)


class Pool:
    def __init__(
        self, nbytes: int, mapping: mmap.mmap, start: int = 0, fd: int | None = None
    ) -> None:
        """Use `nbytes` of `mapping`, from `start`. For a pool file, also pass its `fd`."""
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
        """Return the start and end offset of each chunk of a pool of this size."""
        return [
            (start, min(start + CHUNK_BYTES, nbytes)) for start in range(0, nbytes, CHUNK_BYTES)
        ]

    def fault_in(self, abandon: Callable[[], bool] = lambda: False) -> None:
        """Allocate every page, spreading the chunks over the NUMA nodes.

        A page lands on the node that first touches it, so each chunk is touched from the CPUs of
        the next node. That needs no privilege, whereas containers forbid `mbind`. Once `abandon`
        returns true, the remaining chunks are skipped.
        """
        nodes = numa.nodes()

        def touch(chunk: int) -> None:
            if abandon():
                return
            start, end = self.chunks[chunk]
            numa.run_on(nodes[chunk % len(nodes)])
            populate(self._mapping, self._start + start, end - start)
            if self._fd is not None:
                # On a kernel that cannot populate, a full tmpfs would otherwise cause a SIGBUS.
                os.posix_fallocate(self._fd, self._start + start, end - start)

        try:
            self.for_each_chunk("faulting in the pool", touch)
        except OSError as error:
            raise no_memory(len(self.view), error) from None

    def for_each_chunk(self, doing: str, work: Callable[[int], None]) -> None:
        """Call `work` with the index of every chunk, in parallel.

        That is slow for a large pool, so progress is logged at every tenth, labelled `doing`.
        """
        total = len(self.view)
        logged_tenths = 0
        with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
            # The results arrive in order, so everything up to this chunk's end is done.
            for chunk, _ in enumerate(threads.map(work, range(len(self.chunks)))):
                _, done = self.chunks[chunk]
                tenths = done * 10 // total
                if len(self.chunks) > 1 and tenths > logged_tenths:
                    log.info("%s: %s of %s", doing, format_size(done), format_size(total))
                    logged_tenths = tenths


def require_room(pool_size: int, needed: int) -> None:
    """Raise StartError unless the daemon can allocate the `needed` bytes of its pool."""
    available, limited_by = available_memory()
    if needed + HEADROOM > available:
        raise StartError(
            f"a pool of {format_size(pool_size)} does not fit: "
            f"{limited_by} has {format_size(available)} of memory available, "
            f"and the daemon needs {format_size(HEADROOM)}. Lower --pool-size, or add memory"
        )


def no_memory(nbytes: int, error: OSError) -> StartError:
    return StartError(
        f"cannot allocate a pool of {format_size(nbytes)} ({error.strerror}). "
        "Lower --pool-size, or raise the process's limits (ulimit -v and -f); "
        "for a pool file, enlarge its file system or reserve more huge pages"
    )


def available_memory(root: Path = Path("/")) -> AvailableMemory:
    """Return how much more memory this process can take without being killed."""
    machine_bytes = _read_numbers(root / "proc/meminfo")["MemAvailable:"] * 1024
    limits = [AvailableMemory(machine_bytes, "this machine")]
    limits += [AvailableMemory(nbytes, "its cgroup") for nbytes in _available_in_cgroups(root)]
    return min(limits)


def lockable_memory() -> int | None:
    """Return how many bytes this process may lock in memory, or None if there is no limit."""
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft_limit == resource.RLIM_INFINITY or _effective_capabilities() & _CAP_IPC_LOCK:
        return None
    return soft_limit


def _effective_capabilities() -> int:
    status = Path("/proc/self/status").read_text()
    mask = status.partition("CapEff:")[2].split()[0]
    return int(mask, 16)


def _available_in_cgroups(root: Path) -> Iterator[int]:
    """Yield the bytes left under the limit of this process's cgroup, and of each ancestor."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            files = _CGROUP_V2
        elif "memory" in controllers.split(","):
            files = _CGROUP_V1
        else:
            continue
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            # Skip a group that is not mounted here, or whose limit is "max".
            with suppress(OSError, ValueError):
                yield _available_in_cgroup(root / files.mount / group, files)


def _available_in_cgroup(directory: Path, files: _CgroupFiles) -> int:
    stat = _read_numbers(directory / "memory.stat")
    limit = int((directory / files.limit).read_text())
    usage = int((directory / files.usage).read_text())
    # The usage includes the page cache, which the kernel reclaims before it kills anything.
    page_cache = sum(
        stat.get(files.stat_prefix + name, 0) for name in ("inactive_file", "active_file")
    )
    return max(0, limit - usage + page_cache)


def _read_numbers(path: Path) -> dict[str, int]:
    """Read a file in which each line starts with a name and a number."""
    rows = [line.split() for line in path.read_text().splitlines()]
    return {row[0]: int(row[1]) for row in rows}
