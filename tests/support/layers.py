"""A client with an allocation for each layer, whose blocks are made of scattered pages."""

import numpy as np

from kvd_client import Client, Layout, SharedMemory

from .ranks import GUARD

PAGES = 96
# Keys and values, which differ in size. Each layer's keys and values share an allocation.
KEYS = Layout(layers=5, blocks=PAGES, heads=1, head_bytes=1040, block_tokens=2)
VALUES = Layout(
    layers=5, blocks=PAGES, heads=1, head_bytes=512, block_tokens=2, offset=PAGES * 1040
)


class _HostMemory(SharedMemory):
    def __init__(self, nbytes):
        super().__init__(nbytes)
        self.host = np.frombuffer(self.buffer, np.uint8)

    def upload(self):
        pass

    def download(self):
        pass


def allocate(kind, nbytes):
    if kind == "host":
        return _HostMemory(nbytes)
    from kvd.bench.gpu_memory import GpuMemory

    return GpuMemory(nbytes)


class LayeredRank:
    def __init__(self, daemon, kind="host", pages_per_block=4, order=(0, 1, 2, 3, 4)):
        """`order` says which of the allocations each layer has."""
        allocations = [allocate(kind, VALUES.layer_bytes + 64) for _ in order]
        self.layers = [allocations[number] for number in order]
        self.client = Client(daemon.run_dir)
        self.cache = self.client.attach(
            2 * self.layers, [KEYS, VALUES], "model", pages_per_block=pages_per_block
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def fill(self, seed=None):
        """With noise, or else with the guard byte."""
        noise = np.random.default_rng(seed)
        for layer in self.layers:
            layer.host[:] = GUARD if seed is None else noise.integers(0, 256, len(layer.host))
            layer.upload()

    def pages(self):
        """[page][layer][byte], worked out apart from the daemon's descriptors."""
        by_layer = []
        for layer in self.layers:
            layer.download()
            keys = layer.host[: VALUES.offset].reshape(PAGES, -1)
            values = layer.host[VALUES.offset : VALUES.layer_bytes].reshape(PAGES, -1)
            by_layer.append(np.hstack([keys, values]))
        return np.stack(by_layer, axis=1)
