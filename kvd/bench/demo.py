"""`kvd demo`: moves one prompt's blocks from one engine, through two daemons, to another."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvd.config.units import format_size
from kvd_client import Layout

from . import launch
from .workload import Engine, new_hashes, pool_size, require_memory

_LLAMA_3_8B = Layout(layers=32, blocks=288, heads=8, head_bytes=2 * 16 * 128 * 2, block_tokens=16)
_BLOCKS = 256


def run() -> None:
    layout = _LLAMA_3_8B
    block_bytes = layout.nbytes // layout.blocks
    nbytes = _BLOCKS * block_bytes
    pool_bytes = pool_size(_BLOCKS, block_bytes)
    require_memory(2 * (layout.nbytes + pool_bytes), "close other programs")
    tokens = _BLOCKS * layout.block_tokens
    print(f"A prompt of {tokens} tokens for Llama-3-8B has {format_size(nbytes)} of KV cache.")
    print("Starting daemons A and B on loopback.")
    with launch.two_daemons(pool_bytes) as (daemon_a, daemon_b):
        source = Engine(layout)
        target = Engine(layout)
        source.fill()
        hashes = new_hashes(_BLOCKS)
        source_ids = source.block_ids(_BLOCKS)
        writer = daemon_a.attach(source.memory, layout, "llama-3-8b")
        with _step("store in A", nbytes):
            writer.store(hashes, source_ids).result()
        for name, daemon in (
            ("pull from A to B over UCX, and load", daemon_b),
            ("load from A", daemon_a),
            ("load from B", daemon_b),
        ):
            cache = daemon.attach(target.memory, layout, "llama-3-8b")
            block_ids = target.block_ids(_BLOCKS)
            target.bytes[:] = 0
            with _step(name, nbytes):
                hit = cache.lookup(hashes).result()
                cache.load(hit, block_ids).result()
            target.require_equal(block_ids, source, source_ids)
    print("Every byte of the three loads equals what was stored.")


@contextmanager
def _step(name: str, nbytes: int) -> Iterator[None]:
    """Time the body, and print its duration and throughput."""
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"  {name:<38}{seconds * 1e3:6.0f} ms {nbytes / seconds / 1e9:6.1f} GB/s")
