"""Pulls between real daemons, over UCX on loopback."""

import itertools
import signal
import time
from contextlib import suppress

import psutil
import pytest
import zmq
from msgspec import msgpack
from support.daemons import SECRET, free_port, kvd, until
from support.ranks import ENTRY, content, prompt

from kvd.cluster import messages
from kvd_client import Layout, TransferFailed, Want

pytestmark = pytest.mark.slow

LARGE = Layout(layers=8, blocks=256, heads=2, head_bytes=128 << 10, block_tokens=16)  # 512 MiB


def test_blocks_cross_once_and_stay(daemons, rank):
    a = daemons.member()
    b = daemons.member(a, secret=SECRET + "\n")
    hashes, reader = prompt("a", 150), rank(b)
    rank(a).store(hashes[:120])
    hit = reader.cache.lookup(hashes).result()
    assert (hit.blocks, hit.arriving, hit.reason) == (120, 120, "absent")
    reader.load(hit, hashes[:120])
    assert reader.fetch(prompt("unknown", 3)) == rank(b, namespace="other").fetch(hashes) == 0
    assert a.stop() == 0
    assert reader.fetch(hashes) == 120
    assert b.counter("copied_bytes")["pull"] == 120 * ENTRY


@pytest.mark.parametrize(("policy", "left"), [("reuse", (8, 0)), ("lru", (0, 8))])
def test_holder_evicts_first_what_a_peer_has_pulled(daemons, rank, policy, left):
    a = daemons.member(pool=16 * ENTRY, flags=[f"--eviction={policy}"])
    b = daemons.member(a)
    writer, reader = rank(a), rank(b)
    writer.store(older := prompt("only here", 8))
    writer.store(pulled := prompt("pulled", 8))
    reader.store(pulled[:5])  # which the holder can tell from the part that is pulled
    assert reader.fetch(pulled) == 8
    until(a.is_quiet)
    writer.store(prompt("new", 8))
    assert (writer.peek(older), writer.peek(pulled)) == left


def test_only_the_holes_are_pulled_however_the_slots_lie(daemons, rank):
    a = daemons.member()
    b = daemons.member(a)
    hashes, writer, reader = prompt("a", 30), rank(a), rank(b)
    writer.store(hashes[20:])
    writer.store(hashes[2:20:2])
    writer.store(hashes[3:20:2])
    reader.store([*hashes[:2], hashes[7], hashes[25]])
    assert reader.fetch(hashes) == 30
    assert b.counter("copied_bytes")["pull"] == 26 * ENTRY


def test_nodes_share_one_peer_list_and_pull_both_ways_from_the_best(daemons, rank):
    ports = [free_port() for _ in range(3)]
    nodes = [daemons.member(*ports, port=port) for port in ports]
    for node in nodes:
        until(lambda node=node: sorted(node.peer_states()) == ["self", "up", "up"])
    ranks = [rank(node) for node in nodes]
    ranks[1].store(prompt("shared", 4))
    ranks[2].store(prompt("shared", 9))
    assert ranks[0].fetch(prompt("shared", 12)) == 9
    for number, writer in enumerate(ranks):
        writer.store(prompt(number, 20))
    lookups = [
        (each, number, each.cache.lookup(prompt(number, 20)))
        for each in ranks
        for number in range(3)
    ]
    for each, number, lookup in lookups:
        each.load(lookup.result(), prompt(number, 20))


def test_concurrent_lookups_make_one_transfer(daemons, rank):
    a = daemons.member()
    b = daemons.member(a)
    hashes, reader = prompt("a", 100), rank(b)
    rank(a).store(hashes)
    for lookup in [reader.cache.lookup(hashes) for _ in range(5)]:
        reader.load(lookup.result(), hashes)
    assert b.counter("copied_bytes")["pull"] == 100 * ENTRY


def test_window_group_pulls_only_its_window(daemons, rank):
    a = daemons.member()
    b = daemons.member(a)
    hashes, full, window = prompt("a", 10), rank(b, namespace="full"), rank(b, namespace="window")
    rank(a, namespace="full").store(hashes[:8])
    rank(a, namespace="window").store(hashes[3:])
    hit = full.client.lookup(
        [Want(full.cache.namespace, hashes), Want(window.cache.namespace, hashes, 2)], readers=2
    ).result()
    full.load(hit, hashes[:8])
    window.load(hit, hashes[6:8], start=6)
    assert b.counter("copied_bytes")["pull"] == 10 * ENTRY


