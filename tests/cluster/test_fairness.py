"""No peer, slow or greedy, makes the others pay."""

from msgspec import msgpack
from support.daemons import until
from support.link import slow_link
from support.ranks import ENTRY, prompt

from kvd.cluster import messages
from kvd_client import Want


def test_peer_that_is_always_late_delays_one_lookup(daemons, rank):
    a = daemons.member()
    with slow_link(a.port) as link:
        b = daemons.member(link.port, flags=["--peer-lookup-timeout=500ms"])
        reader, link.delay = rank(b), 0.7

        def probed_three_times():
            reader.peek(prompt("a", 1))
            return b.counter("peer_requests").get("ping", 0) >= 3

        until(probed_three_times)
        assert (b.counter("missed_tokens")["peer_timeout"], b.peer_states()) == (16, ["silent"])
        link.delay = 0
        until(lambda: b.peer_states() == ["up"])


def test_pulls_spread_over_the_holders_and_avoid_a_busy_one(daemons, rank, caller):
    holders = [daemons.member(flags=["--peer-timeout=60s"]) for _ in range(3)]
    reader, hashes = rank(puller := daemons.member(*holders)), prompt("a", 8)
    for each in holders:
        rank(each).store(hashes)

    def served():
        puller.purge()
        with reader.cache.lookup(hashes).result() as hit:
            reader.load(hit, hashes)
        return int(hit.peer.rpartition(":")[2])

    assert {served() for _ in range(90)} == {each.port for each in holders}
    caller.connect(f"tcp://127.0.0.1:{holders[0].port}")
    caller.send(msgpack.encode((1, messages.Find(1, [Want(reader.cache.namespace, hashes)]))))
    caller.recv()
    assert {served() for _ in range(40)} == {each.port for each in holders[1:]}
    holders[0].stop()


def test_peers_pin_at_most_half_of_the_pool(daemons, rank, caller):
    a = daemons.member(pool=100 * ENTRY, flags=["--peer-timeout=60s"])
    engine, offered = rank(a), []
    caller.connect(f"tcp://127.0.0.1:{a.port}")
    for name in "abcde":
        engine.store(prompt(name, 20))
    for lease, name in enumerate("abcda"):
        caller.send(
            msgpack.encode(
                (1, messages.Find(lease, [Want(engine.cache.namespace, prompt(name, 20))]))
            )
        )
        offered.append(len(msgpack.decode(caller.recv())[2]["groups"][0]["positions"]))
    assert offered == [20, 20, 10, 0, 20]
    assert engine.store(prompt("new", 40)).stored == engine.fetch(prompt("new", 40)) == 40
    a.stop()
