"""A client with memory, whose blocks' content follows from their hashes."""

import hashlib

import numpy as np

from kvd_client import Client, Layout, SharedMemory

LAYOUT = Layout(layers=4, blocks=512, heads=2, head_bytes=8192, block_tokens=16)
ENTRY = 64 << 10
GUARD = 0xEE


def prompt(name, blocks):
    return [hashlib.sha256(f"{name} {number}".encode()).digest() for number in range(blocks)]


def pages(buffer, layout):
    """[block][layer][head][byte], worked out apart from the daemon's descriptors."""
    shape = (layout.blocks, layout.layers, layout.heads, layout.head_bytes)
    strides = (layout.block_stride, layout.layer_stride, layout.head_stride, 1)
    return np.ndarray(shape, np.uint8, buffer, layout.offset, strides)


def content(block_hash, layout):
    shape = (layout.total_layers, layout.total_heads, layout.head_bytes)
    whole = np.frombuffer(
        np.random.default_rng(list(block_hash)).bytes(int(np.prod(shape))), np.uint8
    ).reshape(shape)
    layers = slice(layout.first_layer, layout.first_layer + layout.layers)
    return whole[layers, layout.first_head : layout.first_head + layout.heads]


class Rank:
    def __init__(self, daemon, layout=LAYOUT, namespace="model", **keywords):
        self.layout = layout
        self.client = Client(getattr(daemon, "run_dir", daemon), **keywords)
        self.memory = SharedMemory(layout.nbytes + 64)
        self.bytes = np.frombuffer(self.memory.buffer, np.uint8)
        self.pages = pages(self.memory.buffer, layout)
        self.cache = self.client.attach(self.memory, layout, namespace)
        self._random = np.random.default_rng(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.memory.close()

    def block_ids(self, count):
        return self._random.permutation(self.layout.blocks)[:count].tolist()

    def flush(self):
        """Makes the engine's memory equal `bytes`. On the host they are the same memory."""

    def refresh(self):
        """Makes `bytes` equal the engine's memory."""

    def write(self, hashes):
        block_ids = self.block_ids(len(hashes))
        for block_hash, block_id in zip(hashes, block_ids, strict=True):
            self.pages[block_id] = content(block_hash, self.layout)
        self.flush()
        return block_ids

    def store(self, hashes, **keywords):
        return self.cache.store(hashes, self.write(hashes), **keywords).result(30)

    def peek(self, hashes, **keywords):
        hit = self.cache.lookup(hashes, **keywords).result(30)
        hit.release().result(30)
        return hit.blocks

    def load(self, hit, hashes, start=0):
        """Loads the blocks with `hashes`, and checks that exactly their bytes have changed."""
        self.bytes[:] = GUARD
        self.flush()
        block_ids = self.block_ids(len(hashes))
        self.cache.load(hit, block_ids, start=start).result(30)
        self.refresh()
        for block_hash, block_id in zip(hashes, block_ids, strict=True):
            assert np.array_equal(self.pages[block_id], content(block_hash, self.layout))
            self.pages[block_id] = GUARD
        assert (self.bytes == GUARD).all()

    def load_slice(self, hit, hashes, layers):
        """Returns the layers that have changed, after checking their bytes."""
        self.bytes[:] = GUARD
        self.flush()
        block_ids = self.block_ids(len(hashes))
        self.cache.load(hit, block_ids, layers=layers).result(30)
        self.refresh()
        changed = np.flatnonzero((self.pages != GUARD).any(axis=(0, 2, 3))).tolist()
        for block_hash, block_id in zip(hashes, block_ids, strict=True):
            expected = content(block_hash, self.layout)[changed]
            assert np.array_equal(self.pages[block_id][changed], expected)
        return changed

    def fetch(self, hashes, **keywords):
        """The length of the hit, after loading and checking it."""
        hit = self.cache.lookup(hashes, **keywords).result(30)
        self.load(hit, hashes[: hit.blocks])
        return hit.blocks
