"""Made-up models with vLLM's real cache specs. Each KV byte follows from tokens, layer and head.

Before each forward pass a rank checks all the KV that a real model would read, so any wrong byte
that reaches a request is caught.
"""

import itertools

import numpy as np
import torch
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import KVQuantMode, MambaSpec, MLAAttentionSpec, SparseCacheRole

from . import releases

BLOCK = 16
HEADS = 2
_seeds = itertools.count(1000)


def tokens(seed, count):
    return np.random.default_rng(seed).integers(1, 1000, count).tolist()


def fresh(count):
    return tokens(next(_seeds), count)


def digests(sequence):
    return list(
        itertools.accumulate(sequence, lambda state, token: hash((state, token)), initial=0)
    )[1:]


def continuation(prompt, count):
    sequence = list(prompt)
    for _ in range(count):
        sequence.append(1 + digests(sequence)[-1] % 999)
    return sequence[len(prompt) :]


def layers_of(kind, tp=1):
    """Each layer, as one of `tp` ranks has it."""
    name, _, number = kind.partition(" ")
    shape = {
        "block_size": BLOCK,
        "num_kv_heads": max(1, HEADS // tp),
        "head_size": 1,
        "dtype": torch.float32,
    }
    bytewise = shape | {"head_size": 4, "dtype": torch.uint8}
    latent = {"block_size": BLOCK, "num_kv_heads": 1, "max_tp_shards": 1}
    full = releases.full(**shape)
    mla = releases.mla(**latent, head_size=6, dtype=torch.float32)
    indexer = releases.mla(
        **latent, head_size=8, dtype=torch.uint8, cache_role=SparseCacheRole.INDEXER
    )
    state = releases.state(
        speculative_blocks=int(number or 0),
        block_size=BLOCK,
        shapes=((8 // tp,), (16 // tp,)),
        dtypes=(torch.float32, torch.float32),
        page_size_padded=full.spec.page_size_bytes,
        mamba_type=MambaAttentionBackendEnum.GDN_ATTN,
    )
    layers = {
        "full": [full] * 2,
        "padded": [releases.full(**shape, page_size_padded=full.spec.page_size_bytes + 64)] * 2,
        "fp8": [releases.full(**bytewise, kv_quant_mode=KVQuantMode.FP8_PER_TENSOR)] * 2,
        "nvfp4": [releases.full(**bytewise, kv_quant_mode=KVQuantMode.NVFP4)] * 2,
        "window": [releases.window(int(number or 32), **shape), full] * 2,
        "uneven": [releases.window(32, **shape), releases.full(**shape | {"head_size": 2})] * 2,
        "indexer": [mla, indexer] * 2,
        "mixed": [mla, mla, mla, full],
        "deltanet": [state] * 3 + [full],
    }[name]
    return {f"model.layers.{number}.attn": layer for number, layer in enumerate(layers)}


class Shard:
    """One rank's part of the model. The last layer of a model with a drafter is the drafter's."""

    def __init__(self, views, cache_config, layers, tp_rank, tp, draft_layer):
        self._layers = []
        self._draft_layer = draft_layer
        for group, each in enumerate(cache_config.kv_cache_groups):
            for name in each.layer_names:
                spec, view = layers[name].spec, views[name].view(torch.uint8).numpy()
                shards = (
                    1
                    if isinstance(spec, MLAAttentionSpec)
                    else tp
                    if isinstance(spec, MambaSpec)
                    else min(tp, HEADS)
                )
                heads = tp_rank * shards // tp * view.shape[1] + np.arange(view.shape[1])
                marks = 1000 * int(name.split(".")[2]) + heads
                block_tokens = releases.block_tokens(each)
                splits = len(view) // cache_config.num_blocks
                self._layers.append((name, group, layers[name], view, marks, block_tokens, splits))

    def forward(self, table, start, end, sequence, accepted, before_layer):
        """Whether the KV before `start` was right. If it was not, the new KV is wrong too.

        A drafter sees each position's next token, once it is `accepted`.
        """
        right, of_model, of_drafter = (
            True,
            np.array(digests(sequence)),
            np.array(digests(accepted))[1:],
        )
        for name, group, layer, view, marks, block_tokens, splits in self._layers:
            before_layer(name)
            is_draft = name == self._draft_layer
            if isinstance(layer.spec, MambaSpec):
                last = (
                    next((at for at in range(start, end) if sequence[at] != accepted[at]), end) - 1
                )
                read, written = np.arange(start)[-1:], np.array([last])
            else:
                first = max(0, start + 1 - layer.window) if layer.window else 0
                read, written = np.arange(first, start), np.arange(start, end)

            for positions in (read, written):
                blocks = np.array(table[group])[positions // block_tokens]
                assert blocks.all()
                inside, kernel_tokens = positions % block_tokens, block_tokens // splits
                place = (
                    blocks * splits + inside // kernel_tokens,
                    slice(None),
                    inside % kernel_tokens % view.shape[2],
                )
                words = ((of_drafter if is_draft else of_model)[positions, None] ^ marks)[
                    ..., None
                ] + np.arange(view.shape[3] // 8)
                if positions is read:
                    right &= np.array_equal(view[place], words.view(np.uint8))
                else:
                    view[place] = words.view(np.uint8) * right
        return right
