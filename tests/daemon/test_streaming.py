"""A hand-off's blocks go to the decoder's node during the prefill, where the decoder is known."""

import os

import pytest
from support.daemons import free_port, kvd, until
from support.ranks import ENTRY, prompt

from kvd_client import Want, tickets

pytestmark = pytest.mark.slow


def pair(daemons, name="127.0.0.1", **decoders):
    """The prefiller's daemon knows the decoder's by `name`."""
    port = free_port()
    prefiller = daemons.member(flags=[f"--peer={name}:{port}"])
    decoder = daemons.member(prefiller, port=port, **decoders)
    until(lambda: prefiller.peer_states() == ["up"])
    return prefiller, decoder


def issue(engine, wants, decoder):
    ticket = tickets.make(engine.client.boot, os.urandom(16))
    issued = engine.client.issue(ticket, wants, decoder=decoder).result()
    assert not issued.refusal
    return ticket, issued.is_streamed


def pulled(daemon):
    return daemon.counter("copied_bytes")["pull"] // ENTRY


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_each_chunk_crosses_before_the_next_is_stored(daemons, rank, name):
    a, b = pair(daemons, name)
    writer = rank(a)
    reader = rank(b)
    hashes = prompt("a", 30)
    wants = [Want(writer.cache.namespace, hashes)]
    writer.store(hashes[:4])
    ticket, is_streamed = issue(writer, wants, f"{name}:{b.port}")
    assert is_streamed
    for end in (4, 12, 29, 30):
        writer.store(hashes[:end])
        until(lambda end=end: pulled(b) == end)
    assert not b.counter("lookups")
    hit = reader.client.pull(ticket, wants).result()
    assert (hit.blocks, hit.arriving) == (30, 0)
    reader.load(hit, hashes)
    assert pulled(b) == 30


def test_only_groups_without_a_window_go_early(daemons, rank):
    a, b = pair(daemons)
    full = rank(a)
    window = rank(a, namespace="window")
    hashes = prompt("a", 10)
    wants = [Want(window.cache.namespace, hashes, window=2), Want(full.cache.namespace, hashes)]
    ticket, _ = issue(full, wants, f"127.0.0.1:{b.port}")
    window.store(hashes[-2:], chained=False)
    full.store(hashes)
    until(lambda: pulled(b) == 10)
    reader = rank(b)
    hit = reader.client.pull(ticket, wants).result()
    until(lambda: pulled(b) == 12)
    reader.load(hit, hashes)


def test_decoder_that_is_no_peer_costs_nothing_but_the_head_start(daemons, rank):
    a, b = pair(daemons)
    writer = rank(a)
    reader = rank(b)
    for decoder in (f"127.0.0.1:{free_port()}", f"localhost:{b.port}", "\udc80\n" * 900, ""):
        hashes = prompt(repr(decoder), 5)
        wants = [Want(writer.cache.namespace, hashes)]
        ticket, is_streamed = issue(writer, wants, decoder)
        assert not is_streamed
        writer.store(hashes)
        reader.load(reader.client.pull(ticket, wants).result(), hashes)
    assert not a.counter("peer_requests").get("prefilled")


@pytest.mark.parametrize("end", ["decline", "purge", "decoder dies", "decoder pauses"])
def test_stream_that_is_cut_short_leaves_nothing_behind(daemons, rank, end):
    a, b = pair(daemons)
    writer = rank(a)
    hashes = prompt("a", 20)
    ticket, _ = issue(writer, [Want(writer.cache.namespace, hashes)], f"127.0.0.1:{b.port}")
    writer.store(hashes[:10])
    until(lambda: pulled(b) == 10)
    if end == "decline":
        writer.client.decline(ticket).result()
    elif end == "purge":
        a.purge()
    elif end == "decoder dies":
        b.kill()
    else:
        assert kvd("pause", "--run-dir", b.run_dir).returncode == 0
    assert writer.store(hashes).dropped == 0
    writer.client.decline(ticket).result()
    daemons.wait_until_quiet()
    assert a.get("/healthz")
    if end != "decoder dies":
        assert pulled(b) == 10


def test_decoder_with_a_small_pool_takes_the_head(daemons, rank):
    a, b = pair(daemons, pool=10 * ENTRY)
    writer = rank(a)
    hashes = prompt("a", 30)
    ticket, _ = issue(writer, [Want(writer.cache.namespace, hashes)], f"127.0.0.1:{b.port}")
    writer.store(hashes)
    until(lambda: pulled(b) == 9)
    writer.client.decline(ticket).result()
    assert rank(b).fetch(hashes) == 9
