"""The secret's rotation, transports, and `kvd bench --peer`."""

import json
from contextlib import suppress
from functools import partial

from support.daemons import SECRET, free_port, kvd, refusal, until
from support.ranks import prompt

from kvd_client import TransferFailed

NEW = "the secret that takes its place"


def moves(reader, hashes):
    """A pull that is asked for in the very moment of a reload fails."""
    with suppress(TransferFailed):
        return reader.fetch(hashes) == len(hashes)


def test_secret_is_rotated_node_by_node_and_the_old_one_then_opens_nothing(daemons, rank, server):
    flags = [f"--directory={server.url}", "--peer-refresh=300ms"]
    nodes, serial = [daemons.member(flags=flags) for _ in range(2)], iter(range(100))
    engines = list(map(rank, nodes))
    for first, second in [(SECRET, NEW), (NEW, SECRET), (NEW, None)]:
        for node in nodes:
            node.secret.write_text(first)
            other = node.secret.with_name(f"{node.secret.name}.second")
            other.write_text(second) if second else other.unlink()
            node.reload()
            until(lambda: all(each.status()["directory"]["members"] == 2 for each in nodes))
            for writer, reader in (engines, engines[::-1]):
                writer.store(hashes := prompt(next(serial), 2))
                until(partial(moves, reader, hashes))
    assert daemons.member(nodes[0]).peer_states() == ["wrong_secret"]
    assert daemons.member(nodes[0], secret=NEW).peer_states() == ["up"]


def test_require_rdma_refuses_tcp_either_way(daemons, rank):
    ports = [free_port(), free_port()]
    plain = daemons.member(ports[1], port=ports[0], flags=["--peer-timeout=1s"])
    strict = daemons.member(ports[0], port=ports[1], flags=["--require-rdma"])
    assert strict.peer_states() == ["no_rdma"]
    assert "UCX chose tcp/lo, and require_rdma is set" in strict.status()["peers"][0]["detail"]
    until(lambda: plain.peer_states() == ["no_rdma"])
    for writer, reader, name in [
        (rank(plain), rank(strict), "a"),
        (rank(strict), rank(plain), "b"),
    ]:
        writer.store(prompt(name, 2))
        assert (writer.fetch(prompt(name, 2)), reader.fetch(prompt(name, 2))) == (2, 0)


def test_bench_measures_the_link_from_a_peer_and_from_nothing_else(daemons):
    a = daemons.member()
    b = daemons.member(a)
    flags = "bench", f"--run-dir={b.run_dir}", "--blocks=40", "--rounds=2"
    report = json.loads(kvd(*flags, f"--peer=localhost:{a.port}", "--json").stdout)
    assert (report["transport"], report["bytes"]) == ("tcp/lo", 80 << 20)
    assert "GB/s" in kvd(*flags, f"--peer=127.0.0.1:{a.port}").stdout
    assert "not a peer" in refusal(*flags, f"--peer=127.0.0.1:{free_port()}")
    assert "write HOST:PORT" in refusal(*flags, "--peer=node2")
    assert a.status()["pool"]["used_bytes"] == b.status()["pool"]["used_bytes"] == 0
