"""Whether one daemon keeps eight GPUs' links busy, on a driver that models only their timing."""

import argparse
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import NamedTuple

import psutil

from kvd.bench import launch
from kvd.bench.workload import new_hashes
from kvd_client import Client, Layout

GIB = 1 << 30
LINK = 50e9  # bytes a second, and the next two: as in timing_driver.c
FIRST_ADDRESS = 1 << 56
GPU_BYTES = 1 << 40
JOBS = 24  # on each GPU in a round
JOB_BYTES = 256 << 20
LEAST_SHARE = 0.9  # of the links
MOST_CPU_MS = 2.0  # a GB


class Case(NamedTuple):
    name: str
    gpus: int
    layers: int
    heads: int  # on each GPU
    block_tokens: int
    cache_bytes: int  # on each GPU
    is_one_engine: bool = False

    def layout(self, gpu):
        head_bytes = self.block_tokens * 512  # K and V of 128 bfloat16 each
        blocks = self.cache_bytes // (self.layers * self.heads * head_bytes)
        share = {"first_head": gpu * self.heads, "total_heads": self.gpus * self.heads}
        shape = self.layers, blocks, self.heads, head_bytes, self.block_tokens
        return Layout(*shape, **share if self.is_one_engine else {})


CASES = [
    Case("Llama 3 8B, one H100", 1, 32, 8, 16, 56 * GIB),
    Case("8 x Llama 3 8B, H100", 8, 32, 8, 16, 56 * GIB),
    Case("8 x Llama 3 8B, H200", 8, 32, 8, 16, 112 * GIB),  # too far between layers for 2D copies
    Case("Llama 3 70B, TP=8", 8, 80, 1, 16, 50 * GIB, is_one_engine=True),
    Case("Llama 3 70B, TP=8, blocks of 64", 8, 80, 1, 64, 50 * GIB, is_one_engine=True),
]


class Node:
    """One case's engines, attached to the daemon."""

    def __init__(self, case, run_dir, daemon, stack):
        self._case = case
        self._daemon = daemon
        self._caches = []
        for gpu in range(case.gpus):
            layout = case.layout(gpu)
            array = {"shape": (layout.nbytes,), "typestr": "|u1"}
            array["data"] = (FIRST_ADDRESS + gpu * GPU_BYTES, False)
            memory = SimpleNamespace(__cuda_array_interface__=array)
            client = stack.enter_context(Client(run_dir))
            self._caches.append(client.attach(memory, layout, case.name))
        self._block_bytes = layout.layers * layout.heads * layout.head_bytes
        count = JOB_BYTES // self._block_bytes
        self._block_ids = random.Random(0).sample(range(layout.blocks), count)
        self._hashes = new_hashes(count)
        wait([cache.store(self._hashes, self._block_ids) for cache in self._caches])

    def loads(self):
        """The share of the links that a round of loads fills, and the daemon's CPU ms a GB."""
        hits = [self._hit(cache, JOBS) for cache in self._caches]
        cpu = self._cpu_seconds()
        start = time.perf_counter()
        pairs = list(zip(self._caches, hits, strict=True)) * JOBS
        wait([cache.load(hit, self._block_ids) for cache, hit in pairs])
        seconds = time.perf_counter() - start
        nbytes = len(pairs) * len(self._block_ids) * self._block_bytes
        share = nbytes / seconds / (LINK * self._case.gpus)
        return share, 1e12 * (self._cpu_seconds() - cpu) / nbytes

    def small_load(self, *, behind_large_ones):
        """The milliseconds that a load of one block takes."""
        cache = self._caches[0]
        hit = self._hit(cache, JOBS + 1)
        large = [cache.load(hit, self._block_ids) for _ in range(JOBS * behind_large_ones)]
        wait(large[:1])
        start = time.perf_counter()
        cache.load(hit, self._block_ids[:1]).result()
        seconds = time.perf_counter() - start
        wait(large)
        hit.release()
        return 1000 * seconds

    def _hit(self, cache, readers):
        hit = cache.lookup(self._hashes, readers=readers).result()
        assert hit.blocks == len(self._hashes)
        return hit

    def _cpu_seconds(self):
        """From the scheduler's own count, which is far finer than the usual ticks."""
        threads = Path(f"/proc/{self._daemon.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def wait(futures):
    for future in futures:
        future.result()


def measure(node, rounds):
    shares, costs = zip(*[node.loads() for _ in range(1 + rounds)][1:], strict=True)
    is_met = median(shares) >= LEAST_SHARE and median(costs) <= MOST_CPU_MS
    alone, behind = (
        median(node.small_load(behind_large_ones=busy) for _ in range(rounds))
        for busy in (False, True)
    )
    return [
        f"{median(shares):.2f}x ({min(shares):.2f}-{max(shares):.2f})",
        f"{median(costs):.1f} ms",
        "met" if is_met else "**missed**",
        f"{alone:.1f} ms",
        f"{behind:.1f} ms",
    ]


def run(rounds):
    print(f"Medians of {rounds} rounds on {len(os.sched_getaffinity(0))} CPUs.", end=" ")
    print(f"The target is {LEAST_SHARE}x the links, at {MOST_CPU_MS:g} ms of CPU a GB or less.\n")
    print("| Case | Loads, of the links | CPU a GB | | One block | Behind large loads |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        with launch.scratch() as scratch, ExitStack() as stack:
            run_dir = scratch / "run"
            stack.enter_context(launch.daemon(run_dir, 3 * GIB, "--cuda-copy=engines"))
            (daemon,) = psutil.Process().children()
            cells = measure(Node(case, run_dir, daemon, stack), rounds)
        print(f"| {' | '.join([case.name, *cells])} |", flush=True)


def run_on_timing_driver():
    """In a new process, since the loader reads LD_LIBRARY_PATH only at the start."""
    source = Path(__file__).with_name("timing_driver.c")
    with launch.scratch() as scratch:
        library = scratch / "libcuda.so.1"
        flags = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        command = [sys.executable, "-m", __spec__.name, "--has-driver", *sys.argv[1:]]
        variables = os.environ | {"LD_LIBRARY_PATH": str(scratch)}
        return subprocess.run(command, env=variables).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--has-driver", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("give at least one round")
    sys.exit(run(arguments.rounds) if arguments.has_driver else run_on_timing_driver())
