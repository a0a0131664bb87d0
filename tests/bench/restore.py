"""What it costs to restore a full pool file and a disk tier's index, in time and memory.

PYTHONPATH=tests python -m bench.restore --entries 2000000
"""

import argparse
import multiprocessing
import os
import random
import resource
import tempfile
import time
from pathlib import Path

import psutil
from support.daemons import Daemons
from xxhash import xxh3_64_intdigest

from kvd.metrics.counters import Counters
from kvd.poolfile.restore import restore
from kvd.tiers.disk import records
from kvd.tiers.disk.files import DiskDirectory, SegmentName
from kvd_client.layout import Namespace, Segment

ENTRY_BYTES = 64
HASH_BYTES = 32
CHAIN_BLOCKS = 250
DISK_SEGMENTS = 16
EPOCH = "0"
NAMESPACE = Namespace("bench", (Segment(1, 1, ENTRY_BYTES),), 16)
CHECKSUM = xxh3_64_intdigest(bytes(ENTRY_BYTES))  # no block is ever written


def fill(path, entries, salts):
    """Store a quarter more than fits, so that slots and records have been reused."""
    cache = restore(path, entries * ENTRY_BYTES, EPOCH, Counters()).cache
    randomness = random.Random(0)
    blocks = max(1, min(CHAIN_BLOCKS, entries // salts))
    for chain in range(entries * 5 // 4 // blocks):
        namespace = NAMESPACE.salted(b"%d" % (chain % salts))
        hashes = [randomness.randbytes(HASH_BYTES) for _ in range(blocks)]
        reservation = cache.begin_store(namespace, hashes, None, 1)
        ready = cache.end_store(reservation, 1, written=True)
        cache.seal(ready, [CHECKSUM] * len(ready))


def measure_restore(path, entries):
    process = psutil.Process()
    before = process.memory_info()
    start = time.process_time()
    cache = restore(path, entries * ENTRY_BYTES, EPOCH, Counters()).cache
    seconds = time.process_time() - start
    after = process.memory_info()
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    private_bytes = (after.rss - after.shared) - (before.rss - before.shared)
    restored = cache.slabs.used // ENTRY_BYTES
    print(
        f"restore of {restored:,} entries: {seconds:.2f} s of CPU, peak RSS {peak_mib:,.0f} MiB, "
        f"then {private_bytes / restored:.0f} bytes of private memory an entry"
    )


def measure_daemon(path, entries):
    """From the start of the process until it answers a client."""
    with Daemons(show_logs=False) as daemons:
        start = time.perf_counter()
        flags = [f"--pool-file={path}", f"--cache-epoch={EPOCH}"]
        daemon = daemons.start(*flags, pool=entries * ENTRY_BYTES)
        seconds = time.perf_counter() - start
        cpu = psutil.Process(daemon.process.pid).cpu_times()
        restored = daemon.status()["pool"]["entries"]
        daemon.kill()
    print(
        f"daemon with {restored:,} entries: ready after {seconds:.2f} s, "
        f"and {cpu.user + cpu.system:.2f} s of CPU"
    )


def fill_disk(path, entries):
    """Only the index is written. The blocks files have their size, and no content."""
    directory = DiskDirectory(path)
    randomness = random.Random(1)
    chains = entries // CHAIN_BLOCKS // DISK_SEGMENTS
    chain_bytes = CHAIN_BLOCKS * records.padded(ENTRY_BYTES)
    for number in range(1, DISK_SEGMENTS + 1):
        name = SegmentName.new(number)
        directory.create(name)
        index = []
        for chain in range(chains):
            keys = [(randomness.randbytes(HASH_BYTES), CHECKSUM) for _ in range(CHAIN_BLOCKS)]
            record = records.Record(EPOCH, NAMESPACE, chain * chain_bytes, keys)
            index.append(records.encode(record, name.seed))
        directory.append_index(name, b"".join(index))
        os.truncate(max(path.glob("*.blocks")), chains * chain_bytes)


def measure_disk(path):
    with Daemons(show_logs=False) as daemons:
        empty = psutil.Process(daemons.start().process.pid).memory_info().rss
        start = time.perf_counter()
        daemon = daemons.start(f"--disk-dir={path}", "--disk-size=1TiB", f"--cache-epoch={EPOCH}")
        seconds = time.perf_counter() - start
        full = psutil.Process(daemon.process.pid).memory_info().rss
        listed = daemon.status()["disk"]["entries"]
    print(
        f"daemon with {listed:,} entries on disk: ready after {seconds:.2f} s, "
        f"with {(full - empty) / listed:.0f} bytes of memory an entry"
    )


def in_new_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed")


def main():
    parser = argparse.ArgumentParser(description="Time the restore of a full pool file.")
    parser.add_argument("--entries", type=int, default=200_000)
    parser.add_argument("--salts", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        path = Path(directory, "pool")
        in_new_process(fill, path, options.entries, options.salts)
        in_new_process(fill_disk, Path(directory, "disk"), options.entries)
        for _ in range(options.rounds):
            in_new_process(measure_restore, path, options.entries)
            measure_daemon(path, options.entries)
            measure_disk(Path(directory, "disk"))


if __name__ == "__main__":
    main()
