"""Freezes and network outages in the middle of pulls. No daemon of this version may die of them.

It takes the loopback interface down, so it moves itself into a network namespace of its own.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter

import psutil
from support.daemons import Daemons, until
from support.ranks import Rank, prompt
from support.released import Released

from kvd_client import KvdError, Layout, Unavailable

BLOCKS = 64
LAYOUT = Layout(layers=8, blocks=BLOCKS, heads=2, head_bytes=128 << 10, block_tokens=16)
PEER_TIMEOUT = 1.0
FLAGS = [f"--peer-timeout={PEER_TIMEOUT}s", "--peer-lookup-timeout=1s"]
NAMES = {True: "loads that ended well", False: "loads that failed"}


def outlast_the_timeout():
    time.sleep(PEER_TIMEOUT + 0.5)


def freeze_the_holder(holder, puller):
    with holder.frozen():
        outlast_the_timeout()


def freeze_the_puller(holder, puller):
    with puller.frozen():
        outlast_the_timeout()


def freeze_one_and_then_the_other(holder, puller):
    """The holder gives up with data unsent, and the puller then closes while it cannot react."""
    with puller.frozen():
        outlast_the_timeout()
        holder.freeze()
    outlast_the_timeout()
    holder.thaw()


def take_the_network_down(holder, puller):
    subprocess.run(["ip", "link", "set", "lo", "down"], check=True)
    outlast_the_timeout()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


FAULTS = [
    freeze_one_and_then_the_other,
    take_the_network_down,
    freeze_the_puller,
    freeze_the_holder,
]


class Pair:
    def __init__(self, daemons, released):
        """`released` is the role of the daemon that runs the last release, or None."""
        old = Released(daemons.directory).variables if released else {}
        variables = {"holder": {}, "puller": {}, released: old}
        self.holder = daemons.member(pool="300MiB", flags=FLAGS, variables=variables["holder"])
        self.puller = daemons.member(
            self.holder, pool="300MiB", flags=FLAGS, variables=variables["puller"]
        )
        self.released_deaths = 0
        self._released = getattr(self, released) if released else None
        if self._released:  # It has the fault that this run looks for.
            self._released.exit_codes |= {-signal.SIGSEGV, -signal.SIGABRT}
        self._writer = daemons.enter_context(Rank(self.holder, LAYOUT))
        self._reader = daemons.enter_context(Rank(self.puller, LAYOUT))
        self._pulls = 0

    def pull(self, fault=None):
        """Return whether the load succeeded, or None if the pull did not meet the fault."""
        until(self._is_settled, 180)
        try:
            return self._pull(fault)
        except Unavailable:
            if not self._released:
                raise
            return None  # If the other one has died, the next call finds that.

    def _pull(self, fault):
        self._pulls += 1
        value = 1 + self._pulls % 255
        hashes = prompt(self._pulls, BLOCKS)
        reader = self._reader
        self._writer.bytes[:] = value
        reader.bytes[:] = 0
        self._writer.cache.store(hashes, range(BLOCKS)).result(30)
        hit = reader.cache.lookup(hashes).result(30)
        if hit.blocks < BLOCKS:
            hit.release().result(30)
            return None
        load = reader.cache.load(hit, range(BLOCKS))
        while not reader.pages[0, -1, -1, -1] and not load.done():
            pass
        if fault and load.done():
            return None
        if fault:
            fault(self.holder, self.puller)
        if load.exception(60):
            return False
        assert (reader.pages == value).all(), "a load gave wrong bytes"
        return True

    def count_connections(self):
        processes = [psutil.Process(daemon.process.pid) for daemon in (self.holder, self.puller)]
        sockets = [socket for process in processes for socket in process.net_connections()]
        return sum(socket.status == psutil.CONN_ESTABLISHED for socket in sockets)

    def _is_settled(self):
        for daemon in (self.holder, self.puller):
            if daemon is self._released and daemon.process.poll() is not None:
                self.released_deaths += 1
                daemon.start()
            assert daemon.process.poll() is None, daemon.log.read_text()[-3000:]
        try:
            is_quiet = self.holder.is_quiet() and self.puller.is_quiet()
            return is_quiet and self.puller.peer_states() == ["up"]
        except KvdError:  # One is dying, which the next call finds.
            return False


def soak(faults, seed, released):
    order = FAULTS * faults
    del order[faults:]
    random.Random(seed).shuffle(order)
    outcomes = Counter()
    with Daemons(show_logs=False) as daemons:
        pair = Pair(daemons, released)
        until(pair.pull, 300)
        connections = pair.count_connections()
        for fault in order:
            outcome = until(lambda fault=fault: NAMES.get(pair.pull(fault)), 300)
            outcomes[outcome] += 1
            outcomes["later pulls that failed"] += pair.pull() is not True
        until(pair.pull, 300)
        outcomes["connections gained"] = pair.count_connections() - connections
        outcomes["deaths of the released daemon"] = pair.released_deaths
    return {"faults": len(order), **outcomes}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--released", choices=["holder", "puller"])
    arguments = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    inside = "from soak.outages import run_inside; run_inside()"
    command = [sys.executable, "-c", inside, json.dumps(vars(arguments))]
    os.execvp("unshare", ["unshare", "--map-root-user", "--net", *command])


def run_inside():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    print(json.dumps(soak(**json.loads(sys.argv[1]))))


if __name__ == "__main__":
    main()
