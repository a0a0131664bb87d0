"""A load of blocks that are only on the disk, beside a plain O_DIRECT read of the same bytes."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kvd_client import KvdError

from ..disk.records import ALIGN, padded
from . import launch
from .workload import Engine, new_hashes, pool_size

_READ_BYTES = 8 << 20


def rounds(
    source: Engine, target: Engine, blocks: int, plain: memoryview, count: int, place: Path
) -> Iterator[tuple[float, float]]:
    """(seconds from the lookup to the last byte in the engine, seconds of the plain read into `plain`)"""
    layout = source.layout
    entry_bytes = layout.layers * layout.head_bytes
    disk_size = (1 << 20) + 4 * blocks * padded(entry_bytes)
    with (
        launch.scratch() as scratch,
        tempfile.TemporaryDirectory(prefix="kvd-", dir=place) as directory,
    ):
        daemon = (
            scratch / "a",
            pool_size(blocks, entry_bytes),
            f"--disk-dir={directory}",
            f"--disk-size={disk_size}",
        )
        hashes, stored_from = new_hashes(blocks), source.block_ids(blocks)
        with launch.daemon(*daemon, "--disk-write-rate=1TiB") as client:
            client.attach(source.memory, layout, "bench").store(hashes, stored_from).result()
            while (status := client.status())["disk"]["entries"] < blocks:
                if any(status["counters"]["disk_errors"].values()):
                    raise KvdError(
                        f"cannot write to {place}; give --disk-dir a directory with room"
                    )
                time.sleep(0.01)
        for _ in range(count):
            with launch.daemon(*daemon) as client:
                cache, block_ids = (
                    client.attach(target.memory, layout, "bench"),
                    target.block_ids(blocks),
                )
                target.bytes[:] = 0
                baseline, start = _read_seconds(Path(directory), plain), time.perf_counter()
                cache.load(cache.lookup(hashes).result(), block_ids).result()
                yield time.perf_counter() - start, baseline
                target.require_equal(block_ids, source, stored_from)


def _read_seconds(directory: Path, into: memoryview) -> float:
    start, position, usable = time.perf_counter(), 0, len(into) // ALIGN * ALIGN
    for path in sorted(directory.glob("*.blocks")):
        with open(path, "rb", buffering=0) as file:
            with suppress(OSError):  # then the daemon does without it too
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            while nbytes := file.readinto(into[position : min(position + _READ_BYTES, usable)]):
                position = (position + nbytes) % usable
    return time.perf_counter() - start
