"""Every private name of vLLM's that kvd uses, and every difference between vLLM's releases.

The rest of the connector uses only what all supported releases have in common, and asks this
module for the rest. Two rules hold here:

- Choose by what the installed vLLM has, never by its version number. Forks and nightly builds
  carry any number.
- Never fall back in silence. Where releases do a thing in several ways, `check_release` insists
  that one of them is complete. Otherwise a renamed attribute could turn a sliding window into full
  attention, and kvd would store blocks that hold no KV.

vLLM is imported only inside functions, so that a release that lacks a module gets kvd's message.
`compat.release` checks what the installed vLLM has, and `compat.engine` reaches into a running
engine.
"""

import dataclasses
import enum
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...engine.trace import Tier
from ...errors import Unsupported
from .release import HASHING, RELEASES, UPGRADE, check_release, features

__all__ = ["RELEASES", "UPGRADE", "check_release"]


# Cache groups


class Retention(enum.Enum):
    """What a group must keep of the tokens before a position, in order to compute it."""

    ALL = enum.auto()
    WINDOW = enum.auto()
    STATE = enum.auto()
    CHUNK = enum.auto()
    UNKNOWN = enum.auto()


class CacheGroup(NamedTuple):
    kind: str  # vLLM's name for it, for messages
    retention: Retention
    specs: list[Any]  # several if the group mixes page sizes
    is_prefix_cacheable: bool
    window_tokens: int = 0


# By exact class: a subclass keeps other tokens than its base.
_RETENTIONS = {
    "FullAttentionManager": Retention.ALL,
    "SlidingWindowManager": Retention.WINDOW,
    "MambaManager": Retention.STATE,
    "ChunkedLocalAttentionManager": Retention.CHUNK,
    "FullAttentionSpec": Retention.ALL,
    "MLAAttentionSpec": Retention.ALL,
    "SlidingWindowSpec": Retention.WINDOW,
    "MambaSpec": Retention.STATE,
    "ChunkedLocalAttentionSpec": Retention.CHUNK,
}
_PLAIN_PAGES = {
    "AttentionSpec",
    "FullAttentionSpec",
    "MLAAttentionSpec",
    "MambaSpec",
    "SlidingWindowSpec",
}


def cache_group(group: Any) -> CacheGroup:
    return _by_manager(group) if features().group_managers else _by_spec(group)


def _by_manager(group: Any) -> CacheGroup:
    kind = group.manager_cls.__name__
    retention = _RETENTIONS.get(kind, Retention.UNKNOWN)
    is_cacheable = group.prefix_cacheable
    if retention is Retention.STATE:
        is_cacheable = is_cacheable and group.manager_config.params.enable_prefix_caching
    specs = list(group.distinct_specs)
    return CacheGroup(kind, retention, specs, is_cacheable, group.sliding_window_reach)


def _by_spec(group: Any) -> CacheGroup:
    specs = list(_specs_by_layer(group).values()) or [group.kv_cache_spec]
    spec = specs[0]
    kind = type(spec).__name__
    retention = _RETENTIONS.get(kind, Retention.UNKNOWN)
    is_cacheable = retention is not Retention.STATE or spec.mamba_cache_mode == "align"
    window = 0
    if retention is Retention.WINDOW:
        window = spec.sliding_window - 1 + spec.extra_retained_tokens
    return CacheGroup(kind, retention, specs, is_cacheable, window)


def _specs_by_layer(group: Any) -> Mapping[str, Any]:
    """Before 0.35 this is empty unless the group mixes page sizes."""
    return getattr(group.kv_cache_spec, "kv_cache_specs", {})


def spec_of(group: Any, layer: str) -> Any:
    if features().group_managers:
        return group.kv_cache_specs[layer]
    return _specs_by_layer(group).get(layer, group.kv_cache_spec)


def has_plain_pages(spec: Any) -> bool:
    """Whether a page holds the KV, or the state, of its own tokens and nothing else."""
    return type(spec).__name__ in _PLAIN_PAGES


# Fields of a spec that say how its blocks are managed, and that moved out of it in some release.
_NOT_FORMAT = {
    "attention_chunk_size",
    "cache_role",
    "extra_retained_tokens",
    "is_index_group_leader",
    "mamba_cache_mode",
    "max_tp_shards",
    "non_causal",
    "non_causal_multi_token_decode",
    "num_prefill_checkpoint_blocks",
    "num_speculative_blocks",
    "prefill_checkpoint_alignment",
    "sliding_window",
    "topk_buffer_width",
}


def page_format(spec: Any, described: Mapping[str, Any]) -> str:
    """Describes a page in terms that all releases have.

    It leaves out the spec's class, and the fields at their default, which older releases lack.
    """
    defaults = {field.name: field.default for field in dataclasses.fields(spec)}
    kept = {
        name: value
        for name, value in described.items()
        if name not in _NOT_FORMAT and value != defaults[name]
    }
    return ", ".join(f"{name}={getattr(kept[name], 'name', kept[name])!r}" for name in sorted(kept))


def blocks_of_longest_request(config: Any, group: Any) -> int:
    if features().group_managers:
        return int(group.max_allocated_blocks_per_request(config))
    spec = _by_spec(group).specs[0]
    return int(spec.max_memory_usage_bytes(config) // spec.page_size_bytes)


def attends_both_ways(config: Any, specs: list[Any]) -> bool:
    """Whether a prompt's KV depends on later tokens. From 0.35 only a worker's layers show it."""
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

    layers = config.compilation_config.static_forward_context.values()
    by_layer = any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)
    return by_layer or any(getattr(spec, "non_causal", False) for spec in specs)


