"""Storing, finding and loading on one node."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from msgspec.structs import replace
from support.daemons import until
from support.ranks import ENTRY, LAYOUT, content, pages, prompt

from kvd_client import BadRequest, Client, HitExpired, Layout, Namespace, SharedMemory, Stored, Want

SMALL = {"layers": 3, "blocks": 8, "heads": 4, "head_bytes": 100, "block_tokens": 16}


def test_blocks_outlive_their_client(daemon, rank):
    hashes = prompt("a", 20)
    with rank(daemon) as writer:
        assert writer.store(hashes, tokens=list(range(320))) == Stored(20, 0, 0)
    reader = rank(daemon)
    assert reader.fetch(prompt("a", 30)) == 20
    assert reader.store(prompt("a", 30)) == Stored(10, 20, 0)
    assert reader.fetch(prompt("b", 5)) == 0
    assert reader.fetch([]) == 0


def test_hit_stops_at_first_hole_and_next_store_fills_it(daemon, rank):
    engine = rank(daemon, Layout(**SMALL))
    for pattern in itertools.product([True, False], repeat=6):
        hashes = prompt(pattern, 6)
        for parent, block_hash, present in zip([None, *hashes], hashes, pattern, strict=False):
            if present:
                engine.store([block_hash], parent=parent)
        assert engine.fetch(hashes) == [*pattern, False].index(False)
        assert engine.store(hashes) == Stored(pattern.count(False), pattern.count(True), 0)
        assert engine.fetch(hashes) == 6


def test_block_without_room_does_not_cancel_the_rest_of_its_store(daemons, rank):
    engine = rank(daemons.start(pool=20 * ENTRY))
    engine.store(prompt("pinned", 16))
    with engine.cache.lookup(prompt("pinned", 16)).result():
        assert engine.store(prompt("new", 10)) == Stored(4, 0, 6, "no_room")
    assert engine.fetch(prompt("new", 10)) == 4
    assert engine.fetch(prompt("pinned", 16)) == 16


@pytest.mark.parametrize("chunk", [1, 7, 60])
def test_prompt_larger_than_the_pool_hits_on_its_head(daemons, rank, chunk):
    engine, hashes = rank(daemons.start(pool=40 * ENTRY)), prompt("long", 60)
    for start in range(0, 60, chunk):
        engine.store(hashes[start : start + chunk], parent=hashes[start - 1] if start else None)
    hit = engine.cache.lookup(hashes).result()
    assert (hit.blocks, hit.reason) == (36, "pin_limit")
    engine.load(hit, hashes[:36])
    engine.store(prompt("next", 15))
    assert engine.fetch(hashes) == 25


def test_all_capacity_is_usable_after_10000_abandoned_lookups(daemons, rank):
    daemon = daemons.start("--pin-timeout=1s", pool=100 * ENTRY)
    engine = rank(daemon)
    for number in range(10):
        engine.store(prompt(number, 10))
    for number in range(10_000):
        last = engine.cache.lookup(prompt(number % 10, 10))
    last.result(30)
    until(daemon.is_quiet)
    assert daemon.counter("expired_pins") >= 9000
    assert engine.store(prompt("new", 100)) == Stored(100, 0, 0)


def test_writer_that_died_half_way_does_not_block_its_keys(daemon, rank):
    hashes = prompt("a", 5)
    with rank(daemon, replace(LAYOUT, heads=1)) as half:
        half.store(hashes)
    engine = rank(daemon)
    assert engine.fetch(hashes) == 0
    assert engine.store(hashes).stored == 5
    assert engine.fetch(hashes) == 5


def test_pinned_blocks_survive_churn_and_leave_room_for_stores(daemons, rank):
    engine, hashes = rank(daemons.start(pool=20 * ENTRY)), prompt("a", 20)
    engine.store(hashes)
    hit = engine.cache.lookup(hashes).result()
    for number in range(20):
        assert engine.store(prompt(number, 2)).stored == 2
    engine.load(hit, hashes[:18])


def test_lease_runs_out_unless_renewed(daemons, rank):
    daemon = daemons.start("--pin-timeout=2s")
    engine, hashes = rank(daemon), prompt("a", 3)
    engine.store(hashes)
    renewed, forgotten = engine.cache.lookup(hashes).result(), engine.cache.lookup(hashes).result()
    until(lambda: renewed.renew().result() or daemon.counter("expired_pins"))
    with pytest.raises(HitExpired, match="look it up again"):
        engine.load(forgotten, hashes)
    engine.load(renewed, hashes)
    with pytest.raises(HitExpired):
        engine.load(renewed, hashes)


def test_lookup_can_be_released_before_its_answer(daemon, rank):
    engine = rank(daemon)
    engine.store(prompt("a", 3))
    with daemon.frozen():
        released = engine.cache.lookup(prompt("a", 3)).release()
    released.result()
    assert daemon.is_quiet()


def test_load_can_skip_local_hits(daemon, rank):
    engine, hashes = rank(daemon), prompt("a", 10)
    engine.store(hashes)
    engine.load(engine.cache.lookup(hashes).result(), hashes[4:9], start=4)
    assert daemon.is_quiet()


def test_name_shape_block_size_and_salt_keep_entries_apart(daemon, rank):
    engine, hashes = rank(daemon), prompt("a", 3)
    engine.store(hashes)
    assert rank(daemon, namespace="other").fetch(hashes) == 0
    assert rank(daemon, replace(LAYOUT, block_tokens=32)).fetch(hashes) == 0
    assert (
        rank(daemon, Layout(layers=2, blocks=8, heads=4, head_bytes=8192, block_tokens=16)).fetch(
            hashes
        )
        == 0
    )
    assert engine.fetch(hashes, salt=b"adapter") == 0
    engine.store(hashes[:2], salt=b"adapter")
    assert (engine.fetch(hashes, salt=b"adapter"), engine.fetch(hashes)) == (2, 3)
    with (
        engine.cache.lookup(hashes).result() as hit,
        pytest.raises(BadRequest, match="another namespace"),
    ):
        rank(daemon, namespace="other").load(hit, hashes)


def test_entry_is_visible_once_all_ranks_have_stored_and_pinned_until_all_have_loaded(daemon, rank):
    hashes, whole = prompt("a", 4), {"total_layers": 3, "total_heads": 4}
    writers = [
        rank(daemon, Layout(**SMALL | {"heads": 2}, first_head=head, **whole)) for head in (0, 0, 2)
    ]
    readers = [
        rank(daemon, Layout(**SMALL | {"layers": 1}, first_layer=layer, **whole))
        for layer in range(3)
    ]
    assert [each.store(hashes).stored for each in writers[:2]] == [4, 0]  # a replica is stored once
    assert readers[0].peek(hashes) == 0
    writers[2].store(hashes)
    with Client(daemon.run_dir) as scheduler:
        hit = scheduler.lookup(
            [Want(Namespace.of("model", Layout(**SMALL)), hashes)], readers=3
        ).result()
        for reader in readers:
            assert daemon.status()["pool"]["pinned_bytes"] == 4 * 1200
            reader.load((hit.boot, hit.id), hashes)
        assert daemon.is_quiet()


def test_hit_of_several_groups_pins_only_what_each_needs(daemon, rank):
    full, window = (
        rank(daemon, Layout(**SMALL), "full"),
        rank(daemon, Layout(**SMALL | {"block_tokens": 32}), "window"),
    )
    short, long = prompt("short", 8), prompt("long", 4)
    full.store(short[:7])
    window.store(long[1:])
    wants = [Want(full.cache.namespace, short), Want(window.cache.namespace, long, window=2)]
    hit = full.client.lookup(wants, readers=2).result()
    assert (hit.tokens, hit.blocks, daemon.status()["pool"]["pinned_bytes"]) == (96, 6, 8 * 1200)
    with pytest.raises(BadRequest, match="outside the hit"):
        window.load(hit, long[:3])
    window.load(hit, long[1:3], start=1)
    full.load(hit, short[:6])


def test_entry_may_mix_page_sizes(daemon):
    first = Layout(**SMALL)
    second = Layout(
        layers=2, blocks=8, heads=1, head_bytes=33, block_tokens=16, offset=first.nbytes
    )
    with Client(daemon.run_dir) as client, SharedMemory(second.nbytes) as memory:
        cache = client.attach(memory, [first, second], "model")
        for layout in (first, second):
            pages(memory.buffer, layout)[2] = content(b"x", layout)
        cache.store([b"x"], [2]).result()
        cache.load(cache.lookup([b"x"]).result(), [5]).result()
        for layout in (first, second):
            assert np.array_equal(pages(memory.buffer, layout)[5], content(b"x", layout))
        assert client.status()["pool"]["used_bytes"] == 1200 + 66


def test_threads_can_share_a_client(daemon, rank):
    engine = rank(daemon)
    for length in range(1, 9):
        engine.store(prompt(length, length))
    lengths = list(range(1, 9)) * 50
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda length: engine.peek(prompt(length, 10)), lengths)) == lengths


def test_block_ids_may_be_numpy_or_a_range(daemon, rank):
    engine, hashes = rank(daemon), prompt("a", 3)
    engine.cache.store(hashes, np.array(engine.write(hashes))).result()
    engine.cache.load(engine.cache.lookup(hashes).result(), range(3)).result()
    assert np.array_equal(engine.pages[2], content(hashes[2], LAYOUT))


@pytest.mark.parametrize("seconds_ahead", [1000, -30])
def test_deadline_holds_for_a_daemon_whose_clock_differs(daemons, rank, seconds_ahead):
    """A container may have a time namespace of its own."""
    (daemons.directory / "sitecustomize.py").write_text(
        f"import time\ntime.monotonic = lambda now=time.monotonic: now() + {seconds_ahead}"
    )
    engine = rank(daemons.start(variables={"PYTHONPATH": str(daemons.directory)}))
    assert engine.store(prompt("a", 2), deadline=time.monotonic()) == Stored(0, 0, 2, "late")
    assert engine.store(prompt("a", 2), deadline=time.monotonic() + 25) == Stored(2, 0, 0)


def test_engines_of_two_kinds_are_no_conflict(daemon, rank):
    engine = rank(daemon)

    def attach(name, **identity):
        engine.client.attach(engine.memory, LAYOUT, name, label="llama", identity=identity)
        return len(daemon.status()["cannot_share"])

    assert attach("vllm", dtype="bfloat16") == 0
    assert attach("sglang", engine="sglang", dtype="bfloat16") == 0
    assert attach("other sglang", engine="sglang", dtype="float16") == 1
