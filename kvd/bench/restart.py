"""Measures a restart with a full pool file, against a start with no pool file yet."""

import os
import tempfile
import time
from pathlib import Path

from kvd_client import KvdError, Layout, Namespace, Want

from . import launch
from .figures import Timing
from .workload import Engine, new_hashes

_PROMPT_BLOCKS = 500
# The entries are small, because the time to map a large pool would hide the index's cost.
_LAYOUT = Layout(layers=1, blocks=_PROMPT_BLOCKS, heads=1, head_bytes=4096, block_tokens=16)


def measure(entries: int, rounds: int) -> list[Timing]:
    """Time each round from the daemon's launch until it has answered its first lookup."""
    pool_bytes = max(entries, 2 * _PROMPT_BLOCKS) * _LAYOUT.head_bytes
    namespace = Namespace.of("bench", _LAYOUT)
    prompts = [
        new_hashes(min(_PROMPT_BLOCKS, entries - start))
        for start in range(0, entries, _PROMPT_BLOCKS)
    ]
    parent_dir = "/dev/shm" if _shm_has_room(3 * pool_bytes) else None
    with (
        launch.scratch() as scratch,
        tempfile.TemporaryDirectory(prefix="kvd-", dir=parent_dir) as directory,
    ):
        run_dir = scratch / "a"
        full_file = Path(directory, "full")
        empty_file = Path(directory, "empty")
        with launch.daemon(run_dir, pool_bytes, f"--pool-file={full_file}") as client:
            cache = client.attach(Engine(_LAYOUT).memory, _LAYOUT, "bench")
            for hashes in prompts:
                cache.store(hashes, range(len(hashes))).result()

        def seconds_to_start(pool_file: Path, expected: int) -> float:
            start = time.perf_counter()
            with launch.daemon(run_dir, pool_bytes, f"--pool-file={pool_file}") as client:
                client.lookup([Want(namespace, prompts[0])]).result()
                seconds = time.perf_counter() - start
                restored = client.status()["pool"]["entries"]
                if restored != expected:
                    raise KvdError(f"the daemon came back with {restored} entries, not {expected}")
            return seconds

        timings = []
        for _ in range(rounds):
            restart = seconds_to_start(full_file, expected=entries)
            baseline = seconds_to_start(empty_file, expected=0)
            timings.append(Timing(restart, baseline))
            empty_file.unlink()
        return timings


def _shm_has_room(nbytes: int) -> bool:
    if not os.access("/dev/shm", os.W_OK):
        return False
    space = os.statvfs("/dev/shm")
    return space.f_bavail * space.f_frsize > nbytes
