"""What a block costs a full daemon in time and memory, by the size of the index and the prompt."""

import random
import signal
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
from support.daemons import Daemons, until

from kvd.bench.workload import Engine, new_hashes
from kvd_client import Client, Layout

from .report import Row, in_turns

ENTRY = 64  # bytes, so that the copy counts for nothing
SMALL = 100_000  # entries
LARGE = 1_000_000
BYTES_AN_ENTRY = 200
SHORT = 512  # blocks in a prompt
LONG = 8192
BLOCKS = 4 * LONG  # a round


class Full:
    def __init__(self, stack, entries):
        daemons = stack.enter_context(Daemons(show_logs=False))
        self._collected = daemons.directory / "collected"
        variables = {
            "PYTHONPATH": str(Path(__file__).with_name("collector")),
            "COLLECTED": str(self._collected),
        }
        self._daemon = daemons.member(pool=entries * ENTRY, variables=variables)
        self._entries = entries
        engine = Engine(Layout(1, LONG, 1, ENTRY, 16))
        client = stack.enter_context(Client(self._daemon.run_dir))
        self._cache = client.attach(engine.memory, engine.layout, "bench")
        self._prompts = deque(maxlen=entries // 2 // LONG)
        for _ in range(3 * entries // 2 // BLOCKS):
            self.store(LONG)

    def store(self, blocks):
        """Until it is sealed. Each block evicts another."""
        hashes = new_hashes(BLOCKS)
        start = time.perf_counter()
        for first in range(0, BLOCKS, blocks):
            result = self._cache.store(hashes[first : first + blocks], range(blocks)).result()
            assert result.stored == blocks
        until(lambda: not self._daemon.status()["pool"]["unsealed"])
        seconds = time.perf_counter() - start
        self._prompts.extend(hashes[first : first + LONG] for first in range(0, BLOCKS, LONG))
        return 1e6 * seconds / BLOCKS

    def lookup(self, blocks):
        """With its release, of prompts from all over the index."""
        prompts = random.sample(self._prompts, BLOCKS // LONG)
        firsts = range(0, LONG, blocks)
        parts = [prompt[first : first + blocks] for prompt in prompts for first in firsts]
        found = 0
        start = time.perf_counter()
        for hashes in parts:
            hit = self._cache.lookup(hashes).result()
            found += hit.blocks
            hit.release().result()
        seconds = time.perf_counter() - start
        assert found == BLOCKS
        return 1e6 * seconds / BLOCKS

    def collection(self):
        self._collected.write_text("")
        self._daemon.process.send_signal(signal.SIGUSR1)
        return 1000 * float(until(lambda: self._daemon.status() and self._collected.read_text()))

    def memory(self):
        return psutil.Process(self._daemon.process.pid).memory_info().rss - self._entries * ENTRY


def rows(rounds):
    with ExitStack() as stack:
        small = Full(stack, SMALL)
        large = Full(stack, LARGE)
        for name in ("store", "lookup"):
            samples = in_turns(
                rounds,
                base=partial(getattr(small, name), SHORT),
                large=partial(getattr(large, name), SHORT),
                long=partial(getattr(small, name), LONG),
            )
            work = f"{name.capitalize()}, a block"
            yield Row(
                f"{work}: 1,000,000 entries",
                "us",
                samples["large"],
                "100,000",
                samples["base"],
                1.5,
            )
            yield Row(f"{work}: 8,192 a prompt", "us", samples["long"], "512", samples["base"], 1.5)
        samples = in_turns(rounds, small=small.collection, large=large.collection)
        yield Row(
            "Full garbage collection: 1,000,000 entries",
            "ms",
            samples["large"],
            "100,000",
            samples["small"],
            1.5,
        )
        for full, entries in [(small, SMALL), (large, LARGE)]:
            budget = 100 + entries * BYTES_AN_ENTRY / 1e6
            work = f"Memory beyond the pool: {entries:,} entries"
            yield Row(work, "MB", [full.memory() / 1e6], "the budget", [budget], 1)
        each = (large.memory() - small.memory()) / (LARGE - SMALL)
        yield Row("Memory for each further entry", "B", [each], "the budget", [BYTES_AN_ENTRY], 1)
