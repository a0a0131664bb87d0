"""vLLM's hooks, each passed on to the half of the connector that it belongs to.

vLLM makes one `KvdConnector` in its scheduler and one in each worker. The scheduler half decides
what to copy, and each worker half asks the daemon to copy it. Whatever kvd cannot serve correctly
is refused here, while the engine starts.
"""

import sys
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from msgspec.structs import replace
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from ..engine.identity import Fields
from ..engine.stores import SavedState
from . import compat, groups, memory, namespace, options, parallel, register, support
from .adapters import LoadedAdapters
from .changes import Changes
from .compat import engine
from .loaded import LoadedWeights
from .lockstep import Lockstep
from .log import log
from .metadata import Jobs, Outcomes
from .placement import placement_of
from .scheduler import SchedulerHalf
from .stats import Metrics, Stats
from .worker import Rank, WorkerHalf

register()  # MultiConnector finds a connector's stats by name, even if it was given a module path


class KvdConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: SchedulerHalf | Lockstep  # from `bind_kv_cache_manager` on
    _worker: WorkerHalf  # from `register_kv_caches` on

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = options.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        support.check_config(vllm_config)
        support.check_allocator(vllm_config, self._options)
        support.check_cache(vllm_config, kv_cache_config)

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        return None if vllm_config.model_config.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        chosen = options.parse(kv_transfer_config.kv_connector_extra_config)
        return compat.kv_cache_access(by_descriptor=chosen.gpu_export == "fd")

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        """A CUDA graph of the whole model would not stop between layers."""
        return options.parse(extra_config).load == "layerwise"

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """vLLM asks only if sleep mode is on. Unlike False, an error can name the fix."""
        support.check_sleep_mode(options.parse(kv_transfer_config.kv_connector_extra_config))
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        """A worker can tell of finished loads between steps, which shortens a hit's wait."""
        return True

    def shutdown(self) -> None:
        if hasattr(self, "_scheduler"):
            self._scheduler.close()
        if hasattr(self, "_worker"):
            self._worker.close()

    # The worker's hooks

    def get_mem_pool_context(self) -> AbstractContextManager[Any] | None:
        """On a CPU, the KV cache must move to shared memory before another connector sees it."""
        on_cpu = self._vllm_config.device_config.device_type == "cpu"
        tensors = self._kv_cache_config.kv_cache_tensors
        if on_cpu and tensors and engine.worker_has_multi_connector():
            return memory.ShareAtOnce(tensors[0].size)
        return None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        placement = placement_of(config, self._kv_cache_config, kv_caches, self._options.directory)
        worker = engine.find_worker()
        weights = LoadedWeights(worker)
        identity = namespace.identity_of(config, placement, self._options, weights.model)
        _require_agreement(parallel.gather_all(config, identity.at_start))
        label = str(config.model_config.served_model_name)
        adapters = LoadedAdapters(config, worker)
        rank = Rank(parallel.position(config).rank, label, identity, weights, adapters)
        shared = memory.share(kv_caches.values(), self._options.gpu_export) if kv_caches else None
        self._worker = WorkerHalf(self._options, shared, placement, rank)

    def unregister_kv_caches(self) -> None:
        self._worker.sleep()

    def restore_kv_caches(self) -> None:
        self._worker.wake()

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._exception_before = sys.exception()
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """vLLM often calls this only after the forward pass, so loads start with the step."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        self._worker.wait_for_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """A store takes all layers at once, in `wait_for_save`."""

    def wait_for_save(self) -> None:
        # vLLM calls this from a `finally`, so also after a forward pass that raised and left no KV.
        has_failed = sys.exception() not in (None, self._exception_before)
        # If vLLM may discard steps, these stores are of earlier steps, which it has confirmed.
        if has_failed and not compat.may_discard_steps(self._vllm_config):
            self._worker.stop_storing()
        for store in self._get_connector_metadata().stores:
            self._worker.store(store)
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loads = self._worker.poll()
        return KVConnectorTransferResults(
            finished_recving=loads.succeeded | loads.failed, failed_recving=loads.failed
        )

    def build_connector_worker_meta(self) -> Outcomes | None:
        return self._worker.take_outcomes()

    # The scheduler's hooks

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        running = engine.Engine(kv_cache_manager)
        chosen = self._options
        if chosen.handoff is None:
            # Two connectors cannot both answer a request with `kv_transfer_params`.
            chosen = replace(chosen, handoff=not running.has_multi_connector)
        if chosen.recompute and not running.recomputes_failed_loads:
            running.recompute_failed_loads()
            log.info(
                'kvd set kv_load_failure_policy to "recompute", '
                "so that a failed load fails no request"
            )
        if not running.has_multi_connector:
            running.free_blocks_at_once()
        config = self._vllm_config
        sizes = groups.sizes_of(config, self._kv_cache_config, kv_cache_manager)
        make_half = partial(SchedulerHalf, config, chosen, sizes, kv_cache_manager, running)
        if parallel.has_a_scheduler_on_each_rank(config):
            self._scheduler = Lockstep(config, kv_cache_manager, running, make_half)
        else:
            self._scheduler = make_half(Changes(kv_cache_manager, running))
        running.before_output(self._scheduler.check_output)
        running.before_finish(self._scheduler.store_the_rest)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.offer(request.request_id, num_computed_tokens)
        return tokens, bool(tokens) and not self._scheduler.is_layerwise(request.request_id)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """vLLM zeroes the new blocks of the other groups, and computes their windows again."""
        if self._scheduler.loads_unhashed_groups(request.request_id):
            return tuple(range(len(self._kv_cache_config.kv_cache_groups)))
        return tuple(self._kv_cache_config.prefix_cacheable_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request.request_id, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        loaded = self._scheduler.loaded_tokens(request.request_id)
        return {compat.hit_source(tier): tokens for tier, tokens in loaded.items() if tokens}

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        scheduled_tokens = scheduler_output.num_scheduled_tokens
        states = _saved_states(scheduler_output.kv_connector_block_state)
        return self._scheduler.end_step(scheduler_output, scheduled_tokens, states)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.update(
            connector_output.kv_connector_worker_meta,
            loaded=connector_output.finished_recving or (),
            failed=connector_output.failed_recving,
        )

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._scheduler.take_stats() if self.role == KVConnectorRole.SCHEDULER else None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """vLLM may free the blocks at once, since copies hold references of their own."""
        return False, self._scheduler.finish(request)

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        """While this is true, a full engine lets requests wait instead of preempting one."""
        return self._scheduler.is_worth_waiting_for_blocks

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True


def _saved_states(block_state: Any) -> dict[str, list[SavedState]]:
    """The recurrent states that vLLM offers in this step, by request."""
    offloads = block_state.boundary_state_offloads if block_state else {}
    return {
        request_id: [SavedState(group, block_id, tokens) for group, block_id, tokens in states]
        for request_id, states in offloads.items()
    }


def _require_agreement(ranks: list[Fields]) -> None:
    names = sorted({name for fields in ranks for name in fields})
    differing = [name for name in names if len({fields.get(name) for fields in ranks}) > 1]
    if differing:
        support.refuse(
            f"ranks that differ in {', '.join(differing)}", "Give all workers one environment"
        )
