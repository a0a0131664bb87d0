"""A stand-in for an engine's memory, with content that can be checked."""

import os

import numpy as np

from kvd.config.errors import StartError
from kvd.config.units import format_size
from kvd.devices.pool import available_memory
from kvd_client import Layout, SharedMemory
from kvd_client.errors import KvdError


class Engine:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.memory = SharedMemory(layout.nbytes)
        self.bytes = np.frombuffer(self.memory.buffer, np.uint8)
        self.pages = self.bytes.reshape(layout.layers, layout.blocks, -1)
        self._random = np.random.default_rng()

    def fill(self) -> None:
        """Fill the memory with random bytes."""
        for layer in self.pages:
            words = self._random.bit_generator.random_raw(layer.size // 8 + 1)
            layer[:] = words.view(np.uint8)[: layer.size].reshape(layer.shape)

    def block_ids(self, count: int) -> list[int]:
        """Choose `count` different block ids at random."""
        chosen: list[int] = self._random.permutation(self.layout.blocks)[:count].tolist()
        return chosen

    def require_equal(self, block_ids: list[int], source: "Engine", source_ids: list[int]) -> None:
        for ours, theirs in zip(block_ids, source_ids, strict=True):
            if not np.array_equal(self.pages[:, ours], source.pages[:, theirs]):
                raise KvdError(f"block {ours} differs from what was stored")


def new_hashes(count: int) -> list[bytes]:
    return [os.urandom(32) for _ in range(count)]


def pool_size(blocks: int, block_bytes: int) -> int:
    """Return a pool size that has room to pin one request of `blocks`."""
    return max(1 << 20, (blocks + blocks // 4 + 1) * block_bytes)


def require_memory(nbytes: int, fix: str) -> None:
    available, limited_by = available_memory()
    if nbytes > available:
        raise StartError(
            f"this needs {format_size(nbytes)} of memory and "
            f"{limited_by} has {format_size(available)}; {fix}"
        )
