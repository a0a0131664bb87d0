"""Seeded kills, freezes, restarts and disk faults of three daemons and their clients, under load.

One daemon and one client are only ever frozen, so that a leak in them has the whole run to show.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from support.daemons import Daemons, free_port, until
from support.disks import FaultyDisk, flip_a_bit

from kvd.bench import launch

from .client import TALLIES

FLAGS = [
    "--peer-timeout=1s",
    "--peer-lookup-timeout=250ms",
    "--pin-timeout=2s",
    "--disk-timeout=1s",
    "--disk-write-rate=10MiB",
]
MOST_GROWTH = 16 << 20


class Worker:
    def __init__(self, daemons, daemon, number):
        self._daemons, self._run_dir, self._seeds = daemons, daemon.run_dir, random.Random(number)
        self.log = daemons.directory / f"client{number}.log"
        self.tally = np.memmap(self.log.with_suffix(".tally"), np.int64, "w+", shape=len(TALLIES))
        self.start()

    def start(self):
        command = [
            sys.executable,
            "-m",
            "soak.client",
            self._run_dir,
            self.tally.filename,
            str(self._seeds.random()),
        ]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, Path(__file__).parents[1:3])),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self.process = self._daemons.enter_context(launch.child(command, self.log, variables))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def check(self):
        assert self.process.poll() is None, self.log.read_text()

    def wait_for_progress(self):
        before = int(self.tally[1])
        until(lambda: self.check() or self.tally[1] > before, 90)


def damage(randomness, disk):
    kind = randomness.choice(
        ["flip bits", "truncate", "delete", "write ENOSPC", "write EROFS", "read EIO", "read hang"]
    )
    with suppress(FileNotFoundError, IndexError):  # the daemon removes files too
        path = randomness.choice(disk.files())
        if kind == "flip bits":
            for _ in range(20):
                flip_a_bit(path, randomness.randrange(1 + path.stat().st_size))
        elif kind == "truncate":
            os.truncate(path, randomness.randrange(1 + path.stat().st_size))
        elif kind == "delete":
            path.unlink()
    if kind.startswith(("read", "write")):
        disk.fail(kind)
    time.sleep(randomness.choice([0.3, 1.3]))
    disk.mend()
    return "disk"


def inject(randomness, nodes, workers, disks):
    if randomness.random() < 0.3:
        return damage(randomness, randomness.choice(disks))
    kind = randomness.choice(
        ["kill daemon", "stop daemon", "freeze daemon", "kill client", "freeze client"]
    )
    action, _, what = kind.partition(" ")
    victim = randomness.choice((nodes if what == "daemon" else workers)[action != "freeze" :])
    if action == "freeze":
        victim.process.send_signal(signal.SIGSTOP)
        time.sleep(randomness.choice([0.05, 0.4, 1.3, 2.2]))  # on both sides of each timeout
        victim.process.send_signal(signal.SIGCONT)
    else:
        assert not getattr(victim, action)()
        victim.start()
    time.sleep(randomness.uniform(0, 0.5))
    return kind


def footprint(survivors):
    """Each one's least memory and descriptors over a second, which leaves out what is in flight."""
    samples = []
    for _ in range(20):
        processes = [psutil.Process(each.process.pid) for each in survivors]
        samples.append([(each.memory_info().rss, each.num_fds()) for each in processes])
        time.sleep(0.05)
    return np.min(samples, axis=0)


def soak(faults, seed):
    randomness, start, injected, footprints = random.Random(seed), time.monotonic(), Counter(), []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared, Daemons(show_logs=False) as daemons:
        ports = [free_port() for _ in range(3)]
        disks = [FaultyDisk(daemons.directory / f"disk{port}", "192MiB") for port in ports]
        nodes = [
            daemons.member(
                *ports,
                port=port,
                pool="48MiB",
                flags=[*FLAGS, *disk.flags, f"--pool-file={shared}/{port}"],
                variables=disk.variables,
            )
            for port, disk in zip(ports, disks, strict=True)
        ]
        workers = [Worker(daemons, nodes[number % 3], number) for number in range(4)]
        for quarter in range(4):
            for _ in range((faults + quarter) // 4):
                injected[inject(randomness, nodes, workers, disks)] += 1
                assert all(node.process.poll() is None for node in nodes)
                for each in workers:
                    each.check()
            for node in nodes:
                until(lambda node=node: sorted(node.peer_states()) == ["self", "up", "up"], 90)
            for each in workers:
                each.wait_for_progress()
            footprints.append(footprint([nodes[0], workers[0]]))
        for each in workers:
            each.process.terminate()
            assert each.process.wait(90) == 0, each.log.read_text()
        daemons.wait_until_idle()
        report = {
            "seed": seed,
            "seconds": round(time.monotonic() - start),
            "faults": dict(injected),
            **dict(zip(TALLIES, sum(each.tally for each in workers).tolist(), strict=True)),
            "survivor": {
                name: nodes[0].counter(name)
                for name in ("copied_bytes", "failed_transfers", "disk_errors")
            },
            "by_quarter": {
                f"{who}_{what}": [int(each[row, column]) // unit for each in footprints]
                for row, who in enumerate(["daemon", "client"])
                for column, (what, unit) in enumerate([("MiB", 1 << 20), ("descriptors", 1)])
            },
        }
        print(json.dumps(report))
        assert "wrong checksum" not in "".join(node.log.read_text() for node in nodes)
        growth = footprints[-1] - np.max(footprints[:2], axis=0)
        assert (growth <= [MOST_GROWTH, 4]).all(), "memory or descriptors grew"
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    soak(**vars(parser.parse_args()))
