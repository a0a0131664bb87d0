"""The scheduler half of the connector, which translates vLLM's requests for a `RequestTracker`.

The tracker, in `kvd_client.engine`, has each request's state and plans its load and its stores.
This file adds what only vLLM needs. It asks `Sharing` which weights and adapter a request computes
with, reads and writes `kv_transfer_params`, and collects each step's jobs for the workers.

What must stay true:

- vLLM's objects stop here. The tracker gets token counts, hashes and block ids.
- A request's scope and its key space change together, in `_set_scope`.
- A store is planned only while the request's scope is current.
- Workers report only in a step, so the engine keeps stepping while a report is due.
"""

import dataclasses
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine.jobs import StoreJob, StorePart
from ..engine.planner import Sizes
from ..engine.request import RequestState, TrackedRequest
from ..engine.stores import SavedState
from ..engine.trace import RequestTrace
from ..engine.tracker import RequestTracker
from ..wire import About
from . import compat, handoffs, media
from .announcements import Announcements, describe
from .blocks import VllmBlocks
from .compat.engine import Engine
from .confirmation import UnconfirmedStores
from .log import log
from .metadata import Jobs, Load, Outcomes, Store
from .options import Options
from .sharing import Scope, Sharing
from .stats import Stats, Tally

_REST_SECONDS = 0.5  # between the steps that an idle engine takes for overdue copies
_LONGEST_ADAPTER_NAME = 1024


@dataclass
class _Request:
    vllm: Any  # vLLM's `Request`
    tracked: TrackedRequest
    scope: Scope | None = None  # None if kvd cannot name the request's KV

    def sync(self) -> None:
        """Passes on what changes as the request generates tokens."""
        self.tracked.tokens = self.vllm.num_tokens
        self.tracked.hashes = self.vllm.block_hashes


