"""Everything that changes a block's bytes or its key. vLLM's hashes carry no model identity."""

import hashlib
import json
import os
from typing import Any

import vllm

from . import compat, parallel, weights
from .log import log

_NOT_IDENTITY = {"_name_or_path", "name_or_path", "_commit_hash", "transformers_version"}
_LONGEST_VALUE = 48
_MOST_CONFIG_FIELDS = 200


def identity_of(config: Any, shares: list[parallel.Share], weights_id: str | None) -> dict[str, str]:
    """Each field as a short text, or else as its digest."""
    fields = {name: _text(value) for name, value in _fields(config, shares, weights_id).items()}
    log.debug("kvd's namespace is made of %s", fields)
    if fields["PYTHONHASHSEED"] == "unset" and "xxhash" in fields["prefix_caching_hash_algo"]:
        log.warning("with this prefix_caching_hash_algo each engine draws its own seed; set PYTHONHASHSEED to share")
        fields["PYTHONHASHSEED"] = f"unset, so random in {config.instance_id}"
    return {name: text if len(text) <= _LONGEST_VALUE else _digest(text)[:32] for name, text in fields.items()}


def name_of(identity: dict[str, str]) -> str:
    return _digest(_text(identity))


def _fields(config: Any, shares: list[parallel.Share], weights_id: str | None) -> dict[str, Any]:
    model, cache, drafter = config.model_config, config.cache_config, config.speculative_config
    model_config, multimodal = _portable(model.hf_config.to_dict()), model.multimodal_config
    by_field = len(model_config) <= _MOST_CONFIG_FIELDS
    fields = {f"config.{name}"[:128]: each for name, each in model_config.items()} if by_field else {}
    if drafter and drafter.method != "ngram":  # which keeps no KV
        draft = drafter.draft_model_config
        draft_weights = weights_id or weights.identify(draft, config.load_config)
        described = _text([drafter.method, draft_weights, _portable(draft.hf_config.to_dict()), draft.quantization])
        fields["drafter"] = parallel.gather(config, "pp", described)[
            -1
        ]  # the last stage builds it, and adds to its config
        fields["drafter_lookahead"] = config.num_prefill_lookahead_tokens
    if lookahead := compat.hash_lookahead(config):
        fields["hash_lookahead"] = lookahead
    seed = os.environ.get("PYTHONHASHSEED")
    return fields | {
        "config": None if by_field else model_config,
        "weights": weights_id or weights.identify(model, config.load_config),
        "implementation": [model.architecture, model.model_impl, model.model_class_overrides, model.code_revision],
        # LongRoPE picks its factors by the longest request that the engine allows.
        "max_model_len": model.max_model_len if "long_factor" in repr(model_config) else None,
        "disable_sliding_window": model.disable_sliding_window,
        "multimodal": multimodal and [multimodal.mm_processor_kwargs, multimodal.video_pruning_rate],
        "dtype": str(model.dtype),
        "quantization": [model.quantization, model.quantization_config],
        "vllm": vllm.__version__,
        "attention_backend": _backends(config),
        "kv_cache_dtype": cache.cache_dtype,
        "block_size": [share.loads[0].block_tokens for share in shares],
        "prefix_match_unit": cache.prefix_match_unit,
        "kv_cache_layout_and_parallel_sizes": [[encoding for encoding, _ in share.segments] for share in shares],
        "layers": [[layers for _, layers in share.segments] for share in shares],
        "VLLM_SSM_CONV_STATE_LAYOUT": os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT")
        if model.is_hybrid or model.is_attention_free
        else None,
        "prefix_caching_hash_algo": cache.prefix_caching_hash_algo,
        "PYTHONHASHSEED": "unset" if seed is None else f"set ({_digest(seed)[:16]})",  # it may be a secret
    }


def _backends(config: Any) -> list[str]:
    """The CPU backend packs a page differently for each instruction set."""
    layers = [
        each for each in config.compilation_config.static_forward_context.values() if hasattr(each, "get_attn_backend")
    ]
    ours = {f"{each.get_attn_backend().get_name()} {getattr(each, 'isa', '')}".strip() for each in layers}
    return sorted(set().union(*parallel.gather(config, "pp", ours)))


def _portable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _portable(each) for key, each in value.items() if key not in _NOT_IDENTITY}
    return value


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=repr)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
