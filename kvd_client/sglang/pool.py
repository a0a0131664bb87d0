"""Describes SGLang's KV pool to the daemon, and refuses the pools that kvd does not understand."""

from typing import Any, NoReturn

import torch
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool

from ..engine.spmd.place import shard_by_heads
from ..engine.spmd.rank import Pages
from ..errors import Unsupported
from ..layout import Layout
from ..pytorch.memory import move_to_shared_memory

# Smaller pages are grouped into blocks of about this size, so that copies are fewer and larger.
_BLOCK_TOKENS = 64
_ADDRESS_TABLES = ("data_ptrs", "k_data_ptrs", "v_data_ptrs")
_COMPONENTS = {"SWA": "sliding-window attention", "MAMBA": "Mamba or linear attention"}


def check(params: Any, components: set[Any]) -> None:
    for name in sorted(component.name for component in components):
        if name != "FULL":
            _refuse(f"a model with {_COMPONENTS.get(name, f'a {name} cache')}")
    parallel = context.get_parallel()
    algorithm = context.get_spec().speculative_algorithm
    refused = {
        "--enable-memory-saver": context.get_exec().features.enable_memory_saver,
        f"--speculative-algorithm {algorithm}": algorithm not in (None, "NGRAM"),
        "--forward-hooks": context.get_observability().forward_hooks,
        # With these two, another server computes some of the KV, with weights of its own.
        "--disaggregation-mode decode": context.get_disagg().disaggregation_mode == "decode",
        "--language-only": context.get_disagg().language_only,
        "--dllm-algorithm": context.get_exec().dllm.dllm_algorithm,
        "--attn-cp-size": parallel.attn_cp_size > 1,
        "--dcp-size": parallel.dcp_size > 1,
    }
    for flag, is_set in refused.items():
        if is_set:
            _refuse(flag)
    allocator = params.token_to_kv_pool_allocator
    pool = allocator.get_kvcache()
    if type(pool) not in (MHATokenToKVPool, MLATokenToKVPool):
        _refuse(f"this model's kind of KV cache ({type(pool).__name__})")
    if type(allocator) not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator):
        _refuse(f"this way to allocate the KV cache ({type(allocator).__name__})")
    if any(getattr(pool, f"{name}_scale_buffer", None) is not None for name in ("k", "kv")):
        _refuse("a --kv-cache-dtype that has scales for each token")
    if pool.post_capture_active:
        _refuse("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING")
    device = _segments(pool)[0][0].device
    if device.type not in ("cpu", "cuda") or torch.version.hip:
        _refuse(f"this {device.type} device, which is neither an NVIDIA GPU nor the CPU")


def pages_of(pool: Any, longest_request_tokens: int) -> Pages:
    """On a CPU, this moves the pool into shared memory."""
    layouts = []
    for layers in _segments(pool):
        first = layers[0]
        row_tokens = pool.page_size if getattr(pool, "use_hnd", False) else 1
        if len({(layer.shape, layer.stride(), _offset_of(layer)) for layer in layers}) > 1:
            _refuse("a KV cache whose layers differ in shape")
        if not first.is_contiguous():
            _refuse("a KV cache with gaps between its pages")
        layout = Layout(
            layers=len(layers),
            blocks=len(first) * row_tokens // pool.page_size,
            heads=1,
            head_bytes=first[0].nbytes // row_tokens * pool.page_size,
            block_tokens=pool.page_size,
            offset=_offset_of(first),
        )
        layouts.append(layout)
    all_layers = [layer for layers in _segments(pool) for layer in layers]
    allocations = all_layers if all_layers[0].is_cuda else _moved(pool, all_layers)
    pages_per_block = max(1, _BLOCK_TOKENS // pool.page_size)
    return Pages(allocations, layouts, pages_per_block, longest_request_tokens)


def shard_of(pool: Any, model_config: Any) -> int:
    """Ranks that have the same KV get the same number."""
    if isinstance(pool, MLATokenToKVPool):
        return 0
    parallel = context.get_parallel()
    total_heads = model_config.get_total_num_kv_heads()
    return shard_by_heads(parallel.attn_tp_rank, parallel.attn_tp_size, pool.head_num, total_heads)


def format_of(pool: Any) -> list[str]:
    return [type(pool).__name__, str(pool.dtype), getattr(pool, "kv_cache_layout", "")]


def _segments(pool: Any) -> list[list[Any]]:
    if isinstance(pool, MLATokenToKVPool):
        return [pool.kv_buffer]
    return [pool.k_buffer, pool.v_buffer]


def _offset_of(layer: Any) -> int:
    """Within its allocation. On a GPU the tensor itself is what is attached."""
    return 0 if layer.is_cuda else int(layer.storage_offset() * layer.element_size())


def _moved(pool: Any, layers: list[Any]) -> list[Any]:
    """The pool keeps tables of its layers' addresses, which must follow them."""
    before = [layer.data_ptr() for layer in layers]
    memories = [move_to_shared_memory(layer) for layer in layers]
    after = dict(zip(before, (layer.data_ptr() for layer in layers), strict=True))
    for name in _ADDRESS_TABLES:
        table = getattr(pool, name, None)
        if table is not None:
            table.copy_(table.new_tensor([after[address] for address in table.tolist()]))
    return memories


def _refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"kvd does not support {what} on SGLang. "
        "Do without that, or remove --enable-unified-cache-external-linker"
    )