class SchedulerHalf:
    def __init__(
        self, config: Any, options: Options, sizes: Sizes, manager: Any, engine: Engine
    ) -> None:
        """`manager` is vLLM's `KVCacheManager`."""
        self._options = options
        self._sizes = sizes
        self._manager = manager
        self._client = options.connect()
        self._tracker = RequestTracker(
            self._client,
            sizes,
            VllmBlocks(manager),
            ranks=config.parallel_config.world_size,
            lookup_timeout=options.lookup_timeout,
            log=log,
        )
        self.holds = self._tracker.holds
        self._params = handoffs.TransferParams(
            sizes,
            produces=bool(options.handoff and config.kv_transfer_config.is_kv_producer),
            consumes=bool(options.handoff and config.kv_transfer_config.is_kv_consumer),
            decoder=options.decoder,
        )
        self._sharing = Sharing(config, self._client, engine, manager.block_pool)
        self._media = media.Watch(config)
        self._requests: dict[str, _Request] = {}
        self._jobs = Jobs()  # for the step that is being planned
        self._stepped_at = 0.0
        self._tally = Tally()

        # vLLM's requests, from their load until they run. One that is aborted meanwhile keeps its
        # blocks until the load has ended, so this cannot be read from the states of live requests.
        self._given_a_load: weakref.WeakSet[Any] = weakref.WeakSet()
        engine.let_resets_succeed(self._given_a_load, self.holds.block_ids)
        compat.after_local_reset(manager.block_pool, self._mark_unsent_stores)

        self._unconfirmed: UnconfirmedStores | None = None
        self._confirmed: list[Store] = []
        if compat.may_discard_steps(config):
            self._unconfirmed = UnconfirmedStores(self.holds)
            engine.before_output(self._confirm)

        self._announcements: Announcements | None = None
        if config.kv_events_config and config.kv_events_config.enable_kv_cache_events:
            self._announcements = Announcements(self._client, manager.block_pool)

        if sizes.engine_blocks - self.holds.room < sizes.longest_request_blocks:
            log.warning(
                "the KV cache is under twice max_model_len: "
                "while kvd is frozen, long requests may wait for it"
            )

    @property
    def needs_steps(self) -> bool:
        """Whether the engine must step even if it has no request."""
        if self._sharing.needs_steps():
            return True
        if self._announcements and self._announcements.needs_steps:
            return True
        if self.holds.ending_soon:
            return True
        # An idle engine that has been woken takes one step for its overdue copies too.
        has_rested = time.monotonic() > self._stepped_at + _REST_SECONDS
        return has_rested and self.holds.held > 0 and not self._tracker.is_daemon_silent

    def add(self, vllm_request: Any) -> None:
        tracked = TrackedRequest(vllm_request.request_id)
        is_cacheable = self._is_cacheable(vllm_request)
        if is_cacheable:
            tracked.may_load = compat.may_load(vllm_request)
            tracked.prefill = self._params.prepare_prefill(vllm_request)
            tracked.decode = self._params.read_decode(vllm_request)
        self._requests[tracked.id] = _Request(vllm_request, tracked)
        self._tracker.add(tracked, is_cacheable=is_cacheable)
        if is_cacheable:
            self._look_ahead()

    def offer(self, request_id: str, local_tokens: int) -> int | None:
        """The tokens that a load would add, or None to be asked again."""
        request = self._find(request_id)
        if request is None or request.tracked.state is RequestState.BYPASSED:
            return 0
        scope = None
        if self._sharing.knows(request.vllm):
            scope = self._sharing.scope_of(request.vllm)
        elif self._sharing.is_worth_waiting_for:
            self._sharing.note_waiting_request()
            return None
        if local_tokens and not self._sharing.trusts_local_hit(request.vllm):
            scope = None
        self._set_scope(request, scope)
        return self._tracker.offer(request.tracked, local_tokens)

    def allocated(self, request_id: str, claimed_tokens: int) -> None:
        """vLLM calls this as it admits a request, and again with no tokens after its load."""
        request = self._find(request_id)
        if request is None:
            return
        self._sharing.note_request(request.vllm)
        job = self._tracker.admit(request.tracked, claimed_tokens)
        if job:
            self._given_a_load.add(request.vllm)
            self._jobs.loads.append(Load(job, request.vllm.lora_request))

    def trace(self, request_id: str) -> RequestTrace:
        return self._requests[request_id].tracked.trace

    def end_step(
        self,
        step: Any,
        scheduled_tokens: Mapping[str, int],
        states: Mapping[str, Sequence[SavedState]],
    ) -> Jobs:
        """Plans the stores of the step, and returns all its jobs. The mappings are by request."""
        request_ids = scheduled_tokens.keys() | states.keys()
        prefills_first = sorted(request_ids, key=self._tracker.is_prefill, reverse=True)
        for request_id in prefills_first:
            request = self._find(request_id)
            if request is None:
                continue
            computed_tokens = 0
            if request_id in scheduled_tokens:
                if request.tracked.state is not RequestState.COMPUTING:
                    self._begin_computing(request)
                computed_tokens = request.vllm.num_computed_tokens + scheduled_tokens[request_id]
            self._store(request, computed_tokens, states.get(request_id, ()))
        self._stepped_at = time.monotonic()
        self._tracker.end_step()
        self._look_ahead()

        jobs = self._jobs
        self._jobs = Jobs()
        self._sharing.end_step(jobs, computes=bool(scheduled_tokens))
        if self._unconfirmed:
            self._unconfirmed.hold_back(step, jobs.stores)
            jobs.stores = self._confirmed
            self._confirmed = []
        return jobs

    def update(
        self, outcomes: Outcomes | None, loaded: Collection[str], failed: Collection[str]
    ) -> None:
        """`loaded` has the requests whose load has ended, and `failed` is a part of them."""
        for request_id in loaded:
            request = self._requests.get(request_id)
            # Inside a MultiConnector, the loads of other connectors are listed too.
            if request and request.tracked.state is RequestState.LOADING:
                self._tracker.end_load(request.tracked, succeeded=request_id not in failed)
        if outcomes:
            self._sharing.update(outcomes)
            self._tracker.update(outcomes.jobs)

    def finish(self, vllm_request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the response."""
        request = self._requests.pop(vllm_request.request_id, None)
        if request is None:
            return self._params.for_response(vllm_request, None)
        request.sync()
        tracked = request.tracked
        if tracked.state is RequestState.COMPUTING:
            # With async scheduling a block's hash comes a step after its KV, so one may be left.
            computed_tokens = vllm_request.num_computed_tokens - vllm_request.num_in_flight_tokens
            self._store(request, computed_tokens, ())
        ticket = self._tracker.finish(tracked, succeeded=handoffs.has_succeeded(vllm_request))
        if self._options.log_requests:
            line = tracked.trace.line(vllm_request.num_prompt_tokens)
            log.info("kvd request %s: %s", tracked.id, line)
        return self._params.for_response(vllm_request, ticket)

    def take_events(self) -> list[Any]:
        if not (self._announcements and self._sharing.era):
            return []
        if self.holds.ending_soon:
            self._announcements.linger()
        return self._announcements.take(self._sharing.era.name)

    def take_stats(self) -> Stats | None:
        is_connected = self._client.boot is not None and not self._tracker.is_daemon_silent
        gauges = {"connected": int(is_connected), "held_blocks": self.holds.held}
        return self._tally.take(self._tracker.counts, gauges)

    def reset(self) -> None:
        self._sharing.reset()

    def close(self) -> None:
        self._client.close()

    def _find(self, request_id: str) -> _Request | None:
        """The request, brought up to date."""
        request = self._requests.get(request_id)
        if request:
            request.sync()
        return request

    def _is_cacheable(self, vllm_request: Any) -> bool:
        if not self._options.handoff and handoffs.asks(vllm_request, "do_remote_prefill"):
            # This is another connector's hand-off. A shorter hit of kvd's would push it aside, and
            # kvd cannot vouch for the KV that it brings.
            return False
        return not vllm_request.mm_features or self._media.allows_caching()

    def _set_scope(self, request: _Request, scope: Scope | None) -> None:
        """Call this only before a request computes from its start, or to take its scope away."""
        if scope != request.scope:
            request.scope = scope
            key_space = scope.key_space(request.vllm) if scope else None
            self._tracker.set_key_space(request.tracked, key_space)

    def _look_ahead(self) -> None:
        while True:
            tracked = self._tracker.next_to_look_ahead()
            if tracked is None:
                return
            request = self._requests[tracked.id]
            if not self._sharing.knows(request.vllm):
                return
            request.sync()
            self._set_scope(request, self._sharing.scope_of(request.vllm))
            self._tracker.look_ahead(tracked)

    def _begin_computing(self, request: _Request) -> None:
        self._tracker.compute(request.tracked)
        if request.vllm in self._given_a_load:
            self._given_a_load.remove(request.vllm)
        elif request.vllm.num_computed_tokens and not self._sharing.trusts_local_hit(request.vllm):
            # vLLM does not tell `offer` of a local hit of less than a block.
            self._set_scope(request, None)

    def _store(self, request: _Request, computed_tokens: int, states: Sequence[SavedState]) -> None:
        if request.vllm.resumable:
            # A streaming session may take back the last token that it sampled.
            prompt_tokens = request.vllm.num_prompt_tokens
            computed_tokens = min(computed_tokens, prompt_tokens)
            states = [state for state in states if state.tokens <= prompt_tokens]
        if not (states or self._tracker.is_store_due(request.tracked, computed_tokens)):
            return
        if not request.scope or not self._sharing.is_current(request.scope, request.vllm):
            return
        job = self._tracker.store(request.tracked, computed_tokens, states)
        if job is None:
            return
        if self._announcements or self._client.wants_tokens:
            job = self._with_event_metadata(request, job)
        self._jobs.stores.append(Store(job, request.vllm.lora_request))

    def _with_event_metadata(self, request: _Request, job: StoreJob) -> StoreJob:
        return dataclasses.replace(job, parts=[self._describe(request, part) for part in job.parts])

    def _describe(self, request: _Request, part: StorePart) -> StorePart:
        prefill = request.tracked.prefill
        if prefill and part.hashes == [prefill.handoff.tail]:
            return part  # A partial block is never announced.
        lora = request.vllm.lora_request
        lora_name = lora.name[:_LONGEST_ADAPTER_NAME] if lora else None
        kind, window = self._manager.kv_cache_event_metadata[part.group]
        about = About(b"", lora_name, kind, window)
        return describe(part, request.vllm, self._sizes.groups[part.group].block_tokens, about)

    def _confirm(self, step: Any) -> None:
        assert self._unconfirmed
        self._confirmed += self._unconfirmed.confirm(step)

    def _mark_unsent_stores(self) -> None:
        for store in [*self._jobs.stores, *self._confirmed]:
            store.predates_reset = True
