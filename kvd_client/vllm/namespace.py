"""Everything that changes a block's bytes or its key. vLLM's hashes carry no model identity.

A namespace's name is the digest of named fields. Stored entries must keep their names, so a field
that was not in kvd 0.1 is left out wherever it says nothing. Where a name has changed although the
former one was right, the engine looks prompts up under both.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import vllm
from vllm.platforms import current_platform

from ..engine import files, sampling
from ..engine.attachments import Shard
from ..engine.identity import Fields, digest_of, name_of, portable, shorten, text_of
from . import compat, drafters, hub, media, parallel, settings, weights
from .log import log
from .options import Options
from .placement import Placement
from .weights import Weights

_MOST_CONFIG_FIELDS = 200
_CHANGED = "{} changed while it started, so kvd cannot tell what it loaded; restart it"
_FORMER_VLLM = "0.33."  # the only release that kvd 0.1 supported
# Backends that write a page with the same kernel, or to the same format.
_PAGE_FAMILIES = {
    **dict.fromkeys(["FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"], "keys and values"),
    **dict.fromkeys(["CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA"], "latents"),
    **dict.fromkeys(["TOKENSPEED_MLA", "TRITON_MLA"], "latents"),
}


@dataclass(frozen=True)
class Identity:
    at_start: Fields
    without_weights: Fields
    # It is good for requests without media, while the weights are those of the start.
    former_name: str | None = None
    # Why the weights are unknown. If they are, `at_start` has a random name for them.
    doubt: str | None = None
    has_random_hashes: bool = False

    def with_weights(self, name: str) -> Fields:
        return self.without_weights | shorten({"weights": name})


def identity_of(config: Any, placement: Placement, options: Options, model: Any = None) -> Identity:
    """Every rank must call this at once. `model` is the worker's torch module."""
    target, draft, doubt = _agreed_weights(config, options.weights_id)
    shards = placement.whole
    spelt = _fields_as_spelt(config, shards)
    omitted = _fields_that_were_omitted(config, shards, model)
    fields = _canonical(spelt) | omitted | _media_fields(config)
    if placement.parts:
        fields["parts_on_nodes"] = (
            f"{len(placement.parts)} ({digest_of(text_of(placement.parts))[:32]})"
        )
    if options.compat_id is not None:
        fields = _declared_compatible(fields, shards, options.compat_id)
    drafter = _drafter(config)
    at_start = shorten(fields | _weights_fields(target.name, draft.name, drafter))
    log.debug("kvd's namespace is made of %s", fields)

    former_name = None
    may_have_former_name = vllm.__version__.startswith(_FORMER_VLLM) and not omitted
    if may_have_former_name and not placement.parts and target.former_name and draft.former_name:
        former_weights = _weights_fields(target.former_name, draft.former_name, drafter)
        former_name = name_of(shorten(spelt | _page_fields(placement.former) | former_weights))
    return Identity(
        at_start,
        without_weights=shorten(fields | _weights_fields("", "", drafter)),
        former_name=None if former_name == name_of(at_start) else former_name,
        doubt=doubt,
        has_random_hashes=_has_random_hashes(config),
    )


# Weights


class _AgreedWeights(NamedTuple):
    target: Weights
    draft: Weights
    doubt: str | None


def _agreed_weights(config: Any, weights_id: str | None) -> _AgreedWeights:
    """If any rank doubts what it has loaded, all ranks take one random name for the weights."""
    doubt: str | None
    try:
        target, draft = _weights_of(config, weights_id)
    except weights.UNREADABLE as error:  # vLLM has just read the same files.
        doubt = _CHANGED.format(f"{config.model_config.model} ({error})")
    else:
        paths = [*target.depends_on, *draft.depends_on]
        changed = files.first_changed(paths, compat.started_ns(config))
        doubt = _CHANGED.format(changed) if changed else target.doubt or draft.doubt
    doubts = [of_rank for of_rank in parallel.gather_all(config, doubt) if of_rank]
    if not doubts:
        return _AgreedWeights(_of_all_ranks(config, target), _of_all_ranks(config, draft), None)
    random_names = parallel.gather_all(config, f"private {os.urandom(16).hex()}")
    private = Weights(random_names[0], None)
    return _AgreedWeights(private, private, doubts[0])


