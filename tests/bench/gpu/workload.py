"""The model's shape and the size of each measurement, for a GPU and for a trial on the CPU."""

import random
from dataclasses import dataclass

KEYS_AND_VALUES = 2


@dataclass(frozen=True)
class Workload:
    name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    vocabulary: int
    dtype: str
    cache_tokens: int  # in vLLM's own KV cache
    pool_tokens: int  # in each contender's host memory
    # Multiples of every contender's block or chunk, so that all of them load the same tokens.
    prefix_lengths: tuple[int, ...]
    document_tokens: int
    prefill_batch: int
    decode_batch: int
    output_tokens: int
    seconds_between_hits: float

    @property
    def token_bytes(self):
        element_bytes = {"bfloat16": 2, "float32": 4}[self.dtype]
        head_bytes = self.hidden_size // self.heads * element_bytes
        return self.layers * KEYS_AND_VALUES * self.kv_heads * head_bytes

    @property
    def pool_bytes(self):
        return self.pool_tokens * self.token_bytes

    @property
    def max_model_len(self):
        return max(self.prefix_lengths) + 256

    def model_config(self):
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.max_model_len,
            "rope_theta": 500_000.0,
            "rms_norm_eps": 1e-5,
        }

    def prompt(self, seed, length):
        """Every contender gets the same tokens for a seed."""
        return random.Random(f"{seed} {length}").choices(range(10, self.vocabulary), k=length)


LLAMA_3_8B = Workload(
    name="Llama 3 8B's shape",
    layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    heads=32,
    kv_heads=8,
    vocabulary=128_256,
    dtype="bfloat16",
    cache_tokens=48 << 10,
    pool_tokens=128 << 10,
    prefix_lengths=(1024, 4096, 16384),
    document_tokens=4096,
    prefill_batch=8,
    decode_batch=64,
    output_tokens=128,
    seconds_between_hits=0.05,
)

TINY = Workload(
    name="a tiny Llama",
    layers=4,
    hidden_size=256,
    intermediate_size=256,
    heads=4,
    kv_heads=2,
    vocabulary=1024,
    dtype="float32",
    cache_tokens=3 << 10,
    pool_tokens=16 << 10,
    prefix_lengths=(256, 768),
    document_tokens=512,
    prefill_batch=2,
    decode_batch=2,
    output_tokens=32,
    seconds_between_hits=0.05,
)
