"""How long a daemon takes to serve again with a full pool file, beside a start with no file yet."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from kvd_client import KvdError, Layout, Namespace, Want

from . import launch
from .workload import Engine, new_hashes

_PROMPT = 500
_LAYOUT = Layout(
    layers=1, blocks=_PROMPT, heads=1, head_bytes=4096, block_tokens=16
)  # larger would hide the index


def rounds(entries: int, count: int) -> Iterator[tuple[float, float]]:
    """(seconds until the first hit, seconds until an empty daemon's first answer)"""
    pool, namespace = max(entries, 2 * _PROMPT) * _LAYOUT.head_bytes, Namespace.of("bench", _LAYOUT)
    prompts = [new_hashes(min(_PROMPT, entries - start)) for start in range(0, entries, _PROMPT)]
    system = os.statvfs("/dev/shm") if os.access("/dev/shm", os.W_OK) else None
    place = "/dev/shm" if system and system.f_bavail * system.f_frsize > 3 * pool else None
    with (
        launch.scratch() as scratch,
        tempfile.TemporaryDirectory(prefix="kvd-", dir=place) as directory,
    ):
        full, empty = Path(directory, "full"), Path(directory, "empty")
        with launch.daemon(scratch / "a", pool, f"--pool-file={full}") as client:
            cache = client.attach(Engine(_LAYOUT).memory, _LAYOUT, "bench")
            for hashes in prompts:
                cache.store(hashes, range(len(hashes))).result()

        def start(file: Path, expected: int) -> float:
            before = time.perf_counter()
            with launch.daemon(scratch / "a", pool, f"--pool-file={file}") as client:
                client.lookup([Want(namespace, prompts[0])]).result()
                seconds = time.perf_counter() - before
                if (found := client.status()["pool"]["entries"]) != expected:
                    raise KvdError(f"the daemon came back with {found} entries, not {expected}")
            return seconds

        for _ in range(count):
            yield start(full, entries), start(empty, 0)
            empty.unlink()
