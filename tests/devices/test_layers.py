"""A list of allocations, one for each layer, on every device."""

import time

import numpy as np
import pytest
from support.layers import KEYS, PAGES, VALUES, LayeredRank, allocate
from support.ranks import GUARD, Rank, prompt

from kvd_client import BadRequest, Client, Layout, Stored, wire

RUNS_AND_STRAYS = [0, 1, 2, 3, 4, 5, 9, 10, 40, 30, 20, 21, 95, 94, 50, 51]


@pytest.mark.parametrize("way", ["engines", "kernel"])
@pytest.mark.parametrize("pages_per_block", [1, 4])
def test_pages_round_trip_whatever_their_order_and_that_of_the_layers(device, way, pages_per_block):
    daemon = device.daemons.start(f"--cuda-copy={way}")
    hashes = prompt("a", 16 // pages_per_block)
    with LayeredRank(daemon, device.kind, pages_per_block) as writer:
        writer.fill(seed=1)
        stored = writer.pages()[RUNS_AND_STRAYS]
        assert writer.cache.store(hashes, RUNS_AND_STRAYS).result(30) == Stored(len(hashes), 0, 0)
    for kind, order in [
        (device.kind, (4, 3, 2, 1, 0)),
        (device.kind, (1, 2, 3, 0, 4)),
        ("host", (0, 1, 2, 3, 4)),
    ]:
        with LayeredRank(daemon, kind, pages_per_block, order) as reader:
            for page_ids in (list(range(70, 86)), RUNS_AND_STRAYS[::-1]):
                reader.fill()
                reader.cache.load(reader.cache.lookup(hashes).result(30), page_ids).result(30)
                expected = np.full_like(reader.pages(), GUARD)
                expected[page_ids] = stored
                assert np.array_equal(reader.pages(), expected)


def test_load_leaves_out_the_pages_that_are_not_wanted(device):
    with LayeredRank(device.daemons.start(), device.kind) as rank:
        rank.fill(seed=1)
        stored = rank.pages()
        rank.cache.store(hashes := prompt("a", 3), range(12)).result(30)
        rank.fill()
        page_ids = [wire.NO_PAGE, wire.NO_PAGE, 0, 1, 2, wire.NO_PAGE, 4, 5]
        rank.cache.load(rank.cache.lookup(hashes).result(30), page_ids, start=1).result(30)
        expected = np.full_like(stored, GUARD)
        expected[[0, 1, 2, 4, 5]] = stored[[6, 7, 8, 10, 11]]
        assert np.array_equal(rank.pages(), expected)


def test_list_shares_entries_with_one_allocation_of_the_same_shape(device):
    daemon = device.daemons.start()
    layout = Layout(layers=3, blocks=8, heads=2, head_bytes=4096, block_tokens=16)
    layers = [allocate(device.kind, layout.layer_bytes) for _ in range(3)]
    with Rank(daemon, layout) as whole, Client(daemon.run_dir) as client:
        whole.store(hashes := prompt("a", 2))
        cache = client.attach(layers, layout, "model")
        cache.load(cache.lookup(hashes).result(30), [5, 2]).result(30)
        daemon.purge()
        cache.store(hashes, [5, 2]).result(30)
        assert whole.fetch(hashes) == 2


def test_copy_of_more_scattered_pages_than_one_piece_has(device):
    layout = Layout(layers=2, blocks=40_000, heads=1, head_bytes=16, block_tokens=1)
    layers = [allocate(device.kind, layout.layer_bytes) for _ in range(2)]
    noise = np.random.default_rng(0)
    sources, targets = noise.permutation(40_000), noise.permutation(40_000)
    for layer in layers:
        layer.host[:] = noise.integers(0, 256, len(layer.host))
        layer.upload()
    stored = [layer.host.reshape(-1, 16)[sources] for layer in layers]
    with Client(device.daemons.start().run_dir) as client:
        cache = client.attach(layers, layout, "model", pages_per_block=1000)
        cache.store(hashes := prompt("a", 40), sources.tolist()).result(100)
        cache.load(cache.lookup(hashes).result(30), targets.tolist()).result(100)
    for layer, expected in zip(layers, stored, strict=True):
        layer.download()
        assert np.array_equal(layer.host.reshape(-1, 16)[targets], expected)


def test_store_that_ends_after_its_deadline_adds_nothing(device):
    daemon = device.daemons.start()
    hashes = prompt("a", 2)
    with LayeredRank(daemon, device.kind) as rank:
        with daemon.frozen():
            deadline = time.monotonic() + 0.05
            late = rank.cache.store(hashes, range(8), deadline=deadline)
            assert not late.wait(0.05)
        assert late.result(30) == Stored(0, 0, 2, "late")
        assert rank.cache.lookup(hashes).result(30).blocks == 0
        assert daemon.counter("dropped_blocks")["late"] == 2
        prompt_store = rank.cache.store(hashes, range(8), deadline=time.monotonic() + 600)
        assert prompt_store.result(30) == Stored(2, 0, 0)


def test_bad_lists_and_pages_are_refused_with_their_cause(device):
    daemon = device.daemons.start()
    with LayeredRank(daemon, device.kind) as rank:
        layers = rank.layers
        for memory, layout, keywords, message in [
            (layers[:4], KEYS, {}, "5 layers, but the list has 4 allocations"),
            ([*layers[:4], allocate(device.kind, 64)], VALUES, {}, "allocation 4 has 64 bytes"),
            ([], KEYS, {}, "1 to 512 allocations, not 0"),
            (layers[0], KEYS, {"pages_per_block": 2}, "needs a list of allocations"),
            (layers, KEYS, {"pages_per_block": 0}, "must be a positive int"),
            (layers, Layout(5, 8, 2, 64, 1), {"pages_per_block": 2}, "must have heads=1"),
        ]:
            with pytest.raises(BadRequest, match=message):
                rank.client.attach(memory, layout, "other", **keywords)

        rank.cache.store(hashes := prompt("a", 1), range(4)).result(30)
        with rank.cache.lookup(hashes, readers=99).result(30) as hit:
            for copy, message in [
                (rank.cache.store(hashes, range(3)), "give 4 page ids for each block"),
                (rank.cache.store(hashes, range(8)), "1 hashes but 2 block ids"),
                (rank.cache.store(hashes, [0, 1, 2, wire.NO_PAGE]), "page id -1 is out of range"),
                (rank.cache.store(hashes, [0, 1, 2, 1 << 40]), "must be 32-bit integers"),
                (rank.cache.load(hit, [0, 1, 2, PAGES]), "the layout has pages 0 to 95"),
                (rank.cache.load(hit, [0, 1, 2, -2]), "page id -2 is out of range"),
                (rank.cache.load(hit, [0, 1, 2, 1]), "must all differ"),
                (rank.cache.load(hit, range(8)), "lie outside the hit"),
                (rank.cache.load(hit, range(4), layers=wire.LayerSlice(0, 2)), "in slices"),
            ]:
                with pytest.raises(BadRequest, match=message):
                    copy.result(30)
