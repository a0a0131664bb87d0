"""The ranks of a toy engine that has a scheduler on each, over real daemons."""

import logging
from contextlib import ExitStack

import numpy as np
import pytest
from support.daemons import until
from support.ranks import prompt

from kvd_client import Layout, SharedMemory
from kvd_client.engine.options import Options
from kvd_client.engine.spmd.line import Prompt
from kvd_client.engine.spmd.place import Place, Seat, shard_by_heads
from kvd_client.engine.spmd.rank import Pages, Rank

LAYOUT = Layout(layers=1, blocks=256, heads=1, head_bytes=64, block_tokens=1)
BLOCK = 4


class Engine:
    def __init__(self, stack, daemons, shards):
        """It has a rank for each of `daemons`, which may repeat."""
        self.free = LAYOUT.blocks
        self.running_tokens = 0
        self.shards = shards
        self.ranks = []
        self.pages = []
        seats = [
            Seat(str(daemon.run_dir), shard) for daemon, shard in zip(daemons, shards, strict=True)
        ]
        for number, seat in enumerate(seats):
            memory = SharedMemory(LAYOUT.nbytes)
            place = Place.of(number, seats)
            options = Options(run_dir=seat.daemon, lookup_timeout=30)
            rank = Rank(Pages([memory], [LAYOUT], BLOCK, 64), place, self, options, logging.root)
            stack.callback(rank.close)
            rank.cache_as({"model": "toy"}, "toy", "", None)
            self.ranks.append(rank)
            self.pages.append(np.frombuffer(memory.buffer, np.uint8).reshape(LAYOUT.blocks, -1))

    def free_tokens(self):
        return self.free

    def longest_running_tokens(self):
        return self.running_tokens

    def store(self, keys):
        until(lambda: all(rank.can_store for rank in self.ranks))
        for rank, pages, shard in zip(self.ranks, self.pages, self.shards, strict=True):
            pages[:] = 1 + shard
            rank.store(rank.key_space(b"", None), keys, range(BLOCK * len(keys)), len(keys))
        for rank, pages in zip(self.ranks, self.pages, strict=True):
            rank.offloads.wait()
            assert (rank.offloads.count_ended(), rank.offloads.pop()) == (1, True)
            pages[:] = 0

    def look_up(self, keys, is_waiting=lambda: False):
        tokens = BLOCK * len(keys) + 1
        return [
            rank.prefetches.start(
                Prompt("id", rank.key_space(b"", None), keys, tokens, 0, 1, is_waiting)
            )
            for rank in self.ranks
        ]

    def load(self, prefetches):
        """Returns the tokens that every rank has loaded."""
        until(lambda: all(prefetch.done() for prefetch in prefetches))
        agreed = np.min([prefetch.proposal() for prefetch in prefetches], axis=0).tolist()
        (tokens,) = {prefetch.accept(agreed) for prefetch in prefetches}
        for prefetch in prefetches if tokens else []:
            prefetch.load(range(100, 100 + tokens))
        until(lambda: all(prefetch.done() for prefetch in prefetches))
        return tokens if all(prefetch.result() is True for prefetch in prefetches) else 0


@pytest.fixture
def engine(daemons):
    with ExitStack() as stack:
        yield lambda *arguments: Engine(stack, *arguments)
    daemons.wait_until_idle()


@pytest.mark.parametrize("shards", [[0, 1, 2, 3], [0, 0, 1, 1], [0, 0, 0, 0]])
def test_each_rank_of_an_engine_on_two_nodes_gets_its_own_shard(daemons, engine, shards):
    first, second = daemons.start(), daemons.start()
    toy = engine([first, first, second, second], shards)
    toy.store(keys := prompt("a", 5))
    assert toy.load(toy.look_up(keys)) == 20
    assert [set(pages[100:120].flat) for pages in toy.pages] == [{1 + shard} for shard in shards]
    for daemon in (first, second):
        assert daemon.counter("lookups") == 1
        assert daemon.counter("copied_bytes")["store"] == 20 * 64 * len(set(shards[:2]))
        until(daemon.is_quiet, timeout=10)


def test_node_never_gets_the_other_nodes_shard_from_its_peer(daemons, engine):
    first, second = daemons.pair()
    toy = engine([first, second], [0, 1])
    toy.store(keys := prompt("a", 5))
    second.purge()
    assert toy.load(toy.look_up(keys)) == 0


def test_miss_on_one_node_unpins_the_hit_on_the_other(daemons, engine):
    first, second = daemons.start(), daemons.start()
    toy = engine([first, second], [0, 1])
    toy.store(keys := prompt("a", 5))
    second.purge()
    assert toy.load(toy.look_up(keys)) == 0
    until(first.is_quiet, timeout=10)


def test_hits_wait_in_line_until_the_requests_before_them_are_admitted(daemon, engine):
    toy = engine([daemon], [0])
    for name in "abc":
        toy.store(prompt(name, 10 if name != "c" else 1))
    toy.free, toy.running_tokens = 60, 100
    waiting = {"a": True}
    assert toy.load(toy.look_up(prompt("a", 10), lambda: waiting["a"])) == 40
    (second,), (third,) = toy.look_up(prompt("b", 10)), toy.look_up(prompt("c", 1))
    toy.ranks[0].prefetches.client.ping().result(30)  # Both lookups have been answered.
    assert (second.done(), third.done()) == (False, False)
    waiting["a"] = False
    assert (toy.load([second]), toy.load([third])) == (40, 4)


def test_deep_queue_pins_only_the_hits_at_its_head(daemon, engine):
    toy = engine([daemon], [0])
    for name in range(40):
        toy.store(prompt(name, 1))
    toy.free, toy.running_tokens = 0, 100
    queue = [toy.look_up(prompt(name, 1)) for name in range(40)]
    toy.ranks[0].prefetches.client.ping().result(30)
    assert not any(prefetch.done() for (prefetch,) in queue)
    assert daemon.status()["hits"] == 32
    toy.free = 100
    assert [toy.load(queue.pop(0)) for _ in range(40)] == [4] * 40


def test_hit_is_cut_if_no_request_will_free_memory(daemon, engine):
    toy = engine([daemon], [0])
    toy.store(keys := prompt("a", 10))
    toy.free = 10
    assert toy.load(toy.look_up(keys)) == 8


def test_load_fails_if_the_weights_change_before_it_is_used(daemon, engine):
    toy = engine([daemon], [0])
    toy.store(keys := prompt("a", 2))
    prefetches = toy.look_up(keys)
    assert toy.load(prefetches) == 8
    toy.ranks[0].stop_caching("toy", "", "new weights")
    assert prefetches[0].result() is False


def test_ranks_share_a_shard_only_if_they_have_the_same_head():
    def shards(ranks, own_heads, total_heads):
        return [shard_by_heads(rank, ranks, own_heads, total_heads) for rank in range(ranks)]

    assert shards(4, 1, 2) == [0, 0, 1, 1]
    assert shards(4, 1, 4) == shards(4, 2, 8) == shards(4, 1, 3) == [0, 1, 2, 3]
