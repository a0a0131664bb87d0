"""Every private name of vLLM's that kvd uses, and every difference between vLLM's releases.

The rest of the connector uses only what all supported releases have in common, and asks this
module for the rest. Two rules hold here:

- Choose by what the installed vLLM has, never by its version number. Forks and nightly builds
  carry any number.
- Never fall back in silence. Where releases do a thing in several ways, `check_release` insists
  that one of them is complete. Otherwise a renamed attribute could turn a sliding window into full
  attention, and kvd would store blocks that hold no KV.

vLLM is imported only inside functions, so that a release that lacks a module gets kvd's message.
`compat.release` checks what the installed vLLM has, `compat.caches` reads its cache groups, and
`compat.engine` reaches into a running engine.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ...engine.trace import Tier
from ...errors import Unsupported
from .release import HASHING, HINTS, RELEASES, UPGRADE, check_release, features

__all__ = ["RELEASES", "UPGRADE", "check_release"]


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


def first_parent() -> bytes:
    """What a prompt's first hash builds on. vLLM sets it only after it has made its scheduler."""
    return bytes(_hashing().NONE_HASH)


def last_hash(config: Any, tokens_a_hash: int, prompt: list[int], cache_salt: str) -> bytes:
    """As vLLM itself computes it for a request."""
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.request import Request

    function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
    lookahead = [hash_lookahead(config)] if features().hash_lookahead else []
    hasher = _hashing().get_request_block_hasher(tokens_a_hash, function, *lookahead)
    parameters = SamplingParams(max_tokens=1)
    request = Request("kvd", prompt, parameters, None, cache_salt=cache_salt, block_hasher=hasher)
    return bytes(request.block_hashes[-1])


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


class RetentionHints(NamedTuple):
    message_id: str
    releases: list[str]  # lease ids
    retains: dict[str, float]  # seconds, by lease id


def retention_hints(request: Any) -> RetentionHints | None:
    if not features().retention_hints or request.kv_hints is None:
        return None
    releases, retains = importlib.import_module(HINTS).parse_cpu_actions(request.kv_hints)
    return RetentionHints(request.kv_hints.message_id, releases, retains)


def may_load(request: Any) -> bool:
    if features().skips_external_kv:
        return not request.skip_reading_external_kv
    return not request.skip_reading_prefix_cache


def skips_idle_forward_passes(config: Any) -> bool:
    """Whether a step with no tokens leaves other engines waiting, under external_launcher.

    Up to 0.33, only the first of vLLM's two model runners runs a dummy batch then.
    """
    return features().choice_of_runner and bool(config.use_v2_model_runner)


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

    other_names = {Tier.PEER: "p2p", Tier.SHARED: "external_unspecified"}
    return CacheHitSource(other_names.get(tier, tier.value))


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
