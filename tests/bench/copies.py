"""Loads and stores on one node, beside one memcpy."""

from kvd.bench import baselines, launch

from .report import Row, in_turns
from .workloads import GIB, POOL, Blocks


def rows(rounds):
    for kib in (8, 64):
        yield from _rows(rounds, kib)


def _rows(rounds, kib):
    with launch.two_daemons(POOL) as daemons:
        blocks, plain = Blocks(kib << 10, *daemons), baselines.pool_like(GIB)
        samples = in_turns(
            rounds,
            store=blocks.store,
            load=lambda: blocks.load(blocks.near),
            inwards=lambda: (
                GIB / baselines.memcpy_seconds(plain, blocks.source.memory.buffer[:GIB]) / 1e9
            ),
            outwards=lambda: (
                GIB / baselines.memcpy_seconds(blocks.target.memory.buffer[:GIB], plain) / 1e9
            ),
        )
    yield Row(
        f"Load, rows of {kib} KiB", "GB/s", samples["load"], "memcpy", samples["outwards"], 1.0
    )
    yield Row(
        f"Store, rows of {kib} KiB", "GB/s", samples["store"], "memcpy", samples["inwards"], 0.9
    )
    yield Row(
        "Sealing after that store", "GB/s", blocks.seal_rates[2:], "memcpy", samples["inwards"]
    )
