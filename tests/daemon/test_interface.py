"""Bad requests are refused, one message each, while serving goes on."""

import os
import pickle
import random
import stat
from contextlib import closing
from unittest.mock import ANY

import pytest
import zmq
from msgspec import msgpack
from support.daemons import until
from support.ranks import LAYOUT, prompt
from support.raw import Raw

from kvd_client import (
    BadRequest,
    Client,
    Layout,
    SharedMemory,
    Unsupported,
    VersionMismatch,
    Want,
    paths,
    wire,
)


@pytest.fixture
def engine(daemon, rank):
    """Has stored a prompt, which must come through whatever the test does."""
    engine = rank(daemon)
    engine.store(prompt("kept", 8))
    yield engine
    assert engine.fetch(prompt("kept", 8)) == 8
    assert "internal" not in daemon.counter("refusals")


@pytest.fixture
def raw(daemon, engine):
    with closing(Raw(daemon)) as client:
        yield client


@pytest.mark.parametrize("block_id", [-1, 512, 1 << 63])
def test_block_id_out_of_range_harms_nothing(daemon, engine, block_id):
    message = f"block id {block_id} is out of range: the layout has blocks 0 to 511"
    with pytest.raises(BadRequest, match=message):
        engine.cache.store(prompt("new", 2), [0, block_id]).result()
    assert engine.peek(prompt("new", 2)) == 0
    hit, before = engine.cache.lookup(prompt("kept", 2)).result(), engine.bytes.copy()
    with pytest.raises(BadRequest, match=message):
        engine.cache.load(hit, [0, block_id]).result()
    assert (engine.bytes == before).all()
    engine.load(hit, prompt("kept", 2))


def test_inconsistent_requests_say_what_is_wrong(engine):
    cache, (a, b) = engine.cache, prompt("new", 2)
    with cache.lookup(prompt("kept", 2)).result() as hit:
        for future, message in [
            (cache.store([a, b], [1]), "2 hashes but 1 block ids"),
            (cache.store([a, a], [1, 2]), "must all differ"),
            (cache.store([a], [1], parent=a), "must all differ"),
            (cache.store([a], [1], tokens=[1, 2]), "give 16 for each block"),
            (cache.store(["text"], [1]), "Expected `bytes`"),
            (cache.store([a], [object()]), "cannot be encoded"),
            (cache.store([a], [1 << 70]), "cannot be encoded"),
            (cache.lookup([a, a]), "must all differ"),
            (cache.lookup([b""]), "length >= 1"),
            (cache.lookup([a] * (wire.MAX_BLOCKS + 1)), f"length <= {wire.MAX_BLOCKS}"),
            (cache.lookup([bytes(wire.MAX_MESSAGE)]), "over the limit"),
            (
                engine.client.lookup([Want(cache.namespace.salted(salt), [a]) for salt in (a, b)]),
                "salt aside",
            ),
            (engine.client.lookup([]), "length >= 1"),
            (cache.load(hit, [1, 1]), "must all differ"),
            (cache.load(hit, [1, 2, 3]), "outside the hit"),
            (cache.load(hit, [1], start=-1), "outside the hit"),
            (cache.load(hit, [1], start=2), "outside the hit"),
        ]:
            with pytest.raises(BadRequest, match=message):
                future.result()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 0}, "layers must be an int from 1"),
        ({"head_bytes": 1.5}, "head_bytes must be an int"),
        ({"offset": -1}, "offset must be an int from 0"),
        ({"block_stride": 10}, "pages overlap"),
        ({"first_head": 1}, "exceeds total_heads"),
        ({"first_layer": 3, "total_layers": 4}, "exceeds total_layers"),
        ({"total_layers": 1 << 20}, "at most 65536"),
    ],
)
def test_impossible_layout_is_refused(change, message):
    with pytest.raises(BadRequest, match=message):
        Layout(
            **{"layers": 2, "blocks": 2, "heads": 2, "head_bytes": 8, "block_tokens": 16} | change
        )


def test_memory_that_cannot_hold_the_layout_is_refused(engine):
    with SharedMemory(4096) as memory, pytest.raises(BadRequest, match="the memory has 4096"):
        engine.client.attach(memory, LAYOUT, "model")
    with pytest.raises(BadRequest, match="is closed"):
        engine.client.attach(memory, LAYOUT, "model")
    with pytest.raises(Unsupported, match="SharedMemory"):
        engine.client.attach(bytearray(8), LAYOUT, "model")


def test_memory_that_could_vanish_under_the_daemon_is_refused(raw, tmp_path):
    attach = wire.Attach(1, wire.HostMemory(LAYOUT.nbytes), "model", (LAYOUT,))
    with open(os.memfd_create("kvd"), "wb") as unsealed, SharedMemory(4096) as short:
        unsealed.truncate(LAYOUT.nbytes)
        assert "could shrink" in raw.on_lifeline(attach, [unsealed.fileno()])["message"]
        assert "has 4096 bytes" in raw.on_lifeline(attach, [short.fd])["message"]
    assert raw.on_lifeline(attach, [raw.lifeline.fileno()])["code"] == "bad_request"
    assert "no file descriptor" in raw.on_lifeline(attach)["message"]