def test_small_pool_pulls_the_head(daemons, rank):
    a = daemons.member()
    reader, hashes = rank(daemons.member(a, pool=10 * ENTRY)), prompt("a", 50)
    rank(a).store(hashes)
    hit = reader.cache.lookup(hashes).result()
    assert (hit.blocks, hit.reason) == (9, "pin_limit")
    reader.load(hit, hashes[:9])


def test_damaged_entry_fails_the_load_and_is_not_kept(daemons, rank):
    a = daemons.member()
    b = daemons.member(a)
    hashes, reader = prompt("a", 10), rank(b)
    rank(a).store(hashes)
    until(lambda: not a.status()["pool"]["unsealed"])
    a.overwrite_pool(6 * ENTRY + 99, b"damage")
    with pytest.raises(TransferFailed, match="did not arrive intact"):
        reader.fetch(hashes)
    assert b.counter("checksum_failures") == 1
    a.stop()
    assert reader.fetch(hashes) == 6


def test_wrong_secret_is_named_once_and_moves_nothing(daemons, rank):
    a = daemons.member()
    stranger, friend = daemons.member(a, secret="another secret, just as long"), daemons.member(a)
    rank(a).store(prompt("a", 3))
    assert stranger.peer_states() == ["wrong_secret"]
    assert "same --secret-file" in kvd("status", "--run-dir", stranger.run_dir).stdout
    assert (rank(stranger).fetch(prompt("a", 3)), rank(friend).fetch(prompt("a", 3))) == (0, 3)
    until(lambda: a.counter("failed_handshakes") >= 2)
    assert [each.log.read_text().count("same --secret-file") for each in (a, stranger)] == [1, 1]


def test_knowing_the_listeners_public_key_is_not_enough(daemons, caller):
    a = daemons.member()
    caller.curve_publickey, caller.curve_secretkey = zmq.curve_keypair()
    caller.connect(f"tcp://127.0.0.1:{a.port}")
    until(lambda: a.counter("failed_handshakes"))


def test_bad_requests_of_a_member_are_refused(daemons, rank, caller):
    a = daemons.member(flags=["--peer-timeout=3s"])
    engine, hashes = rank(a), prompt("a", 4)
    engine.store(hashes)
    caller.connect(f"tcp://127.0.0.1:{a.port}")

    def ask(request):
        caller.send(msgpack.encode((1, request)))
        return msgpack.decode(caller.recv())[2]

    assert "upgrade the older one" in ask(messages.Hello(7, 8, {}))["message"]
    assert ask({"type": "store"})["code"] == "bad_request"
    assert ask(messages.Pull(1, b"x", 0, [messages.Piece(0, 0, 1)]))["code"] == "expired"
    assert ask(messages.Find(1, [Want(engine.cache.namespace, hashes[::2])]))["groups"][0][
        "positions"
    ] == [0, 1]
    assert (
        "outside the offer" in ask(messages.Pull(1, b"x", 0, [messages.Piece(0, 1, 2)]))["message"]
    )
    assert "not adjacent" in ask(messages.Pull(1, b"x", 0, [messages.Piece(0, 0, 2)]))["message"]
    until(lambda: a.counter("expired_pins"))


def test_transfer_that_the_far_side_gave_up_ends_though_its_link_is_busy(daemons, rank, caller):
    a = daemons.member(flags=["--peer-timeout=2s"], pool="64MiB")
    b = daemons.member(a)
    writer, reader, numbers = rank(a), rank(b), itertools.count()
    writer.store(hashes := prompt("a", 32))

    def ask(daemon, request):
        caller.connect(address := f"tcp://127.0.0.1:{daemon.port}")
        caller.send(msgpack.encode((1, request)))
        reply = msgpack.decode(caller.recv())[2]
        caller.disconnect(address)
        return reply

    worker = ask(
        b, messages.Hello(1, 1, {f"UCX_TCP_{way}_SEG_SIZE": "1M" for way in ("TX", "RX")})
    )["worker"]
    ask(a, messages.Find(1, [Want(writer.cache.namespace, hashes)]))
    assert ask(a, messages.Pull(1, worker, 5, [messages.Piece(0, 0, 32)]))["type"] == "sending"

    def pull_another():
        writer.store(other := prompt(next(numbers), 2))
        with suppress(TransferFailed):
            reader.fetch(other)
        return a.counter("failed_transfers")["serve"]

    until(pull_another)


