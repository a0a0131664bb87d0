"""vLLM's settings that change KV but that nothing else in the namespace shows, with their defaults.

One enters the namespace only when it is not at its default, so listing a new one costs no hits.
A setting that only reorders floating-point sums, as the choice of a kernel does, is not listed.
`tests/engine/test_settings_audit.py` fails on any setting of vLLM's that nobody has judged.

A name with a dot is a path in vLLM's config, and any other an environment variable.
"""

from collections.abc import Mapping
from typing import Any

from vllm import envs

Defaults = Mapping[str, Any]

# What a page's bytes mean.
OF_PAGES: Defaults = {
    "attention_config.indexer_kv_dtype": "auto",
    "attention_config.use_non_causal": False,
    "cache_config.replayssm_buffer_len": 16,
    "cache_config.use_kda_recoverssm": False,
    "cache_config.use_replayssm": False,
    "speculative_config.speculator_options": None,
    "VLLM_HUMMING_ONLINE_QUANT_CONFIG": None,
    "VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "",
}

# How precisely the same model is computed. `compat_id` overrides these.
OF_PRECISION: Defaults = {
    ".additional_config": {},
    "attention_config.disable_flashinfer_q_quantization": False,
    "attention_config.indexer_logits_dtype": "auto",
    "attention_config.use_prefill_query_quantization": False,
    "cache_config.swa_bounded_replay": True,
    "mamba_config.enable_stochastic_rounding": False,
    "VLLM_B12X_MOE_FP4_FORCE_A16": False,
    "VLLM_BATCH_INVARIANT": False,
    "VLLM_CPU_INT4_W4A8": True,
    "VLLM_DEEPEPLL_NVFP4_DISPATCH": False,
    "VLLM_FLASHINFER_MOE_A2A_LOW_PRECISION_COMBINE": False,
    "VLLM_FLOAT32_MATMUL_PRECISION": "highest",
    "VLLM_HUMMING_INPUT_QUANT_CONFIG": None,
    "VLLM_HUMMING_USE_F16_ACCUM": False,
    "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": False,
    "VLLM_MARLIN_INPUT_DTYPE": None,
    "VLLM_STRICT_QUANT_SCHEME": False,
    "VLLM_USE_DEEP_GEMM_E8M0": True,
}

OF_MEDIA: Defaults = {
    "model_config.multimodal_config.media_io_kwargs": {},
    "model_config.multimodal_config.mm_encoder_attn_dtype": None,
    "model_config.multimodal_config.video_pruning_method": "evs",
    "VLLM_VIDEO_LOADER_BACKEND": "opencv",
}

OF_ADAPTERS: Defaults = {
    "lora_config.enable_embedding_modules": False,
    "lora_config.enable_mixed_moe_lora_format": False,
    "lora_config.enable_moe_shared_loras": False,
    "lora_config.enable_tower_connector_lora": False,
}


def changed(config: Any, defaults: Defaults) -> dict[str, Any]:
    """The settings that this release has, and that are not at their default."""
    values = {name: _value(config, name, default) for name, default in defaults.items()}
    return {
        name.rpartition(".")[2]: value for name, value in values.items() if value != defaults[name]
    }


def _value(config: Any, name: str, default: Any) -> Any:
    *path, last = name.split(".")
    owner = config if path else envs
    for part in path:
        if part:  # A name that starts with a dot lies in the config itself.
            owner = getattr(owner, part)
    return getattr(owner, last, default)
