"""Tiny models with random weights, whose greedy output changes when their KV is wrong."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = {
    "num_hidden_layers": 4,
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 2.0,
    "original_max_position_embeddings": 2048,
}
KINDS = {
    "llama": ("llama", {}),
    "one head": ("llama", {"num_key_value_heads": 1}),
    "window": ("gemma2", {"sliding_window": 128, "head_dim": 64, "query_pre_attn_scalar": 64}),
    "gemma3": ("gemma3_text", {"sliding_window": 128, "head_dim": 64, "sliding_window_pattern": 2}),
    "mla": (
        "deepseek_v2",
        {
            "kv_lora_rank": 512,
            "q_lora_rank": None,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 4,
            "moe_layer_freq": 1,
            "num_key_value_heads": 4,
            "rope_parameters": YARN,
        },
    ),
    "chunks": (
        "llama4_text",
        {
            "attention_chunk_size": 128,
            "head_dim": 64,
            "intermediate_size_mlp": 256,
            "moe_layers": [],
            "interleave_moe_layer_step": 5,
        },
    ),
    "deltanet": (
        "qwen3_next",
        {
            "head_dim": 64,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 64,
            "linear_value_head_dim": 64,
            "num_experts": 2,
            "num_experts_per_tok": 1,
            "moe_intermediate_size": 64,
            "shared_expert_intermediate_size": 64,
        },
    ),
    "experts": ("mixtral", {"num_local_experts": 4}),
    "qwen": ("qwen3", {"head_dim": 64}),
    "mamba": (
        "granitemoehybrid",
        {
            "mamba_n_heads": 8,
            "mamba_d_head": 64,
            "mamba_d_state": 16,
            "num_local_experts": 0,
            "attention_multiplier": 0.125,
            "layer_types": ["mamba", "attention"] * 2,
            "shared_intermediate_size": 256,
        },
    ),
}


def make(kind, directory, seed=0):
    model_type, fields = KINDS[kind]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | fields))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-5)  # so that the state remembers
        elif kind == "window" and "embed_tokens" in name:
            weight.data *= 0.1  # or the model repeats its last token
    model.save_pretrained(directory)
    return str(directory)


def make_drafter(method, directory):
    """Only a config, for the "seeded" load format. MTP's is that of the model itself too."""
    fields = {
        "eagle": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        "draft_model": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
        "mtp": {
            "model_type": "qwen2",
            "architectures": ["MiMoForCausalLM"],
            "num_nextn_predict_layers": 1,
        },
        "dflash": {
            "model_type": "qwen3",
            "architectures": ["DFlashDraftModel"],
            "head_dim": 64,
            "dflash_config": {"mask_token_id": 3, "target_layer_ids": [1]},
        },
    }[method]
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(COMMON | {"num_hidden_layers": 1} | fields))
    return str(directory)


def make_adapter(directory, seed, targets="k"):
    """Of the "llama" model. It changes the keys, and so the KV."""
    torch.manual_seed(seed)
    directory.mkdir(exist_ok=True)
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.{name}_proj.lora_{half}.weight": 0.2
        * torch.randn(shape)
        for layer in range(4)
        for name in targets
        for half, shape in [("A", (8, 256)), ("B", (256 if name == "q" else 128, 8))]
    }
    save_file(weights, directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(
        json.dumps(
            {
                "peft_type": "LORA",
                "r": 8,
                "lora_alpha": 8,
                "target_modules": [f"{name}_proj" for name in targets],
            }
        )
    )
    return str(directory)
