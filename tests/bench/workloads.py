"""1 GiB of blocks at random block ids, stored and loaded through the public client."""

import time

from kvd.bench.workload import Engine, new_hashes, pool_size
from kvd_client import Layout

GIB, LAYERS = 1 << 30, 32
POOL = pool_size(512, GIB // 512)


def rate(work):
    start = time.perf_counter()
    work()
    return GIB / (time.perf_counter() - start) / 1e9


class Blocks:
    def __init__(self, row_bytes, holder, puller):
        self.count = GIB // (LAYERS * row_bytes)
        layout = Layout(LAYERS, self.count + self.count // 8, 1, row_bytes, 16)
        self.source, self.target, self._holder = Engine(layout), Engine(layout), holder
        self.source.fill()
        self.writer = holder.attach(self.source.memory, layout, "bench")
        self.near, self.far = (
            each.attach(self.target.memory, layout, "bench") for each in (holder, puller)
        )
        self.seal_rates = []
        self.store()

    def store(self):
        self.hashes, self._block_ids = new_hashes(self.count), self.source.block_ids(self.count)
        start = time.perf_counter()
        stored = self.writer.store(self.hashes, self._block_ids).result()
        visible = time.perf_counter()
        assert stored.stored == self.count
        while self._holder.status()["pool"]["unsealed"]:
            time.sleep(0.005)
        self.seal_rates.append(GIB / (time.perf_counter() - visible) / 1e9)
        return GIB / (visible - start) / 1e9

    def load(self, cache):
        self.target.bytes[:], block_ids = 0, self.target.block_ids(self.count)
        result = rate(lambda: cache.load(cache.lookup(self.hashes).result(), block_ids).result())
        self.target.require_equal(block_ids, self.source, self._block_ids)
        return result

    def pull(self):
        """Entries are verified in order, so all are in the pool once the last can be loaded."""
        self.store()
        result = rate(
            lambda: self.far.load(
                self.far.lookup(self.hashes).result(), [0], start=self.count - 1
            ).result()
        )
        self.load(self.far)
        return result
