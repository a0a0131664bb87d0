"""Every private name of vLLM's that kvd uses, and every difference between vLLM's releases.

The rest of the connector uses only what all supported releases have in common, and asks this
module for the rest. Two rules hold here:

- Choose by what the installed vLLM has, never by its version number. Forks and nightly builds
  carry any number.
- Never fall back in silence. Where releases do a thing in several ways, `check_release` insists
  that one of them is complete. Otherwise a renamed attribute could turn a sliding window into full
  attention, and kvd would store blocks that hold no KV.

vLLM is imported only inside functions, so that a release that lacks a module gets kvd's message.
"""

import enum
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import Unsupported
from .log import log

RELEASES = ("0.31", "0.32", "0.33", "0.34", "0.35")
UPGRADE = f"run `pip install 'vllm=={RELEASES[-1]}.*'`"

_Names = Mapping[str, str]
"""From "module" or "module:Class" to the names that it must have."""

_CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base"
_HOOKS = f"{_CONNECTOR}:KVConnectorBase_V1"
_SPECS = "vllm.v1.kv_cache_interface"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
_HASHING = "vllm.v1.core.kv_cache_utils"
_REQUEST = "vllm.v1.request:Request"

_IN_EVERY_RELEASE: _Names = {
    _CONNECTOR: "KVConnectorTransferResults KVConnectorWorkerMetadata SupportsHMA",
    _HOOKS: (
        "bind_kv_cache_manager build_connector_worker_meta get_mem_pool_context "
        "get_transfer_results has_pending_block_frees has_pending_push_work on_new_request "
        "requires_kv_delivery reset_cache"
    ),
    "vllm.config:VllmConfig": "num_prefill_lookahead_tokens weight_transfer_config",
    "vllm.config.kv_transfer:KVTransferConfig": "kv_load_failure_policy",
    "vllm.model_executor.layers.attention": "PrefillPrefixLMAttention",
    _HASHING: (
        "generate_block_hash_extra_keys maybe_convert_block_hash resolve_kv_cache_block_sizes to_event_extra_keys"
    ),
    "vllm.v1.core.block_pool:BlockPool": "touch free_blocks reset_prefix_cache",
    "vllm.v1.core.kv_cache_manager:KVCacheManager": "get_block_ids kv_cache_event_metadata",
    "vllm.v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    f"{_SPECS}:AttentionSpec": (
        "kv_quant_mode max_tp_shards num_head_slots page_size_padded real_page_size_bytes tokens_per_state"
    ),
    f"{_SPECS}:KVCacheConfig": "kv_cache_layout",
    f"{_SPECS}:KVCacheTensor": "layers layer_stride block_stride offset",
    f"{_SPECS}:MambaSpec": "tp_replicated",
    "vllm.v1.outputs:KVConnectorOutput": "failed_recving kv_connector_worker_meta",
    _REQUEST: (
        "block_hashes lora_request num_computed_tokens num_in_flight_tokens num_prompt_tokens "
        "num_tokens resumable kv_transfer_params mm_features prompt_embeds prompt_is_token_ids "
        "_all_token_ids"
    ),
    "torch:UntypedStorage": "_swap_data_ptr_",
}

# What a cache group keeps. From 0.35 its manager says so; before, the class of its spec did.
_GROUP_MANAGERS: _Names = {
    f"{_SPECS}:KVCacheGroup": (
        "distinct_specs kv_cache_specs manager_cls manager_config max_allocated_blocks_per_request "
        "prefix_cacheable sliding_window_reach"
    ),
    _MANAGERS: "FullAttentionManager MambaManager SlidingWindowManager",
}
_GROUP_SPECS: _Names = {
    f"{_SPECS}:FullAttentionSpec": "max_memory_usage_bytes",
    f"{_SPECS}:KVCacheGroupSpec": "kv_cache_spec",
    f"{_SPECS}:MambaSpec": "mamba_cache_mode",
    f"{_SPECS}:SlidingWindowSpec": "extra_retained_tokens sliding_window",
}

# A drafter's KV depends on the next token. Up to 0.34 a hit can drop its last block for that,
# and from 0.33 a block's hash can cover the tokens after it.
_BLOCK_DROP: _Names = {"vllm.config:SpeculativeConfig": "use_eagle_block_drop"}
_HASH_LOOKAHEAD: _Names = {"vllm.config:VllmConfig": "num_hash_lookahead_tokens"}

# Requests that must compute their prompt, to score it for instance. The first is from 0.34.
_SKIPS_EXTERNAL_KV: _Names = {_REQUEST: "skip_reading_external_kv"}
_SKIPS_PREFIX_CACHE: _Names = {_REQUEST: "skip_reading_prefix_cache"}

_ONE_OF_EACH = (
    (_IN_EVERY_RELEASE,),
    (_GROUP_MANAGERS, _GROUP_SPECS),
    (_HASH_LOOKAHEAD, _BLOCK_DROP),
    (_SKIPS_EXTERNAL_KV, _SKIPS_PREFIX_CACHE),
)

_SLEEP_HOOKS: _Names = {_HOOKS: "unregister_kv_caches restore_kv_caches"}  # from 0.33


