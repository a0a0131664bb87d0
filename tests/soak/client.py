"""A client of the soak run. It stores and loads until SIGTERM, and checks every loaded byte."""

import random
import signal
import sys
import time
import traceback
from pathlib import Path

import numpy as np
from support.ranks import Rank, prompt

from kvd_client import Client, KvdError, Layout, Timeout

LAYOUTS = [Layout(4, 96, 2, 32768, 16), Layout(3, 96, 1, 4096, 16)]
STUCK_SECONDS = 60
TALLIES = ("rounds", "loaded_bytes", "failed_requests")


def fill(block_hash, words):
    return np.arange(words, dtype=np.uint64) * np.uint64(int.from_bytes(block_hash[:8]) | 1)


def one_round(engine, hashes, randomness, tally):
    block_ids, shape = engine.block_ids(len(hashes)), engine.pages.shape[1:]
    right = [fill(each, np.prod(shape) // 8).view(np.uint8).reshape(shape) for each in hashes]
    hit = engine.cache.lookup(hashes).result(STUCK_SECONDS)
    if randomness.random() < 0.03:
        return  # abandons its pins
    engine.pages[block_ids] = 0
    with hit:
        engine.cache.load(hit, block_ids[: hit.blocks]).result(STUCK_SECONDS)
    for number, block_id in enumerate(block_ids):
        if number >= hit.blocks:
            engine.pages[block_id] = right[number]
        elif not np.array_equal(engine.pages[block_id], right[number]):
            sys.exit(f"WRONG BYTE in block {number}")
    tally[1] += hit.blocks * right[0].size
    engine.cache.store(hashes, block_ids).result(STUCK_SECONDS)


def main(run_dir, tally_file, seed):
    stopping, randomness = [], random.Random(seed)
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))
    tally = np.memmap(tally_file, np.int64, "r+")
    engines = [Rank(Path(run_dir), each, required=False, timeout=STUCK_SECONDS) for each in LAYOUTS]
    while not stopping:
        hashes = prompt(randomness.randrange(12), randomness.randrange(1, 96))
        try:
            one_round(randomness.choice(engines), hashes, randomness, tally)
        except Timeout:
            traceback.print_exc()
            with Client(run_dir) as client:
                sys.exit(f"STUCK JOB at {time.strftime('%X')}; the daemon says {client.status()}")
        except KvdError as error:
            if error.code not in ("unavailable", "expired", "transfer"):
                raise
            tally[2] += 1
            time.sleep(0.02)
        tally[0] += 1


if __name__ == "__main__":
    main(*sys.argv[1:])
