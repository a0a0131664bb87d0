"""Messages for each remote lookup, with and without a directory, and the directory's load."""

import argparse
import itertools
import random
from contextlib import ExitStack

from support.daemons import Daemons, free_port, until
from support.ranks import Rank, prompt
from support.tools import Valkey

from kvd_client import Layout

BLOCKS = 64
LAYOUT = Layout(layers=1, blocks=512, heads=1, head_bytes=256, block_tokens=16)


def requests(nodes):
    counters = [node.status()["counters"] for node in nodes]
    kinds = ("find", "pull", "keep", "finish", "release")
    asked = sum(each["peer_requests"].get(kind, 0) for each in counters for kind in kinds)
    return asked + sum(each["directory_requests"]["read"] for each in counters)


def measure(count, with_directory, lookups):
    """Requests for a lookup of a prefix that one other node holds, and of one that none holds."""
    randomness, ports = random.Random(0), set()
    while len(ports) < count:
        ports.add(free_port())
    with Daemons(show_logs=False) as daemons, ExitStack() as stack:
        server = Valkey(daemons)
        peers, flags = (
            ([], [f"--directory={server.url}", "--directory-timeout=10s"])
            if with_directory
            else (ports, [])
        )
        nodes = [daemons.member(*peers, port=port, flags=flags) for port in ports]
        until(lambda: all(node.peer_states().count("up") == count - 1 for node in nodes), 120)
        until(
            lambda: (
                not with_directory
                or all(node.status()["directory"]["members"] == count for node in nodes)
            )
        )
        engines = [stack.enter_context(Rank(node, LAYOUT)) for node in nodes]
        pairs = [randomness.sample(engines, 2) for _ in range(lookups)]
        for number, (writer, _) in enumerate(pairs):
            writer.store(prompt(number, BLOCKS))
        until(lambda: server.hints() == with_directory * lookups * BLOCKS)
        totals = [requests(nodes)]
        for offset, blocks in [(0, BLOCKS), (lookups, 0)]:
            for number, (_, reader) in enumerate(pairs):
                assert reader.fetch(prompt(offset + number, BLOCKS)) == blocks
            totals.append(requests(nodes))
    return [(after - before) / lookups for before, after in itertools.pairwise(totals)]


def server_costs(prompts=200):
    with Daemons(show_logs=False) as daemons:
        server = Valkey(daemons)
        flags = [f"--directory={server.url}", "--directory-timeout=10s", "--peer-refresh=60s"]
        nodes = [daemons.member(flags=flags, pool="64MiB") for _ in range(2)]
        until(
            lambda: (
                nodes[0].peer_states() == ["up"] and nodes[0].status()["directory"]["members"] == 2
            )
        )

        def cost(work, count):
            before = server.client.info()
            work()
            until(lambda: not nodes[0].status()["directory"]["queued_hints"])
            after = server.client.info()
            seconds = sum(after[each] - before[each] for each in ("used_cpu_sys", "used_cpu_user"))
            return 1e6 * seconds / count, (after["used_memory"] - before["used_memory"]) / count

        with Rank(nodes[0], LAYOUT) as engine:
            hints = 512 * prompts
            write, size = cost(
                lambda: [engine.store(prompt(each, 512)) for each in range(prompts)], hints
            )
            read, _ = cost(lambda: [engine.peek(prompt("absent", 512)) for _ in range(1000)], 1000)
            remove, _ = cost(nodes[0].purge, hints)
    print(
        f"The server takes {write:.1f} us and {size:.0f} bytes to add a hint, "
        f"{remove:.1f} us to remove one,"
    )
    print(f"and {read:.0f} us for a lookup that finds nothing.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--daemons", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--lookups", type=int, default=100)
    arguments = parser.parse_args()
    print(
        "Requests a lookup, each with one reply\n"
        "daemons   asking all: hit   miss   directory: hit   miss"
    )
    for count in arguments.daemons:
        figures = [each for way in (False, True) for each in measure(count, way, arguments.lookups)]
        print("{:7}{:18.1f}{:7.1f}{:17.1f}{:7.1f}".format(count, *figures), flush=True)
    server_costs()