def _of_all_ranks(config: Any, ours: Weights) -> Weights:
    """Nodes may have different files under one path, such as only those of their own layers."""
    names = parallel.gather_all(config, (ours.name, ours.former_name))
    if len(set(names)) == 1:
        return ours
    distinct = [name for name, _ in names]
    return Weights(distinct[0] if len(set(distinct)) == 1 else digest_of(text_of(distinct)), None)


def _weights_of(config: Any, weights_id: str | None) -> tuple[Weights, Weights]:
    """The model's and the drafter's, which are the same if there is no drafter."""
    has_same_files = len(set(parallel.gather_all(config, files.file_system()))) == 1
    if weights_id:
        return Weights(weights_id, weights_id), Weights(weights_id, weights_id)
    digester = _SharedDigester(config) if has_same_files else sampling.digest_each
    target = weights.describe(config.model_config, config.load_config, digester)
    if not drafters.keeps_kv(config):
        return target, target
    drafter = config.speculative_config
    load_config = drafter.draft_load_config or config.load_config
    return target, weights.describe(drafter.draft_model_config, load_config, digester)


class _SharedDigester:
    """The ranks divide the files among them, so that an engine reads each once."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._digests: dict[Path, bytes] = {}

    def __call__(self, paths: list[Path]) -> dict[Path, bytes]:
        rank, ranks = parallel.position(self._config)
        unread = [path for path in paths if path not in self._digests]
        try:
            ours = sampling.digest_each(unread[rank::ranks])
        except weights.UNREADABLE:
            ours = {}  # The other ranks are waiting. The missing digest then raises in them all.
        for digests in parallel.gather_all(self._config, ours):
            self._digests |= digests
        return self._digests


def _drafter(config: Any) -> list[Any] | None:
    if not drafters.keeps_kv(config):
        return None
    draft = config.speculative_config.draft_model_config
    described = [
        config.speculative_config.method,
        portable(draft.hf_config.to_dict()),
        draft.quantization,
    ]
    # The last pipeline stage builds the drafter, and adds to its config.
    return parallel.gather(config, "pp", described)[-1]


def _weights_fields(target: str, draft: str, drafter: list[Any] | None) -> dict[str, Any]:
    if drafter is None:
        return {"weights": target}
    method, *rest = drafter
    return {"weights": target, "drafter": [method, draft, *rest]}


# Everything else


def _fields_as_spelt(config: Any, shards: list[Shard]) -> dict[str, Any]:
    model = config.model_config
    cache = config.cache_config
    multimodal = model.multimodal_config
    model_config = portable(model.hf_config.to_dict())
    by_field = len(model_config) <= _MOST_CONFIG_FIELDS
    fields = {}
    if by_field:
        fields = {f"config.{name}"[:128]: value for name, value in model_config.items()}
    if drafters.keeps_kv(config):
        fields["drafter_lookahead"] = config.num_prefill_lookahead_tokens
    lookahead = compat.hash_lookahead(config)
    if lookahead:
        fields["hash_lookahead"] = lookahead
    state_layout = None
    if model.is_hybrid or model.is_attention_free:
        state_layout = os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT")
    processing = None
    if multimodal:
        processing = [multimodal.mm_processor_kwargs, multimodal.video_pruning_rate]
    return (
        fields
        | _page_fields(shards)
        | {
            "config": None if by_field else model_config,
            "implementation": [
                model.architecture,
                model.model_impl,
                model.model_class_overrides,
                model.code_revision,
            ],
            # LongRoPE picks its factors by the longest request that the engine allows.
            "max_model_len": model.max_model_len if "long_factor" in repr(model_config) else None,
            "disable_sliding_window": model.disable_sliding_window,
            "multimodal": processing,
            "dtype": str(model.dtype),
            "quantization": [model.quantization, model.quantization_config],
            "vllm": vllm.__version__,
            "attention_backend": _backends(config),
            "kv_cache_dtype": cache.cache_dtype,
            "prefix_match_unit": cache.prefix_match_unit,
            "VLLM_SSM_CONV_STATE_LAYOUT": state_layout,
            "prefix_caching_hash_algo": cache.prefix_caching_hash_algo,
            "PYTHONHASHSEED": _hash_seed(config),
        }
    )


def _page_fields(shards: list[Shard]) -> dict[str, Any]:
    return {
        "block_size": [shard.loads[0].block_tokens for shard in shards],
        "kv_cache_layout_and_parallel_sizes": [
            [segment.encoding for segment in shard.segments] for shard in shards
        ],
        "layers": [[segment.layers for segment in shard.segments] for shard in shards],
    }


def _fields_that_were_omitted(config: Any, shards: list[Shard], model: Any) -> dict[str, Any]:
    """With any of these, the former name could stand for other KV."""
    fields = settings.changed(config, settings.OF_PAGES)
    precision = settings.changed(config, settings.OF_PRECISION)
    if precision:
        fields["precision"] = precision
    encodings = text_of([config.cache_config.cache_dtype, fields, _formats(shards)])
    # Each GPU generation arranges the scales for its own kernels.
    if "fp4" in encodings.lower() and current_platform.is_cuda():
        fields["fp4_page_format"] = f"of compute capability {torch.cuda.get_device_capability()[0]}"
    if config.model_config.using_transformers_backend and config.model_config.trust_remote_code:
        directory = hub.directory_of(config.model_config.model, config.model_config.revision)
        code = [path for path in files.visible(directory, "*.py") if not hub.is_as_downloaded(path)]
        if code:
            fields["remote_code"] = sampling.combine(sampling.digest_each(code).values())
    has_long_rope = "long_factor" in repr(config.model_config.hf_config)
    if has_long_rope and config.model_config.original_max_model_len == -1:
        fields["max_model_len_is_fitted"] = True  # after LongRoPE has chosen by the full length
    if drafters.keeps_kv(config):
        draft_ranks = config.speculative_config.draft_tensor_parallel_size
        if draft_ranks not in (None, parallel.size(config, "tp")):
            fields["draft_tensor_parallel_size"] = draft_ranks  # Each rank has all of its heads.
    for switches in parallel.gather(config, "pp", compat.hidden_switches(config, model)):
        fields |= switches
    return fields


def _formats(shards: list[Shard]) -> list[list[str]]:
    return [[segment.format for segment in shard.segments] for shard in shards]


def _media_fields(config: Any) -> dict[str, Any]:
    if not media.takes_media(config):
        return {}
    return {"media_processing": media.describe(config), "transformers": media.processor_release()}


def _canonical(fields: dict[str, Any]) -> dict[str, Any]:
    """Gives one spelling to values that mean the same."""
    dtype = fields["kv_cache_dtype"]
    encodings = text_of(fields["kv_cache_layout_and_parallel_sizes"])
    return fields | {
        # A development build keeps its whole version.
        "vllm": re.sub(r"^(\d+\.\d+)\.\d+(\.post\d+)?(\+\w+)?$", r"\1.0", fields["vllm"]),
        "kv_cache_dtype": "fp8" if dtype == "fp8_e4m3" else dtype,
        "kv_cache_layout_and_parallel_sizes": encodings.replace("'fp8_e4m3'", "'fp8'"),
    }


def _declared_compatible(
    fields: dict[str, Any], shards: list[Shard], compat_id: str
) -> dict[str, Any]:
    """Drops what changes only rounding, and describes pages in terms that all releases have."""
    kept = {
        name: value
        for name, value in fields.items()
        if name not in ("vllm", "transformers", "precision")
    }
    formats = text_of(_formats(shards))
    return kept | {
        "compat_id": compat_id,
        "attention_backend": sorted(
            {_PAGE_FAMILIES.get(name, name) for name in fields["attention_backend"]}
        ),
        "kv_cache_layout_and_parallel_sizes": formats.replace("'fp8_e4m3'", "'fp8'"),
    }


def _has_random_hashes(config: Any) -> bool:
    return (
        "PYTHONHASHSEED" not in os.environ
        and "xxhash" in config.cache_config.prefix_caching_hash_algo
    )


def _hash_seed(config: Any) -> str:
    instance_id = parallel.gather_all(config, config.instance_id)[0]  # Each node makes its own.
    if _has_random_hashes(config):
        return f"unset, so random in {instance_id}"
    seed = os.environ.get("PYTHONHASHSEED")
    return "unset" if seed is None else f"set ({digest_of(seed)[:16]})"  # it may be a secret


def _backends(config: Any) -> list[str]:
    """The CPU backend packs a page differently for each instruction set."""
    ours = {
        f"{layer.get_attn_backend().get_name()} {getattr(layer, 'isa', '')}".strip()
        for layer in config.compilation_config.static_forward_context.values()
        if hasattr(layer, "get_attn_backend")
    }
    return sorted(set().union(*parallel.gather(config, "pp", ours)))
