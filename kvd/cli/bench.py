"""`kvd bench`: each path through the public client, in turns with its baseline."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from kvd_client import Cache, Client, KvdError, Layout, Namespace

from ..units import format_size
from . import baselines, bench_disk, bench_restart, launch
from .figures import cells, summary
from .workload import Engine, new_hashes, pool_size, require_memory

_LOOKUPS = 200  # a round
_BASELINES = {
    "store": "memcpy",
    "load": "memcpy",
    "lookup": "ZMQ echo",
    "pull": "raw TCP",
    "pull+load": "raw TCP",
}


def run(
    blocks: int,
    layers: int,
    row_bytes: int,
    rounds: int,
    entries: int,
    disk_dir: Path,
    *,
    as_json: bool,
) -> None:
    layout = Layout(
        layers=layers, blocks=blocks + blocks // 8, heads=1, head_bytes=row_bytes, block_tokens=16
    )
    nbytes, pool = blocks * layers * row_bytes, pool_size(blocks, layers * row_bytes)
    require_memory(2 * (layout.nbytes + pool + nbytes), "lower --blocks")
    with ExitStack() as stack:
        puller = None
        if launch.has_ucx():
            holder, puller = stack.enter_context(launch.two_daemons(pool))
        else:
            holder = stack.enter_context(
                launch.daemon(stack.enter_context(launch.scratch()) / "a", pool)
            )
        bench = _Bench(
            layout, blocks, holder, puller, stack.enter_context(baselines.far_end(nbytes))
        )
        list(bench.round())  # fills the pools, so that every measured store and pull evicts
        samples = defaultdict(list)
        for _ in range(rounds):
            for name, ours, baseline in bench.round():
                samples[name].append((ours, baseline))
        results = {
            name: summary(pairs, _BASELINES[name], None if name == "lookup" else nbytes)
            for name, pairs in samples.items()
        }
        report = {
            "restart_entries": entries,
            "blocks": blocks,
            "layers": layers,
            "row_bytes": row_bytes,
            "bytes": nbytes,
            "rounds": rounds,
            "cpus": len(os.sched_getaffinity(0)),
            "copier": holder.status()["copier"],
            "results": results,
        }
    from_disk = bench_disk.rounds(bench.source, bench.target, blocks, bench.plain, rounds, disk_dir)
    results["disk load"] = summary(list(from_disk), "O_DIRECT read", nbytes)
    results["restart"] = summary(list(bench_restart.rounds(entries, rounds)), "empty start", None)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


class _Bench:
    def __init__(
        self,
        layout: Layout,
        blocks: int,
        holder: Client,
        puller: Client | None,
        far_end: baselines.FarEnd,
    ) -> None:
        self._blocks = blocks
        self._hashes: list[bytes] = []
        self._stored_from: list[int] = []
        self._far_end = far_end
        self._holder = holder
        self.source, self.target = Engine(layout), Engine(layout)
        self.source.fill()
        self._writer = holder.attach(self.source.memory, layout, "bench")
        self._reader = holder.attach(self.target.memory, layout, "bench")
        self._remote = puller and puller.attach(self.target.memory, layout, "bench")
        self.plain = baselines.pool_like(blocks * Namespace.of("bench", layout).entry_bytes)

    def round(self) -> Iterator[tuple[str, float, float]]:
        """(path, its seconds, its baseline's seconds)"""
        nbytes = len(self.plain)
        baseline = baselines.memcpy_seconds(self.plain, self.source.memory.buffer[:nbytes])
        yield "store", self._store(), baseline

        baseline = baselines.memcpy_seconds(self.target.memory.buffer[:nbytes], self.plain)
        yield "load", self._load(self._reader), baseline

        payload = b"".join(self._hashes)
        baseline = median(self._far_end.echo_seconds(payload) for _ in range(_LOOKUPS))
        yield "lookup", median(self._lookup() for _ in range(_LOOKUPS)), baseline

        if self._remote:
            baseline = self._far_end.tcp_seconds(self.plain)
            yield "pull", self._pull(self._remote), baseline

            self._store()
            baseline = self._far_end.tcp_seconds(self.plain)
            yield "pull+load", self._load(self._remote), baseline

    def _store(self) -> float:
        """Of a new prompt, until it is visible."""
        self._hashes, self._stored_from = (
            new_hashes(self._blocks),
            self.source.block_ids(self._blocks),
        )
        start = time.perf_counter()
        stored = self._writer.store(self._hashes, self._stored_from).result()
        seconds = time.perf_counter() - start
        if stored.stored != self._blocks:
            raise KvdError(f"the store left blocks out: {stored}")
        while self._holder.status()["pool"][
            "unsealed"
        ]:  # or the checksums would slow the next baseline
            time.sleep(0.005)
        return seconds

    def _pull(self, cache: Cache) -> float:
        """Pool to pool. Entries are verified in order, so all are there once the last can be loaded."""
        start = time.perf_counter()
        cache.load(cache.lookup(self._hashes).result(), [0], start=self._blocks - 1).result()
        seconds = time.perf_counter() - start
        self._load(cache)
        return seconds

    def _load(self, cache: Cache) -> float:
        """From the lookup until the last byte is in the engine's memory."""
        self.target.bytes[:] = 0
        block_ids = self.target.block_ids(self._blocks)
        start = time.perf_counter()
        cache.load(cache.lookup(self._hashes).result(), block_ids).result()
        seconds = time.perf_counter() - start
        self.target.require_equal(block_ids, self.source, self._stored_from)
        return seconds

    def _lookup(self) -> float:
        start = time.perf_counter()
        hit = self._reader.lookup(self._hashes).result()
        seconds = time.perf_counter() - start
        hit.release().result()
        return seconds


def _print(report: dict[str, Any]) -> None:
    print(
        f"{report['blocks']} blocks of {report['layers']} layers x {format_size(report['row_bytes'])} at random "
        f"block ids, every byte checked.\nMedians of {report['rounds']} rounds on {report['cpus']} CPUs, "
        f"{report['copier']} copies. The restart is with {report['restart_entries']} entries.\n"
        "Where the figures are times, a lower ratio is better."
    )
    table = Table("path", "kvd", "baseline", "", "ratio", "range", box=None)
    for name, each in report["results"].items():
        table.add_row(name, *cells(each))
    Console().print(table)
    if "pull" not in report["results"]:
        print("The peer pull was not measured: it needs kvd's `ucx` extra.")
