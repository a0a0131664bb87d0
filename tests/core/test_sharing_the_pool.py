"""Entries of several sizes in one pool."""

import random

from hypothesis import given
from hypothesis import strategies as st

from kvd.cache.core import BlockCache
from kvd_client.layout import Namespace, Segment
from kvd_client.wire import Want


def store(cache, size, hashes):
    reservation = cache.begin_store(Namespace("model", (Segment(1, 1, size),), 1), hashes, None, 1)
    cache.end_store(reservation, 1, written=True)
    return reservation


def keys(name, count):
    return [f"{name} {number}".encode() for number in range(count)]


@given(
    st.lists(
        st.tuples(st.sampled_from([1, 7, 16, 100, 333, 1000]), st.integers(1, 40)), max_size=40
    )
)
def test_after_any_history_any_size_can_take_over_the_pool(history):
    cache = BlockCache([(0, 1000), (1000, 1600)])
    for number, (size, count) in enumerate(history):
        stored = len(store(cache, size, keys(number, count)).entries)
        if stored < count:  # then all else has gone, and each gap is less than a slot
            assert cache.slabs.used == stored * size >= 1600 // 3
        cache.check_integrity()


def test_new_size_takes_only_a_few_slabs_from_a_scattered_pool():
    cache = BlockCache([(0, 1 << 30)])
    singles = keys("small", 4096)
    for _ in range(2):
        for key in singles:
            store(cache, 256 << 10, [key])
        random.Random(0).shuffle(singles)
    assert not store(cache, 1 << 20, [b"large"]).dropped
    assert cache.evictions <= 6 * 256
    cache.check_integrity()


def test_emptying_a_slab_spares_pinned_entries():
    cache = BlockCache([(0, 1600)])
    store(cache, 1, keys("pinned", 1))
    (namespace,) = cache.counts()
    want = Want(namespace, keys("pinned", 1))
    pinned = cache.match([want], [cache.find(namespace, want.hashes)]).pins[0]
    store(cache, 1, keys("filler", 1599))
    assert store(cache, 1600, [b"everything"]).reason == "no_room"
    assert cache.find(namespace, want.hashes) == pinned.run.entries
    pinned.release()
    assert not store(cache, 1600, [b"everything"]).dropped


def test_entry_larger_than_a_chunk_evicts_nothing():
    cache = BlockCache([(0, 100), (100, 200)])
    store(cache, 10, keys("kept", 20))
    assert store(cache, 101, [b"huge"]).reason == "too_large"
    assert cache.evictions == 0


def test_store_gets_adjacent_slots_after_eviction():
    cache = BlockCache([(0, 6400)])
    store(cache, 10, keys("old", 640))
    offsets = cache.offsets(store(cache, 10, keys("new", 100)).entries).tolist()
    assert offsets == list(range(offsets[0], offsets[0] + 1000, 10))
