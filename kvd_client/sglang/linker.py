"""SGLang's hooks. Every rank has a linker, and SGLang calls them all alike.

kvd works in the linker's prefetch mode, where a failed load costs a recompute. In the layer-wise
mode it would abort the request.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cache, partial
from typing import Any

import msgspec
import torch
from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.hicache_storage import PoolName
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    LayerWiseLoadCounter,
    UnifiedCacheLinker,
)

from ..engine import files
from ..engine.identity import shorten
from ..engine.options import Options
from ..engine.request import KeySpace
from ..engine.spmd.line import Prompt
from ..engine.spmd.place import Place, Seat
from ..engine.spmd.prefetches import Prefetch
from ..engine.spmd.rank import Rank
from ..errors import BadRequest
from . import compat, namespace
from . import pool as pools
from .weights import Weights

log = logging.getLogger("kvd")

_ONLY_FOR_VLLM = ("recompute", "handoff", "decoder", "gpu_export", "load")
_UNTIL_FLUSH = "its weights have changed; it caches again after /flush_cache and the next request"

# These last as long as the process, since SGLang can detach a linker and make a new one.
_engine_of_process = cache(compat.Engine)
_weights_of_process = cache(Weights)


class KvdLinker(UnifiedCacheLinker):
    load_mode = "prefetch"
    supported_load_modes = ("prefetch",)
    prefetch_async_lookup = True

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: set[Any],
        extra_config: Mapping[str, Any],
        forward_stream: Any,
    ) -> None:
        config = context.get_memory().unified_cache_external_linker_config
        self._options = _parse(config, extra_config)
        pools.check(params, components)
        pool = params.token_to_kv_pool_allocator.get_kvcache()
        self.pools = {PoolName.KV: pool}
        self.layer_done_counter = LayerWiseLoadCounter(pool.layer_num)
        self.forward_stream = forward_stream

        self._engine = _engine_of_process()
        runner = self._engine.runner
        daemon = f"{files.file_system()} {self._options.directory}"
        seat = Seat(daemon, pools.shard_of(pool, runner.model_config))
        seats = compat.gather(seat, compat.attention_ranks())
        self._place = Place.of(context.get_parallel().attn_tp_rank, seats)
        self._fields = namespace.fields_of(runner, pool, self._place, self._options.compat_id)
        self._label: str = context.get_serving().served_model_name
        self._weights = _weights_of_process(self._engine, self._options.weights_id)
        self._pages = pools.pages_of(pool, self._engine.longest_request_tokens)
        self._rank = Rank(self._pages, self._place, self._engine, self._options, log)
        with ExitStack() as undo:
            undo.callback(self._rank.close)
            self._resume_caching()
            undo.pop_all()
        if not self._rank.is_caching:
            self._rank.stop_caching(self._label, _weight_version(), _UNTIL_FLUSH)
        self._weights.on_change = self._stop_caching
        self._engine.on_pause = self._end_copies

    # Loads

    def submit_lookup(
        self, rid: str, transfers: list[Any], peer_hint: str | None = None
    ) -> Prefetch | None:
        request = compat.present_request()
        # A paused engine polls nothing, and could not flush its cache with a lookup open. It takes
        # a hit on a bidirectional prefix only if that is whole.
        if request is None or self._engine.is_paused or request.bidir_prefix_len >= 0:
            return None
        key_space = self._key_space(request)
        if not key_space:
            return None
        local = self._engine.hashes_to(request.last_node)
        keys = self._block_keys([*local, *transfers[0].keys])
        has_new_block = len(keys) * self._pages.block_tokens > request.prefix_len
        is_whole = len(local) * self._pages.page_tokens == request.prefix_len
        if not (has_new_block and is_whole):
            return None
        self._engine.set_prefetch_timeout(self._options.lookup_timeout + self._options.copy_timeout)
        prompt = Prompt(
            request_id=rid,
            key_space=key_space,
            keys=keys,
            tokens=len(request.full_untruncated_fill_ids),
            local_tokens=request.prefix_len,
            output_tokens=compat.output_allowance(request),
            is_waiting=compat.waiting_check(request),
        )
        return self._rank.prefetches.start(prompt)

    def select_prefetch_path(
        self, result: object, num_pages: int, prefetch_size: object, reduce: Callable[..., None]
    ) -> tuple[int, Callable[[list[Any]], Prefetch] | None]:
        prefetch = result if isinstance(result, Prefetch) else None
        proposal = prefetch.proposal() if prefetch else self._rank.prefetches.no_proposal()
        agreed = torch.tensor(proposal, dtype=torch.int64, device="cpu")
        reduce(agreed, torch.distributed.ReduceOp.MIN)
        if prefetch is None:
            return 0, None
        return prefetch.accept(agreed.tolist()), partial(self._load, prefetch)

    def _load(self, prefetch: Prefetch, transfers: list[Any]) -> Prefetch:
        page_ids = self._page_ids(transfers[0].device_indices)
        with self._after_forward_passes():
            prefetch.load(page_ids)
        return prefetch

    # Stores

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        """SGLang offers a node again when a later request passes it, unless it has been stored."""
        request = compat.present_request()
        node = compat.offloaded_node()
        if request is None or node is None or not self._engine.is_of(node, request):
            return False
        key_space = self._key_space(request)
        blocks = self._blocks_ending_in(node, len(transfers[0].keys), request)
        if not key_space or not blocks:
            return False
        if not self._rank.can_store:
            self._rank.offloads.fail()
            return True
        keys = self._block_keys(self._engine.hashes_to(node))[: blocks.stop]
        slots = self._engine.slots_to(node)[: blocks.stop * self._pages.block_tokens]
        page_ids = self._page_ids(slots)
        with self._after_forward_passes():
            self._rank.store(key_space, keys, page_ids, len(blocks))
        return True

    def _blocks_ending_in(self, node: int, pages: int, request: Any) -> range:
        end = self._engine.tokens_to(node)
        start = end - pages * self._pages.page_tokens
        if self._options.store == "prompt":
            end = min(end, len(request.origin_input_ids))
        return range(start // self._pages.block_tokens, end // self._pages.block_tokens)

    def num_completed_offloads(self) -> int:
        return self._rank.offloads.count_ended()

    def pop_completed_offload(self) -> bool:
        return self._rank.offloads.pop()

    # The engine's life

    def reset(self) -> None:
        """SGLang flushes its cache only while it has no prefetch."""
        self._rank.offloads.clear()
        self._weights.note_flush()

    def close(self) -> None:
        self._weights.on_change = lambda: None
        self._engine.on_pause = lambda: None
        self._rank.close()

    def _resume_caching(self) -> None:
        name = None if self._rank.is_caching else self._weights.name()
        if name is None:
            return
        fields = shorten(self._fields | {"weights": name.text})
        self._rank.cache_as(fields, self._label, _weight_version(), name.doubt)
        if name.doubt and self._place.rank == 0:
            log.warning("kvd shares this engine's KV with no other: %s", name.doubt)

    def _stop_caching(self) -> None:
        if self._rank.is_caching:
            self._rank.stop_caching(self._label, _weight_version(), _UNTIL_FLUSH)
            self._end_copies()

    def _end_copies(self) -> None:
        """Or SGLang would refuse the flush that follows an update or a pause."""
        self._engine.cancel_prefetches()
        self._rank.prefetches.wait()
        self._rank.offloads.wait()
        self._engine.collect_copies()

    def _key_space(self, request: Any) -> KeySpace | None:
        self._resume_caching()
        salt = self._weights.salt_of(request.lora_id)
        if salt is None or not self._rank.is_caching:
            return None
        return self._rank.key_space(salt, compat.cache_salt_of(request))

    def _block_keys(self, page_hashes: list[str]) -> list[bytes]:
        """A page's hash covers all before it, so a block's key is that of its last page."""
        step = self._pages.pages_per_block
        return [bytes.fromhex(page_hash) for page_hash in page_hashes[step - 1 :: step]]

    def _page_ids(self, slots: Any) -> list[int]:
        """Reading them waits for the scheduler's own stream."""
        page_tokens = self._pages.page_tokens
        page_ids: list[int] = (slots[::page_tokens] // page_tokens).tolist()
        return page_ids

    def _after_forward_passes(self) -> AbstractContextManager[Any]:
        """A copy waits for the current stream, and a forward pass may still use its pages."""
        on_gpu = isinstance(self.forward_stream, torch.cuda.Stream)
        return torch.cuda.stream(self.forward_stream) if on_gpu else nullcontext()

    # SGLang requires these, but calls them only in modes that kvd refuses.

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        return []

    def load(self, rid: str, transfers: list[Any]) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        return False


def _weight_version() -> str:
    return str(context.get_serving().weight_version)


def _parse(config: Mapping[str, Any], extra_config: Mapping[str, Any]) -> Options:
    for name, value in [("prefetch_policy", "wait_complete"), ("prefetch_async_lookup", False)]:
        if config.get(name) == value:
            raise BadRequest(
                f"remove {name} from --unified-cache-external-linker-config: "
                "with that value, a frozen kvd daemon would stop requests"
            )
    keys = [key for key in Options.__struct_fields__ if key not in _ONLY_FOR_VLLM]
    advice = f"kvd's keys on SGLang are {', '.join(keys)}"
    for key in _ONLY_FOR_VLLM:
        if key in extra_config:
            raise BadRequest(f"linker_extra_config: {key} applies only to vLLM. {advice}")
    try:
        return Options.parse(extra_config)
    except msgspec.ValidationError as error:
        raise BadRequest(
            f"linker_extra_config: {error}. {advice}. "
            'Write a timeout as seconds, or with its unit, such as "250ms"'
        ) from None
