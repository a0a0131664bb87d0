"""Everything beside the weights that changes a page's bytes or its key.

SGLang's hashes cover the tokens, the cache salt, the adapter's id and the content of each image.
"""

import inspect
import os
import re
from importlib import metadata
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.arg_groups.arg_utils import namespace_of

from ..engine import sampling
from ..engine.identity import portable
from ..engine.spmd.place import Place
from . import pool as pools

_MOST_CONFIG_FIELDS = 150
# These change what is computed, or may be approximations.
_SETTINGS = re.compile(
    r"dtype|quantization|kv_cache_dtype|model_impl|modelopt_quant|rl_quant_profile|device"
    r"|training_free_loop|inkling2_loop_.*|.*_swa_bounded_replay|enable_mis|prefill_kv_.*"
    r"|enable_quant_communications|.*(w4a4|_precision|_dispatch_type|_output_dtype).*"
    r"|kt_(method|num_gpu_experts|max_deferred_experts_per_token)"
    r"|mm_process_config|image_processor_backend|enable_token_space_processor"
    r"|enable_precise_embedding_interpolation|experts_shared_outer_loras"
)
# These change only rounding, so `compat_id` leaves them out.
_KERNELS = re.compile(
    r"((prefill|decode|mm)_)?attention_backend|(.*_gemm(_runner)?|moe_runner|moe_a2a)_backend"
    r"|enable_tf32_matmul|enable_deterministic_inference|rl_on_policy_target"
)
_VARIABLES = re.compile(r"SGLANG_.*(FP4|FP8|INT8|QUANT|ROPE|PIXELS|SKIP_SOFTMAX|SIMULATE).*")
_RELEASED_CODE = ("sglang.", "torch.", "transformers.", "timm.")


def fields_of(runner: Any, pool: Any, place: Place, compat_id: str | None) -> dict[str, Any]:
    model = runner.model_config
    config = portable(model.hf_config.to_dict())
    fields: dict[str, Any] = {"config": config}
    if len(config) <= _MOST_CONFIG_FIELDS:
        fields = {f"config.{name}"[:128]: value for name, value in config.items()}
    if compat_id is None:
        fields |= _settings(_KERNELS)
        fields |= {name: metadata.version(name) for name in ("sglang", "transformers")}
    else:
        fields["compat_id"] = compat_id
    variables = {name: value for name, value in os.environ.items() if _VARIABLES.fullmatch(name)}
    return (
        fields
        | _settings(_SETTINGS)
        | {
            "engine": "sglang",
            "implementation": [type(runner.model).__name__, _digest_of_own_code(runner.model)],
            "dtype": str(model.dtype),
            # LongRoPE picks its factors by the longest request that the engine allows.
            "context_length": model.context_len if "long_factor" in repr(config) else None,
            "page_size": pool.page_size,
            "page_format": pools.format_of(pool),
            "attn_tp_size": context.get_parallel().attn_tp_size,
            "nodes": place.daemons,
            "environment": variables,
        }
    )


def _settings(pattern: re.Pattern[str]) -> dict[str, Any]:
    """As SGLang has resolved them, less those that are unset."""
    values = {}
    for name, path in namespace_of(type(context.get_server_args())).items():
        if pattern.fullmatch(name):
            top, *groups = path.split(".")
            group = context.get_context().config_bag(top)
            for inner in groups:
                group = getattr(group, inner)
            values[name] = getattr(group, name)
    return {name: value for name, value in values.items() if value}


def _digest_of_own_code(model: Any) -> str:
    """A model's remote code or a user's package can change while every version stays the same."""
    kinds = {type(module) for module in model.modules()}
    own = {
        inspect.getfile(kind) for kind in kinds if not kind.__module__.startswith(_RELEASED_CODE)
    }
    return sampling.combine(sorted(sampling.digest_each([*map(Path, own)]).values()))