def test_every_truncation_is_refused_under_its_id(engine, raw):
    data = msgpack.encode((777, wire.Lookup(5, [Want(engine.cache.namespace, prompt("kept", 2))])))
    for length in range(len(data)):
        request_id, body = raw.ask(data[:length])
        assert (request_id, body["code"]) == (777 if length >= 4 else 0, "bad_request")
    assert raw.ask(data)[1]["tokens"] == 32


def test_damaged_messages_each_get_a_reply(engine, raw):
    with SharedMemory(LAYOUT.nbytes) as memory:
        raw.on_lifeline(
            wire.Attach(1, wire.HostMemory(LAYOUT.nbytes), "other", (LAYOUT,)), [memory.fd]
        )
    requests = [
        wire.Lookup(5, [Want(engine.cache.namespace, [b"a", b"b"], 1)]),
        wire.Store(1, None, [b"a", b"b"], [1, 2], b"c"),
        wire.Load(1, engine.client.boot, 5, 0, [1, 2]),
    ]
    randomness, replies = random.Random(0), set()
    for _ in range(3000):
        data = bytearray(msgpack.encode((1, randomness.choice(requests))))
        data[randomness.randrange(len(data))] = randomness.randrange(256)
        replies.add(raw.ask(data)[1]["type"])
    assert {"refused", "found", "stored"} <= replies


def test_foreign_messages_are_refused(raw, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    deep = b"\x92\x01\x82\xa4type\xa4ping\xa1x" + b"\x91" * 100_000 + b"\x00"
    for frames in (
        [pickle.dumps(Payload())],
        [deep],
        [b"two", b"frames"],
        [msgpack.encode((1, {"type": "shell"}))],
    ):
        assert raw.ask(*frames)[1]["code"] == "bad_request"
    assert not list(tmp_path.iterdir())
    assert raw.ask(msgpack.encode((2, {"type": "ping", "newer_field": 1}))) == (
        2,
        {"type": "done", "clock": ANY},
    )


def test_oversized_message_is_refused_or_cut_off(raw):
    assert "over the limit" in raw.ask(bytes(wire.MAX_MESSAGE + 1))[1]["message"]
    monitor = raw.dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    raw.dealer.send(bytes(2 * wire.MAX_MESSAGE + 1))
    assert monitor.poll(30_000)


def test_requests_need_a_session(daemon, engine):
    with closing(Raw(daemon, greet=False)) as stranger:
        assert stranger.ask(msgpack.encode((1, wire.Status())))[1]["code"] == "unavailable"
        assert stranger.on_lifeline({"type": "junk"})["code"] == "bad_request"
        assert stranger.lifeline.recv(1) == b""


@pytest.mark.parametrize(("oldest", "newest", "older"), [(7, 8, "daemon"), (0, 0, "client")])
def test_version_mismatch_names_the_side_to_upgrade(
    daemon, engine, monkeypatch, oldest, newest, older
):
    with monkeypatch.context() as patch:
        patch.setattr(wire, "OLDEST_VERSION", oldest)
        patch.setattr(wire, "NEWEST_VERSION", newest)
        with pytest.raises(
            VersionMismatch,
            match=f"speaks {oldest} to {newest} and the daemon 1 to 6; upgrade the {older}",
        ):
            Client(daemon.run_dir)


def test_newer_client_settles_on_the_daemons_version(daemon):
    with closing(Raw(daemon, greet=False)) as newer:
        welcome = newer.on_lifeline(wire.Hello(1, 9, b"a session"))
        assert welcome == {"type": "welcome", "version": 6, "wants_tokens": False, "clock": ANY}


def test_sockets_are_closed_to_other_users(daemon):
    for name in (paths.LIFELINE, paths.REQUESTS):
        assert stat.S_IMODE((daemon.run_dir / name).stat().st_mode) == 0o660


def test_large_requests_to_a_slow_daemon_stay_distinct(daemons, rank):
    daemon = daemons.start()
    engine = rank(daemon, Layout(layers=1, blocks=200, heads=1, head_bytes=64, block_tokens=16))
    tail = prompt(
        "never stored", 4000
    )  # 128 KiB: pyzmq copies smaller messages whatever it is told
    for length in range(1, 201):
        engine.store(prompt(length, length))
    with daemon.frozen():
        lookups = [
            engine.cache.lookup(prompt(length, length) + tail[length:]) for length in range(1, 201)
        ]
    assert [each.result().blocks for each in lookups] == list(range(1, 201))


def test_large_replies_to_a_slow_reader_stay_distinct(daemon, engine, raw):
    with SharedMemory(LAYOUT.nbytes) as memory:
        for _ in range(80):
            engine.client.attach(
                memory, LAYOUT, "model", label="x" * 1000
            )  # makes a report of over 64 KiB
    with closing(Raw(daemon)) as slow:
        before = daemon.counter("lookups")
        for number in range(200):
            slow.dealer.send(msgpack.encode((number, wire.Status())))
        slow.dealer.send(msgpack.encode((200, wire.Lookup(1, [Want(engine.cache.namespace, [])]))))
        until(lambda: daemon.counter("lookups") > before)
        replies = [slow.dealer.recv() for _ in range(200)]
    assert min(map(len, replies)) > 64 << 10
    assert [msgpack.decode(reply)[0] for reply in replies] == list(range(200))