# Weights


def started_ns(config: Any) -> int:
    """When vLLM made its config, which is before any worker read a weight."""
    digits = config.instance_id.partition("_")[0]  # a data-parallel rank adds its number
    if not (digits.isdigit() and int(digits) > 10**18):
        raise Unsupported(
            f"kvd cannot tell when this vLLM started, from its id {config.instance_id!r}: {UPGRADE}"
        )
    return int(digits)


def models_of(worker: Any) -> dict[str, Any]:
    if worker is None:
        return {}
    models = {"model": worker.get_model()}
    draft = worker.get_draft_model() if worker.vllm_config.speculative_config else None
    if draft is not None:
        models["draft"] = draft
    return models


def moves_weights(config: Any) -> bool:
    """Whether what a parameter holds changes in the ordinary course of serving."""
    return bool(
        config.parallel_config.enable_eplb or config.offload_config.prefetch.offload_group_size
    )


def hidden_switches(config: Any, model: Any) -> dict[str, Any]:
    """What a multimodal model's language model has changed in its own copy of the config."""
    given = config.model_config.hf_text_config
    modules = model.modules() if model is not None else ()
    copies = {}  # by id, since many modules share one copy
    for module in modules:
        own = vars(module).get("config")
        if type(own) is type(given) and own is not given:
            copies[id(own)] = own
    # Llama 4 always sets this by the longest request, so the value that it was given means nothing.
    before = given.to_dict() | {"attn_temperature_tuning": None}
    return {
        f"language_model.{name}"[:128]: value
        for own in copies.values()
        for name, value in own.to_dict().items()
        if value != before.get(name) and name not in ("architectures", "tie_word_embeddings")
    }


def may_discard_steps(config: Any) -> bool:
    """Whether vLLM may find only from a step's output that its KV is wrong, and then serve on."""
    return bool(config.parallel_config.enable_fault_tolerance or borrows_experts(config))


def borrows_experts(config: Any) -> bool:
    """Whether an engine's KV depends on weights that other data-parallel engines hold."""
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


# Hashes


def hash_tokens(config: Any, cache_config: Any) -> int:
    """The tokens from one of a request's hashes to the next."""
    _, tokens = _hashing().resolve_kv_cache_block_sizes(cache_config, config)
    return int(tokens)


def hash_lookahead(config: Any) -> int:
    """How many tokens after its block a hash covers too."""
    return int(config.num_hash_lookahead_tokens) if features().hash_lookahead else 0


def drops_last_block(config: Any) -> bool:
    """Whether a drafter's KV depends on a token that its block's hash does not cover."""
    drafter = config.speculative_config
    if not drafter or hash_lookahead(config) or not features().block_drop:
        return False
    return bool(drafter.use_eagle_block_drop())


class ExtraKeys(NamedTuple):
    keys: Any
    next_media: int  # the number of the first image that later tokens may belong to


def extra_keys(request: Any, start: int, stop: int, first_media: int = 0) -> ExtraKeys:
    """What vLLM hashes beside these tokens, such as the cache salt, the adapter and images."""
    keys, next_media = _hashing().generate_block_hash_extra_keys(request, start, stop, first_media)
    return ExtraKeys(keys, next_media)


def event_extra_keys(keys: list[Any]) -> Any:
    return _hashing().to_event_extra_keys(keys)


def event_hash(block_hash: bytes) -> Any:
    return _hashing().maybe_convert_block_hash(block_hash)


def _hashing() -> Any:
    return importlib.import_module(HASHING)


# Requests and the scheduler


def may_load(request: Any) -> bool:
    if features().skips_external_kv:
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def shorten_prompt(request: Any, tokens: int, hashes: int) -> None:
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        whole = getattr(request, name)
        if whole is not None:
            setattr(request, name, whole[:tokens])
    del request._all_token_ids[tokens:]
    del request.block_hashes[hashes:]
    request.num_prompt_tokens = tokens


def after_local_reset(block_pool: Any, callback: Callable[[], None]) -> None:
    """Calls back whenever vLLM has emptied its own prefix cache, which no hook reports."""
    reset = block_pool.reset_prefix_cache

    def reset_and_report(*arguments: Any, **keywords: Any) -> Any:
        succeeded = reset(*arguments, **keywords)
        if succeeded:
            callback()
        return succeeded

    block_pool.reset_prefix_cache = reset_and_report


def hit_source(tier: Tier) -> Any:
    """vLLM's name for the tier, which it asks for from 0.32."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return CacheHitSource("p2p" if tier is Tier.PEER else tier.value)


# Memory


def kv_cache_access(*, by_descriptor: bool) -> Any:
    """How vLLM must allocate its KV cache for the daemon to open it. vLLM asks from 0.34."""
    from vllm.config.kv_transfer import KVCacheAccess
    from vllm.platforms import current_platform

    if by_descriptor and current_platform.is_cuda():
        return KVCacheAccess.EXPORTS_FD
    return KVCacheAccess.LEGACY_IPC


def announces_sleep() -> bool:
    """Whether vLLM tells a connector before it frees the KV cache, and after it has a new one."""
    return features().sleep_hooks


def swap_storages(first: Any, second: Any) -> None:
    """Every view of a storage follows it, which no public call of torch's achieves."""
    first._swap_data_ptr_(second)