def check_release() -> None:
    """Refuses a vLLM that lacks something kvd relies on, and warns of one that is untested."""
    import vllm

    _features.cache_clear()
    supported = f"{RELEASES[0]} to {RELEASES[-1]}"
    missing = [name for ways in _ONE_OF_EACH for name in min(map(_missing, ways), key=len)]
    if missing:
        raise Unsupported(
            f"kvd relies on {', '.join(missing)}, which vLLM {vllm.__version__} or its torch "
            f"lacks. This kvd supports vLLM {supported}: {UPGRADE}, or upgrade kvd"
        )
    if ".".join(vllm.__version__.split(".")[:2]) not in RELEASES:
        log.warning("kvd was tested with vLLM %s, not with this %s", supported, vllm.__version__)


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
    return _by_manager(group) if _features().group_managers else _by_spec(group)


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
    if _features().group_managers:
        return group.kv_cache_specs[layer]
    return _specs_by_layer(group).get(layer, group.kv_cache_spec)


def has_plain_pages(spec: Any) -> bool:
    """Whether a page holds the KV, or the state, of its own tokens and nothing else."""
    return type(spec).__name__ in _PLAIN_PAGES


def blocks_of_longest_request(config: Any, group: Any) -> int:
    if _features().group_managers:
        return int(group.max_allocated_blocks_per_request(config))
    spec = _by_spec(group).specs[0]
    return int(spec.max_memory_usage_bytes(config) // spec.page_size_bytes)


def attends_both_ways(config: Any, specs: list[Any]) -> bool:
    """Whether a prompt's KV depends on later tokens. From 0.35 only a worker's layers show it."""
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention

    layers = config.compilation_config.static_forward_context.values()
    by_layer = any(isinstance(layer, PrefillPrefixLMAttention) for layer in layers)
    return by_layer or any(getattr(spec, "non_causal", False) for spec in specs)


# Hashes


def hash_tokens(config: Any, cache_config: Any) -> int:
    """The tokens from one of a request's hashes to the next."""
    _, tokens = _hashing().resolve_kv_cache_block_sizes(cache_config, config)
    return int(tokens)


def hash_lookahead(config: Any) -> int:
    """How many tokens after its block a hash covers too."""
    return int(config.num_hash_lookahead_tokens) if _features().hash_lookahead else 0


def drops_last_block(config: Any) -> bool:
    """Whether a drafter's KV depends on a token that its block's hash does not cover."""
    drafter = config.speculative_config
    if not drafter or hash_lookahead(config) or not _features().block_drop:
        return False
    return bool(drafter.use_eagle_block_drop())


def extra_keys(request: Any, start: int, stop: int, first_media: int = 0) -> tuple[Any, int]:
    """What is hashed beside these tokens, and the number of the next image to consider."""
    keys, next_media = _hashing().generate_block_hash_extra_keys(request, start, stop, first_media)
    return keys, next_media


def event_extra_keys(keys: list[Any]) -> Any:
    return _hashing().to_event_extra_keys(keys)


def event_hash(block_hash: bytes) -> Any:
    return _hashing().maybe_convert_block_hash(block_hash)


def _hashing() -> Any:
    return importlib.import_module(_HASHING)


# Requests and the scheduler


def may_load(request: Any) -> bool:
    if _features().skips_external_kv:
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


def hit_source(tier: str) -> Any:
    """vLLM asks for it from 0.32."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    return CacheHitSource("p2p" if tier == "peer" else tier)


def multi_connector_config() -> Any:
    """The engine's own `KVTransferConfig` if a MultiConnector is making this connector, else None.

    A MultiConnector gives its children only copies.
    """
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_qualname == "MultiConnector.__init__":
            return frame.f_locals["vllm_config"].kv_transfer_config
        frame = frame.f_back
    return None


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
    return not _missing(_SLEEP_HOOKS)


def swap_storages(first: Any, second: Any) -> None:
    """Every view of a storage follows it, which no public call of torch's achieves."""
    first._swap_data_ptr_(second)


# Probing


class _Features(NamedTuple):
    group_managers: bool
    block_drop: bool
    hash_lookahead: bool
    skips_external_kv: bool


@functools.cache
def _features() -> _Features:
    return _Features(
        group_managers=not _missing(_GROUP_MANAGERS),
        block_drop=not _missing(_BLOCK_DROP),
        hash_lookahead=not _missing(_HASH_LOOKAHEAD),
        skips_external_kv=not _missing(_SKIPS_EXTERNAL_KV),
    )


def _missing(wanted: _Names) -> list[str]:
    return [f"{owner}.{name}" for owner, names in wanted.items() for name in names.split() if not _has(owner, name)]


def _has(owner: str, name: str) -> bool:
    module, _, class_name = owner.partition(":")
    try:
        found = importlib.import_module(module)
        found = getattr(found, class_name) if class_name else found
    except (ImportError, AttributeError):
        return False
    # Instance attributes show only among the names that the constructor uses.
    code = getattr(getattr(found, "__init__", None), "__code__", None)
    return hasattr(found, name) or (code is not None and name in code.co_names + code.co_varnames)