def test_different_segment_size_keeps_peers_apart(daemons, rank):
    a = daemons.member(variables={"UCX_TCP_TX_SEG_SIZE": "4M", "UCX_TCP_RX_SEG_SIZE": "4M"})
    b = daemons.member(a)
    rank(a).store(prompt("a", 3))
    assert b.peer_states() == ["incompatible"]
    assert "UCX_TCP_TX_SEG_SIZE is 4M on the peer and 1M here" in b.log.read_text()
    assert rank(b).fetch(prompt("a", 3)) == 0


def test_frozen_peer_costs_one_deadline_and_is_used_again(daemons, rank):
    a = daemons.member()
    b = daemons.member(a, flags=["--peer-lookup-timeout=1s"])
    hashes, reader = prompt("a", 3), rank(b)
    rank(a).store(hashes)
    with a.frozen():
        assert [reader.cache.lookup(hashes).result().reason for _ in range(2)] == [
            "peer_timeout",
            "absent",
        ]
        assert b.peer_states() == ["silent"]
    until(lambda: b.peer_states() == ["up"])
    assert reader.fetch(hashes) == 3


def interrupt_a_pull(a, reader, writer):
    """Freezes the holder while a load is under way. Returns the hashes and the load."""
    for attempt in range(5):
        hashes = prompt(attempt, 256)
        writer.pages[:] = content(hashes[0], LARGE)
        writer.cache.store(hashes, range(256)).result()
        reader.bytes[:] = 0
        load = reader.cache.load(reader.cache.lookup(hashes).result(), range(256))
        while not reader.pages[0, -1, -1, -8:].any() and not load.done():
            pass
        a.freeze()
        if not load.wait(0.3):
            return hashes, load
        a.thaw()
    raise AssertionError("every pull ended before it could be interrupted")


@pytest.mark.parametrize("fault", ["pause", "new secret", "freeze", "unnamed", "kill"])
def test_load_overlaps_the_pull_and_ends_whatever_the_holder_does(daemons, rank, fault):
    a = daemons.member(pool="600MiB")
    (config := daemons.directory / "kvd.toml").write_text(named := f'peer = "127.0.0.1:{a.port}"')
    flags = [
        f"--config={config}",
        "--grace-time=1s",
        f"--peer-timeout={2 if fault == 'freeze' else 60}s",
    ]
    b = daemons.member(pool="600MiB", flags=flags)
    reader, writer = rank(b, LARGE), rank(a, LARGE)
    hashes, load = interrupt_a_pull(a, reader, writer)
    assert (reader.pages[0] == content(hashes[0], LARGE)).all()
    assert not reader.pages[255].any()
    if fault == "new secret":
        for each in (a, b):
            each.secret.write_text("another secret, just as long")
        b.reload()
        a.process.send_signal(signal.SIGHUP)
    if fault in ("pause", "new secret"):
        a.thaw()
        load.result(30)
        assert (reader.bytes == writer.bytes).all()
        return
    if fault == "kill":
        a.kill()
    if fault == "unnamed":
        config.write_text("")
        b.reload()
    with pytest.raises(TransferFailed):
        load.result(30)
    config.write_text(named)
    b.reload()
    until(b.is_quiet)
    filler = prompt("filler", 256)  # takes the slots that the pull gave up
    reader.bytes[:] = 7
    assert reader.cache.store(filler, range(256)).result().stored == 256
    a.start() if fault == "kill" else a.thaw()
    until(lambda: a.is_quiet() and b.peer_states() == ["up"])
    reader.bytes[:] = 0
    reader.cache.load(reader.cache.lookup(filler).result(), range(256)).result()
    assert (reader.pages == 7).all()
    writer.store(prompt("later", 4))
    assert reader.fetch(prompt("later", 4)) == 4


def test_holder_outlives_a_puller_killed_in_mid_transfer(daemons, rank):
    a = daemons.member(pool="600MiB")
    b = daemons.member(a, pool="600MiB")
    reader, writer = rank(b, LARGE), rank(a, LARGE)
    interrupt_a_pull(a, reader, writer)
    b.kill()
    a.thaw()
    until(a.is_quiet)
    b.start()
    until(lambda: b.peer_states() == ["up"])
    writer.store(prompt("later", 4))
    assert reader.fetch(prompt("later", 4)) == 4


