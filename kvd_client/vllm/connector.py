"""vLLM's hooks, each passed on to the half that it belongs to."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from msgspec.structs import replace
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)

from . import compat, groups, memory, namespace, options, pages, parallel, register, support
from .adapters import LoadedAdapters
from .compat import engine
from .loaded import LoadedWeights
from .log import log
from .metadata import Jobs, Outcomes
from .scheduler import SchedulerHalf
from .stats import Metrics, Stats
from .worker import Rank, WorkerHalf

register()  # MultiConnector finds a connector's stats by name, even if it was given a module path


class KvdConnector(KVConnectorBase_V1, SupportsHMA):
    _scheduler: SchedulerHalf  # from `bind_kv_cache_manager` on
    _worker: WorkerHalf  # from `register_kv_caches` on

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._outer = compat.multi_connector_config()
        self._options = options.parse(vllm_config.kv_transfer_config.kv_connector_extra_config)
        support.check_config(vllm_config)
        support.check_allocator(vllm_config, self._options)
        support.check_cache(vllm_config, kv_cache_config)
        if (
            self._options.handoff is None
        ):  # two connectors cannot both answer with kv_transfer_params
            self._options = replace(self._options, handoff=not self._outer)
        # The scheduler reads the policy just after it has made its connector.
        transfer = self._outer or vllm_config.kv_transfer_config
        if (
            role == KVConnectorRole.SCHEDULER
            and self._options.recompute
            and transfer.kv_load_failure_policy == "fail"
        ):
            transfer.kv_load_failure_policy = "recompute"
            log.info(
                'kvd set kv_load_failure_policy to "recompute", so that a failed load fails no request'
            )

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
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        """vLLM asks only if it is on. False would stop the start too, but without the fix."""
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
        for half in ("_scheduler", "_worker"):
            if hasattr(self, half):
                getattr(self, half).close()

    # The worker's hooks

    def get_mem_pool_context(self) -> AbstractContextManager[Any] | None:
        on_cpu, tensors = (
            self._vllm_config.device_config.device_type == "cpu",
            self._kv_cache_config.kv_cache_tensors,
        )
        return memory.ShareAtOnce(tensors[0].size) if self._outer and on_cpu and tensors else None

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache_config = self._vllm_config, self._kv_cache_config
        parallel.require_one_node(config)
        shares = parallel.shares_of(
            config, len(cache_config.kv_cache_groups), pages.pages_of(cache_config, kv_caches)
        )
        worker = engine.find_worker()
        weights = LoadedWeights(worker)
        identity = namespace.identity_of(config, shares, self._options, weights.model)
        _require_agreement(parallel.gather_all(config, identity.at_start))
        number, _ = parallel.position(config)
        label = str(config.model_config.served_model_name)
        rank = Rank(number, label, identity, weights, LoadedAdapters(config, worker))
        shared = memory.share(kv_caches.values(), self._options.gpu_export) if kv_caches else None
        self._worker = WorkerHalf(self._options, shared, shares, rank)

    def unregister_kv_caches(self) -> None:
        self._worker.sleep()

    def restore_kv_caches(self) -> None:
        self._worker.wake()

    def bind_connector_metadata(self, connector_metadata: Jobs) -> None:
        super().bind_connector_metadata(connector_metadata)
        self._exception_before = sys.exception()
        self._worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        for job in self._get_connector_metadata().loads:
            self._worker.load(job)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request waits outside the batch until its whole load has ended."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """A store takes all layers at once, in `wait_for_save`."""

    def wait_for_save(self) -> None:
        # vLLM calls this from a `finally`, so also after a forward pass that raised and left no KV.
        has_failed = sys.exception() not in (None, self._exception_before)
        if has_failed and not compat.may_discard_steps(
            self._vllm_config
        ):  # then these are earlier steps' stores
            self._worker.stop_storing()
        for job in self._get_connector_metadata().stores:
            self._worker.store(job)
        self._worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loaded = self._worker.poll()
        failed = {request_id for request_id, succeeded in loaded.items() if not succeeded}
        return KVConnectorTransferResults(finished_recving=set(loaded), failed_recving=failed)

    def build_connector_worker_meta(self) -> Outcomes | None:
        return self._worker.take_outcomes()

    # The scheduler's hooks

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        sizes = groups.sizes_of(self._vllm_config, self._kv_cache_config)
        self._scheduler = SchedulerHalf(self._vllm_config, self._options, sizes, kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.offer(request.request_id, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request.request_id, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        loaded = self._scheduler.story(request.request_id).loaded
        return {compat.hit_source(source): n for source, n in loaded.items() if n}

    def build_connector_meta(self, scheduler_output: Any) -> Jobs:
        blocks = scheduler_output.kv_connector_block_state
        states = blocks.boundary_state_offloads if blocks else {}
        return self._scheduler.end_step(
            scheduler_output, scheduler_output.num_scheduled_tokens, states
        )

    def update_connector_output(self, connector_output: Any) -> None:
        loads = connector_output.finished_recving or (), connector_output.failed_recving
        self._scheduler.update(connector_output.kv_connector_worker_meta, *loads)

    def take_events(self) -> list[Any]:
        return self._scheduler.take_events()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._scheduler.take_stats() if self.role == KVConnectorRole.SCHEDULER else None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(
            request
        )  # the blocks that copies still need have references of their own

    request_finished_all_groups = request_finished

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.holds.ending_soon

    def has_pending_push_work(self) -> bool:
        return self._scheduler.needs_steps

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True


def _require_agreement(ranks: list[namespace.Fields]) -> None:
    differing = sorted(
        {name for fields in ranks for name in fields if len({rank.get(name) for rank in ranks}) > 1}
    )
    if differing:
        support.refuse(
            f"ranks that differ in {', '.join(differing)}", "Give all workers one environment"
        )
