"""The cache manager with a tier that it has never heard of, and nothing else of the daemon."""

import asyncio
import itertools

import numpy as np
import pytest

from kvd.cache.core import BlockCache
from kvd.cache.entries import ReplicaRank
from kvd.config import settings
from kvd.devices.mapping import Mapping
from kvd.devices.rectangles import DESTINATION, SOURCE, WIDTH, Direction, Shard
from kvd.manager.copies import EngineBlocks, EngineMemory, StoreKeys
from kvd.manager.lookup import Hit
from kvd.manager.manager import CacheManager
from kvd.manager.tier import Offer, ProbeResult, Tier
from kvd.metrics.counters import Counters
from kvd.rpc import tasks
from kvd_client import Layout, Namespace, TransferFailed, Want

SIZE = 64
SLOTS = 20
LAYOUT = Layout(layers=1, blocks=SLOTS, heads=1, head_bytes=SIZE, block_tokens=16)
NAMESPACE = Namespace.of("model", LAYOUT)


def hashes_of(name, count):
    return [f"{name}{number}".encode() for number in range(count)]


def content(block_hash):
    return block_hash.ljust(SIZE, b".")


class PlainMapping(Mapping):
    def __init__(self, pool):
        self.pool = pool
        self.memory = bytearray(LAYOUT.nbytes)

    async def copy(self, direction, descriptors, fence, urgent):
        is_load = direction is Direction.LOAD
        source, target = (self.pool, self.memory) if is_load else (self.memory, self.pool)
        for start, end, width in descriptors[:, [SOURCE, DESTINATION, WIDTH]].tolist():
            target[end : end + width] = source[start : start + width]

    async def close(self):
        pass


class Archive(Tier, Offer):
    """It has the blocks with these hashes, and delivers them when its gate is open."""

    def __init__(self, name, hashes, damaged=()):
        self.name = name
        self.hashes = hashes
        self.damaged = damaged
        self.delivered = []
        self.declined = 0
        self.gate = asyncio.Event()
        self.gate.set()

    async def probe(self, query):
        self.query = query
        return ProbeResult(self)

    def blocks(self):
        return [np.isin(want.hashes, self.hashes) for want in self.query.wants]

    def decline(self):
        self.declined += 1

    async def read(self, delivery):
        self.delivery = delivery
        await self.gate.wait()
        (slots,) = delivery.slots
        hashes = [slots.want.hashes[block] for block in slots.blocks]
        self.delivered += hashes
        for block_hash, offset in zip(hashes, slots.offsets.tolist(), strict=True):
            delivery.memory[offset : offset + SIZE] = content(block_hash)
        part = slice(0, len(hashes))
        actual = delivery.checksums(part)
        expected = [n + (h in self.damaged) for n, h in zip(actual, hashes, strict=True)]
        delivery.commit(part, expected, actual)


class Rig:
    def __init__(self, *tiers):
        pool = memoryview(bytearray(SLOTS * SIZE))
        self.cache = BlockCache([(0, len(pool))])
        self.counters = Counters()
        self.manager = CacheManager(settings.load({}, {}), 1, self.cache, pool, self.counters)
        for tier in tiers:
            self.manager.add_tier(tier)
        self.mapping = PlainMapping(pool)
        self.memory = EngineMemory(self.mapping, Shard([LAYOUT]), NAMESPACE)
        self.ids = itertools.count()

    def blocks(self, count):
        return EngineBlocks(self.memory, np.arange(count), None)

    async def store(self, hashes, event_metadata=None):
        self.mapping.memory[: len(hashes) * SIZE] = b"".join(map(content, hashes))
        keys = StoreKeys(NAMESPACE, hashes, None, True, ReplicaRank(), event_metadata)
        return await self.manager.store(keys, self.blocks(len(hashes)))

    def lookup(self, hashes):
        self.lease = self.manager.open_hit(next(self.ids), self, 1, lambda: None)
        return self.manager.lookup([Want(NAMESPACE, hashes)], self.lease)

    async def load(self, hashes):
        self.mapping.memory[:] = bytes(LAYOUT.nbytes)
        await self.manager.load(self.lease, self.lease.runs[0], 0, self.blocks(len(hashes)))
        assert self.mapping.memory.startswith(b"".join(map(content, hashes)))

    async def check_idle(self):
        await self.manager.seal_all()
        await asyncio.sleep(0)
        self.cache.check_integrity()
        assert not self.cache.referenced(self.cache.all_entries()).any()
        assert not self.cache.pinned_bytes
        assert not tasks.lost


def test_each_block_comes_from_the_nearest_tier_and_counts_for_it():
    async def play():
        hashes = hashes_of("a", 12)
        near = Archive("near", hashes[:6])
        far = Archive("far", hashes[4:9] + hashes[10:])
        useless = Archive("useless", hashes[:2])
        rig = Rig(near, far, useless)
        await rig.store(hashes[:2])
        hit = await rig.lookup(hashes)
        assert (hit.tokens, hit.reason) == (9 * 16, "absent")
        await rig.load(hashes[:9])
        assert (near.delivered, far.delivered, useless.declined) == (hashes[2:6], hashes[6:9], 1)
        counted = {tier: rig.counters.count("hit_tokens", tier) for tier in ("host", "near", "far")}
        assert counted == {"host": 32, "near": 64, "far": 48}
        assert isinstance(rig.lookup(hashes[:9]), Hit)  # a pool hit is answered at once
        await rig.load(hashes[:9])
        await rig.check_idle()

    asyncio.run(play())


def test_block_with_a_wrong_checksum_never_reaches_an_engine():
    async def play():
        hashes = hashes_of("a", 6)
        rig = Rig(Archive("tier", hashes, damaged=[hashes[3]]))
        await rig.lookup(hashes)
        with pytest.raises(TransferFailed):
            await rig.load(hashes)
        assert content(hashes[3]) not in rig.mapping.memory
        assert rig.cache.ready(rig.cache.find(NAMESPACE, hashes)).sum() == 5
        await rig.check_idle()

    asyncio.run(play())


def test_slots_of_a_failed_fetch_are_not_reused_until_its_tier_has_stopped():
    async def play():
        tier = Archive("tier", hashes_of("a", 8))
        tier.gate.clear()
        rig = Rig(tier)
        await rig.lookup(tier.hashes)
        await asyncio.sleep(0)
        tier.delivery.fail()
        with pytest.raises(TransferFailed):
            await rig.load(tier.hashes)
        others = hashes_of("b", SLOTS)
        assert await rig.store(others) == (12, 8, "no_room")
        tier.gate.set()
        await asyncio.sleep(0)
        rig.lookup(others[:12])
        await rig.load(others[:12])
        assert (await rig.store(others)).stored == 8
        await rig.check_idle()

    asyncio.run(play())


def test_store_that_fails_after_taking_its_slots_gives_them_back():
    def cannot_encode(position):
        raise RecursionError

    async def play():
        rig = Rig()
        with pytest.raises(RecursionError):
            await rig.store(hashes_of("a", 5), cannot_encode)
        assert not rig.cache.slabs.used
        await rig.check_idle()

    asyncio.run(play())
