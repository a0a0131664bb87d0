"""vLLM's block allocator, behind the `EngineBlocks` interface."""

from collections.abc import Sequence
from typing import Any


class VllmBlocks:
    """vLLM's null block has the id 0, as `kvd_client.engine` expects."""

    def __init__(self, kv_cache_manager: Any) -> None:
        self._manager = kv_cache_manager
        self._pool = kv_cache_manager.block_pool

    def table(self, request_id: str) -> Sequence[list[int]]:
        table: Sequence[list[int]] = self._manager.get_block_ids(request_id)
        return table

    def retain(self, block_ids: Sequence[int]) -> None:
        self._pool.touch([self._pool.blocks[block_id] for block_id in block_ids])

    def references(self, block_id: int) -> int:
        return int(self._pool.blocks[block_id].ref_cnt)

    def release(self, block_ids: Sequence[int]) -> None:
        """Frees them in reverse order, so that vLLM evicts the tail of a prefix first."""
        self._pool.free_blocks([self._pool.blocks[block_id] for block_id in reversed(block_ids)])
