"""From vLLM's cache groups to the planner's plain sizes."""

from typing import Any

from ..engine.planner import Group, Sizes
from . import compat
from .compat import Retention


def sizes_of(config: Any, cache_config: Any) -> Sizes:
    hash_tokens = compat.hash_tokens(config, cache_config)
    groups = cache_config.kv_cache_groups
    return Sizes(
        tuple(_group_of(compat.cache_group(group), hash_tokens) for group in groups),
        engine_blocks=cache_config.num_blocks - 1,  # one is vLLM's null block
        longest_request_blocks=sum(
            compat.blocks_of_longest_request(config, group) for group in groups
        ),
        drops_last_block=compat.drops_last_block(config),
        held_back=max(1, config.num_prefill_lookahead_tokens),
        hash_lookahead=compat.hash_lookahead(config),
        has_prefix_cache=config.cache_config.enable_prefix_caching,
        window_interval=config.cache_config.prefix_cache_retention_interval,
    )


def _group_of(group: compat.CacheGroup, hash_tokens: int) -> Group:
    block_tokens = group.specs[0].block_size
    retained = 0 if group.retention is Retention.ALL else max(1, group.window_tokens)
    return Group(
        block_tokens,
        hashes_a_block=block_tokens // hash_tokens,
        retained=retained,
        is_state=group.retention is Retention.STATE,
    )
