"""A lookup of 512 blocks: idle beside a bare echo, and while the daemon copies and pulls."""

import multiprocessing
import os
import time
from statistics import median, quantiles

from kvd.bench import baselines, launch
from kvd.bench.workload import Engine, new_hashes
from kvd_client import Client, Layout

from .report import Row, in_turns
from .workloads import POOL, Blocks

LOOKUPS = 1000
PAUSE = 0.001  # between lookups, so that they sample the time and do not crowd the copies out


def bulk(run_dirs, pipe):
    """From one message until the next, the second daemon pulls, loads and stores."""
    with Client(run_dirs[0]) as holder, Client(run_dirs[1]) as puller:
        blocks = Blocks(64 << 10, holder, puller)
        block_ids, far = blocks.target.block_ids(blocks.count // 2), blocks.far
        while pipe.recv():
            pipe.send("started")
            while not pipe.poll():
                blocks.writer.store(hashes := new_hashes(len(block_ids)), block_ids).result()
                far.load(far.lookup(hashes).result(), block_ids).result()
                far.store(new_hashes(len(block_ids)), block_ids).result()
            pipe.send(pipe.recv())


def attach_and_store(client):
    engine = Engine(Layout(1, 512, 1, 4096, 16))
    hashes = new_hashes(512)
    cache = client.attach(engine.memory, engine.layout, "lookups")
    cache.store(hashes, range(512)).result()
    return cache, hashes


def microseconds(cache, hashes, pause=0):
    if pause:
        time.sleep(pause)
    start = time.perf_counter()
    hit = cache.lookup(hashes).result()
    seconds = time.perf_counter() - start
    hit.release().result()
    assert hit.blocks == 512
    return 1e6 * seconds


def lookups_and_echoes(cache, hashes, far_end):
    payload = b"".join(hashes)
    return {
        "ours": lambda: median(microseconds(cache, hashes) for _ in range(LOOKUPS)),
        "echo": lambda: 1e6 * median(far_end.echo_seconds(payload) for _ in range(LOOKUPS)),
    }


def on_one_core(rounds):
    """With no core to wake, the echo is at its fastest."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # which the processes inherit
    try:
        with launch.two_daemons(64 << 20) as daemons, baselines.far_end(1 << 20) as far_end:
            samples = in_turns(rounds, **lookups_and_echoes(*attach_and_store(daemons[1]), far_end))
    finally:
        os.sched_setaffinity(0, cores)
    return Row("The same, on one core", "us", samples["ours"], "ZMQ echo", samples["echo"], 3)


def rows(rounds):
    with launch.two_daemons(POOL) as daemons, baselines.far_end(1 << 20) as far_end:
        pipe, theirs = multiprocessing.Pipe()
        run_dirs = [each.status()["run_dir"] for each in daemons]
        multiprocessing.get_context("spawn").Process(
            target=bulk, args=(run_dirs, theirs), daemon=True
        ).start()
        cache, hashes = attach_and_store(daemons[1])

        def p99():
            return quantiles([microseconds(cache, hashes, PAUSE) for _ in range(LOOKUPS)], n=100)[
                -1
            ]

        def busy():
            pipe.send("start")
            pipe.recv()
            result = p99()
            pipe.send("stop")
            pipe.recv()
            while any(each.status()["pool"]["unsealed"] for each in daemons):
                time.sleep(0.01)
            return result

        busy()
        samples = in_turns(
            rounds,
            **lookups_and_echoes(cache, hashes, far_end),
            idle=p99,
            busy=busy,
        )
        pipe.send("")
    yield Row("Lookup of 512 blocks", "us", samples["ours"], "ZMQ echo", samples["echo"], 3)
    yield on_one_core(rounds)
    yield Row(
        "A lookup's p99 under bulk copies and pulls",
        "us",
        samples["busy"],
        "idle p99",
        samples["idle"],
        5,
    )