@pytest.mark.timeout(600)
def test_peer_killed_or_frozen_in_mid_transfer_50_times_leaves_a_third_node_alone(daemons, rank):
    layout = Layout(layers=8, blocks=64, heads=2, head_bytes=128 << 10, block_tokens=16)
    a, third = daemons.member(pool="160MiB"), daemons.member()
    b = daemons.member(
        a, third, pool="160MiB", flags=["--peer-timeout=1s", "--peer-lookup-timeout=1s"]
    )
    writer, reader, bystander, customer = rank(a, layout), rank(b, layout), rank(third), rank(b)
    process, descriptors, interrupted = psutil.Process(b.process.pid), [], 0
    for number in range(200):
        until(lambda: b.peer_states() == ["up", "up"])
        descriptors.append(process.num_fds())
        writer.bytes[:], reader.bytes[:] = 1 + number, 0
        writer.cache.store(hashes := prompt(number, 64), range(64)).result()
        load = reader.cache.load(reader.cache.lookup(hashes).result(), range(64))
        while not reader.pages[0, -1, -1, -1] and not load.done():
            pass
        a.freeze() if number % 5 == 0 else a.kill()
        if load.exception(30):
            interrupted += 1
        else:
            assert (reader.pages == 1 + number).all()
        bystander.store(prompt(f"third {number}", 20))
        assert customer.fetch(prompt(f"third {number}", 20)) == 20
        a.kill()
        until(b.is_quiet)
        a.start()
        if interrupted == 50:
            break
    assert interrupted == 50
    assert min(descriptors[-10:]) <= max(descriptors[:10])
    assert b.status()["pool"]["quarantined_bytes"] == 0


def test_peer_that_accepts_but_never_answers_is_given_up_and_tried_again(daemons):
    a = daemons.member()
    with a.frozen():
        b = daemons.member(a, flags=["--peer-timeout=1s"])
        assert b.status()["peers"][0]["detail"] == "no answer within 1 s"
    until(lambda: b.peer_states() == ["up"])


def test_idle_daemons_sleep_and_listen_on_their_own_address_alone(daemons, rank):
    a = daemons.member()
    b = daemons.member(a)
    rank(a).store(prompt("a", 100))
    assert rank(b).fetch(prompt("a", 100)) == 100
    processes = [psutil.Process(each.process.pid) for each in (a, b)]

    def activity():
        threads = [
            psutil.Process(thread.id) for process in processes for thread in process.threads()
        ]
        return [each.num_ctx_switches() for each in threads], [
            each.cpu_times()[:2] for each in processes
        ]

    def no_thread_woke_for_a_second():
        before = activity()
        time.sleep(1)
        return activity() == before

    until(no_thread_woke_for_a_second)
    assert {each.laddr.ip for process in processes for each in process.net_connections()} == {
        "127.0.0.1"
    }


def test_offer_of_a_peer_that_has_gone_since_is_not_taken(daemons, rank):
    a, slow = daemons.member(), daemons.member()
    reader, hashes = rank(b := daemons.member(a, slow)), prompt("a", 5)
    rank(a).store(hashes[:3])
    with slow.frozen():
        lookup = reader.cache.lookup(hashes)
        until(lambda: a.status()["pool"]["pinned_bytes"])
        a.kill()
        until(lambda: b.peer_states()[0] == "down")
    assert lookup.result().blocks == 0


def test_peer_that_answers_but_cannot_send_is_rested(daemons, rank):
    a = daemons.member(flags=["--peer-timeout=1s"], variables={"UCX_TLS": "self,sm"})
    reader = rank(b := daemons.member(a, flags=["--peer-timeout=1s"]))
    rank(a).store(prompt("a", 3))
    with pytest.raises(TransferFailed):
        reader.fetch(prompt("a", 3))
    assert "failing: a pull failed" in b.log.read_text()
    until(lambda: b.peer_states() == ["up"])


def test_peer_may_be_named_and_may_start_later(daemons, rank):
    port = free_port()
    b = daemons.member(flags=[f"--peer=localhost:{port}"])
    assert b.peer_states() == ["down"]
    rank(daemons.member(port=port)).store(prompt("a", 3))
    until(lambda: b.peer_states() == ["up"])
    assert rank(b).fetch(prompt("a", 3)) == 3
