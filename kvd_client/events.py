"""KV events in vLLM's wire format, except that hashes are whole."""

from typing import Any

from msgspec import Struct

MEMORY = "CPU"
DISK = "STORAGE"
MEDIA = (MEMORY, DISK)


class Event(Struct, tag=True, omit_defaults=True, gc=False):
    pass


class BlockStored(Event):
    block_hashes: list[Any]
    parent_block_hash: Any
    token_ids: list[int]
    block_size: int
    lora_id: None
    medium: str
    lora_name: str | None
    extra_keys: list[Any] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Event):
    block_hashes: list[Any]
    medium: str
    group_idx: int | None = None


class AllBlocksCleared(Event):
    pass


Change = BlockStored | BlockRemoved


def short(block_hash: bytes) -> int:
    """Shortens a hash to the integer that vLLM publishes for it."""
    return int.from_bytes(block_hash[-8:], "big")
