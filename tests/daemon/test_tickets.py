"""Tickets in real daemons, through the public client."""

import os
from contextlib import contextmanager
from urllib.error import HTTPError

import pytest
from support.daemons import until
from support.ranks import ENTRY, Rank, prompt

from kvd_client import BadRequest, Layout, Want, tickets
from kvd_client.futures import Future


def issue(engine, hashes):
    ticket = tickets.make(engine.client.boot, os.urandom(16))
    return ticket, engine.client.issue(
        ticket, [Want(engine.cache.namespace, hashes)]
    ).result().refusal


def pull(engine, ticket, hashes):
    return engine.client.pull(ticket, [Want(engine.cache.namespace, hashes)]).result()


@contextmanager
def loads_that_keep_stores_waiting(daemon):
    """Rows of a few bytes make them last for many seconds, or until their client leaves."""
    with Rank(
        daemon, Layout(layers=1024, blocks=2048, heads=1, head_bytes=8, block_tokens=16), "slow"
    ) as slow:
        hashes = prompt("slow", 2048)
        slow.cache.store(hashes, range(2048)).result(30)
        hit = slow.cache.lookup(hashes, readers=500).result(30)
        for _ in range(500):
            slow.cache.load(hit, range(2048))
        slow.client.ping().result(30)
        yield


def test_hand_off_keeps_its_slots_from_ordinary_stores(daemons, rank):
    engine, hashes = rank(daemons.start(pool=20 * ENTRY)), prompt("a", 15)
    ticket, _ = issue(engine, hashes)
    assert engine.store(prompt("ordinary", 20)).stored == 5
    assert issue(engine, prompt("too much", 4))[1] == "no_room"
    assert engine.store(hashes).stored == 15
    engine.store(prompt("more", 20))
    engine.load(pull(engine, ticket, hashes), hashes)
    assert engine.store(prompt("later", 20)).stored == 20
    assert pull(engine, ticket, hashes).reason == "evicted"


def test_hand_offs_store_overtakes_queued_ones(daemons, rank, monkeypatch):
    daemon = daemons.start(pool="256MiB")
    engine, hashes = rank(daemon), prompt("a", 2)
    ticket, _ = issue(engine, hashes)
    block_ids = engine.write(hashes)
    answered = []
    resolve = Future._resolve
    monkeypatch.setattr(
        Future,
        "_resolve",
        lambda future, *reply: (answered.append(future), resolve(future, *reply)),
    )
    with loads_that_keep_stores_waiting(daemon):
        queued = [engine.cache.store(prompt(number, 2), range(2)) for number in range(5)]
        urgent = engine.cache.store(hashes, block_ids)
        engine.client.ping().result(30)
    assert all(each.result(30).stored == 2 for each in [urgent, *queued])
    assert [each for each in answered if each in (urgent, *queued)] == [urgent, *queued]
    engine.load(pull(engine, ticket, hashes), hashes)


def test_1000_abandoned_tickets_leave_no_pin(daemons, rank):
    daemon = daemons.start("--ticket-timeout=2s", pool=2500 * ENTRY)
    with rank(daemon) as engine:
        for number in range(1000):
            hashes = prompt(number, 2)
            assert not issue(engine, hashes)[1]
            engine.cache.store(hashes[: number % 3], [0, 1][: number % 3]).result()
    until(lambda: daemon.counter("tickets")["expired"] == 1000)
    pool = daemon.status()["pool"]
    assert (pool["pinned_bytes"], pool["entries"]) == (0, 999)


def test_ticket_of_another_run_is_refused(daemon, rank):
    engine = rank(daemon)
    with pytest.raises(BadRequest, match="not of this daemon's run"):
        engine.client.issue(
            tickets.make(1, bytes(16)), [Want(engine.cache.namespace, [b"a"])]
        ).result()


def test_ticket_leads_to_no_daemon_outside_the_peer_list(daemons, rank):
    outsider = daemons.member()  # it even has the secret
    writer, reader, hashes = rank(outsider), rank(daemons.member()), prompt("a", 3)
    writer.store(hashes)
    ticket, _ = issue(writer, hashes)
    assert pull(reader, ticket, hashes).reason == "unknown_peer"
    assert outsider.status()["tickets"] == 1
    writer.client.decline(ticket)


@pytest.mark.parametrize(
    ("fault", "reason"), [("freeze", "peer_timeout"), ("kill", "unknown_peer")]
)
def test_holder_that_is_gone_is_a_miss(daemons, rank, fault, reason):
    a = daemons.member()
    writer, reader, hashes = (
        rank(a),
        rank(daemons.member(a, flags=["--peer-lookup-timeout=1s"])),
        prompt("a", 3),
    )
    writer.store(hashes)
    ticket, _ = issue(writer, hashes)
    getattr(a, fault)()
    assert pull(reader, ticket, hashes).reason == reason
    a.thaw()


@pytest.mark.parametrize("remote", [False, True])
def test_stopping_daemon_issues_no_ticket_and_serves_the_live_ones(daemons, rank, remote):
    a = daemons.member(flags=["--grace-time=10m"])
    writer, reader, hashes = rank(a), rank(daemons.member(a) if remote else a), prompt("a", 200)
    ticket, _ = issue(writer, hashes)
    a.process.terminate()
    until(lambda: a.status()["draining"])
    with pytest.raises(HTTPError, match="503"):
        a.get("/readyz")
    assert issue(writer, prompt("b", 1))[1] == "draining"
    writer.store(hashes)
    reader.load(pull(reader, ticket, hashes), hashes)
    assert a.process.wait(30) == 0


@pytest.mark.parametrize(("grace", "signals"), [("300ms", 1), ("10m", 2)])
def test_grace_time_or_a_second_signal_ends_the_wait(daemons, rank, grace, signals):
    daemon = daemons.start(f"--grace-time={grace}", "--ticket-timeout=10m")
    issue(rank(daemon), prompt("a", 1))
    for _ in range(signals - 1):
        daemon.process.terminate()
        until(lambda: daemon.status()["draining"])
    assert daemon.stop() == 0
