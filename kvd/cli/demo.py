"""`kvd demo`: one prompt's blocks, from an engine's memory through two daemons into another's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from kvd_client import Layout

from ..units import format_size
from . import launch
from .workload import Engine, new_hashes, pool_size, require_memory

_LLAMA_3_8B = Layout(layers=32, blocks=288, heads=8, head_bytes=2 * 16 * 128 * 2, block_tokens=16)
_BLOCKS = 256


def run() -> None:
    layout = _LLAMA_3_8B
    block_bytes = layout.nbytes // layout.blocks
    nbytes, pool = _BLOCKS * block_bytes, pool_size(_BLOCKS, block_bytes)
    require_memory(2 * (layout.nbytes + pool), "close other programs")
    print(
        f"A prompt of {_BLOCKS * layout.block_tokens} tokens for Llama-3-8B has {format_size(nbytes)} of KV cache."
    )
    print("Starting daemons A and B on loopback.")
    with launch.two_daemons(pool) as (a, b):
        source, target = Engine(layout), Engine(layout)
        source.fill()
        hashes, source_ids = new_hashes(_BLOCKS), source.block_ids(_BLOCKS)
        writer = a.attach(source.memory, layout, "llama-3-8b")
        with _step("store in A", nbytes):
            writer.store(hashes, source_ids).result()
        for name, client in (
            ("pull from A to B over UCX, and load", b),
            ("load from A", a),
            ("load from B", b),
        ):
            cache, block_ids = (
                client.attach(target.memory, layout, "llama-3-8b"),
                target.block_ids(_BLOCKS),
            )
            target.bytes[:] = 0
            with _step(name, nbytes):
                cache.load(cache.lookup(hashes).result(), block_ids).result()
            target.require_equal(block_ids, source, source_ids)
    print("Every byte of the three loads equals what was stored.")


@contextmanager
def _step(name: str, nbytes: int) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    print(f"  {name:<38}{seconds * 1e3:6.0f} ms {nbytes / seconds / 1e9:6.1f} GB/s")
