"""The scheduler half: follows each request, and plans its load and its stores."""

import dataclasses
import time
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from ..hits import Hit
from ..wire import About, Want
from . import compat, media, planner, stores
from .announcements import Announcements, describe
from .compat.engine import Engine
from .confirmation import UnconfirmedStores
from .followed import Followed, Handoff, Story
from .handoffs import Handoffs, asks
from .holds import Holds
from .log import Throttled, log
from .lookups import Lookups
from .metadata import Jobs, LoadJob, LoadPart, Outcomes, StoreJob, StorePart
from .options import Options
from .sharing import Scope, Sharing
from .stats import Stats, Tally

_REST_SECONDS = 0.5


class SchedulerHalf:
    def __init__(self, config: Any, options: Options, sizes: planner.Sizes, manager: Any) -> None:
        transfer = config.kv_transfer_config
        self.holds = Holds(
            manager.block_pool, planner.hold_limit(sizes), config.parallel_config.world_size
        )
        self._options = options
        self._sizes = sizes
        self._manager = manager
        self._client = options.connect()
        self._lookups = Lookups(
            self._client, options.lookup_timeout, sizes.engine_blocks, len(sizes.groups)
        )
        self._handoffs = Handoffs(
            self._client,
            sizes,
            produces=bool(options.handoff and transfer.is_kv_producer),
            consumes=bool(options.handoff and transfer.is_kv_consumer),
        )
        engine = Engine(manager)
        self._sharing = Sharing(config, self._client, engine, manager.block_pool)
        self._media = media.Watch(config)
        self._loading: weakref.WeakSet[Any] = (
            weakref.WeakSet()
        )  # requests, from their load until they run
        engine.let_resets_succeed(self._loading, self.holds.blocks)
        compat.after_local_reset(manager.block_pool, self._mark_unsent_stores)
        self._unconfirmed = (
            UnconfirmedStores(self.holds) if compat.may_discard_steps(config) else None
        )
        self._confirmed: list[StoreJob] = []
        if self._unconfirmed:
            engine.before_output(self._confirm)
        self._requests: dict[str, Followed] = {}
        self._unasked: dict[str, None] = {}  # in order of arrival
        self._prefills: dict[str, Followed] = {}
        self._jobs = Jobs()
        self._stepped = 0.0
        self._tally = Tally()
        self._log = Throttled()
        publishes = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self._announcements = Announcements(self._client, manager.block_pool) if publishes else None
        if sizes.engine_blocks - self.holds.room < sizes.longest_request_blocks:
            log.warning(
                "the KV cache is under twice max_model_len: while kvd is frozen, long requests may wait for it"
            )

    @property
    def needs_steps(self) -> bool:
        """Workers report only in a step. So an idle engine that is woken takes one for its overdue copies too."""
        if self._sharing.needs_steps() or (self._announcements and self._announcements.needs_steps):
            return True
        rested = time.monotonic() > self._stepped + _REST_SECONDS
        return self.holds.ending_soon or (
            rested and self.holds.held > 0 and not self._lookups.silent
        )

    def add(self, request: Any) -> None:
        # Another connector's hand-off: a shorter hit of kvd's would push it aside, and kvd cannot vouch for its KV.
        is_anothers = not self._options.handoff and asks(request, "do_remote_prefill")
        followed = self._requests[request.request_id] = Followed(
            request, [0] * len(self._sizes.groups)
        )
        followed.is_cacheable = not is_anothers and (
            not request.mm_features or self._media.allows_caching()
        )
        if followed.is_cacheable:
            followed.may_load = compat.may_load(request)
            self._handoffs.read_params(followed)
            if followed.prefill:
                self._prefills[request.request_id] = followed
            self._unasked[request.request_id] = None
            self._look_ahead()

    def offer(self, request_id: str, local_tokens: int) -> int | None:
        """The tokens that a load would add, or None to be asked again."""
        followed = self._requests.get(request_id)
        if not followed or not followed.is_cacheable:
            return 0
        scope = None
        if self._sharing.knows(followed.request):
            scope = self._sharing.scope_of(followed.request)
        elif self._sharing.is_worth_waiting_for:
            self._sharing.note_waiting_request()
            return None
        is_pure = not local_tokens or self._sharing.trusts_local_hit(followed.request)
        self._set_scope(followed, scope if is_pure else None)
        followed.computing = False
        followed.local_tokens = local_tokens
        self._unasked.pop(request_id, None)
        if not followed.scope:
            followed.story.miss = "changed_weights"
            return 0
        decode = followed.decode
        if not followed.may_load or not (
            (decode and decode.handoff)
            or followed.request.num_tokens - 1 - local_tokens >= self._sizes.block_tokens
        ):
            return 0
        hit = self._find(followed)
        tokens = self._claim(followed, hit) if isinstance(hit, Hit) else hit
        followed.offered_tokens = tokens or 0
        return tokens

    def allocated(self, request_id: str, claimed_tokens: int) -> None:
        """Comes after `offer` if the request is admitted, and again with no tokens when its load has ended."""
        if not (followed := self._requests.get(request_id)):
            return
        self._sharing.note_request(followed.request)
        if hit := self._lookups.hit(request_id):
            self._note_hit(followed, hit, claimed_tokens)
        if not followed.load_started:
            followed.story.local = followed.local_tokens
        prefill = followed.prefill
        if prefill and not prefill.ticket and followed.scope and not self._lookups.silent:
            self._handoffs.issue(
                request_id, prefill, self._handoff_wants(followed, prefill.handoff)
            )
        if claimed_tokens:
            self._load(followed, claimed_tokens)
        else:
            self._lookups.close(request_id)
        if followed.decode and followed.decode.presented:
            followed.decode = None

    def story(self, request_id: str) -> Story:
        return self._requests[request_id].story

    def end_step(
        self, step: Any, scheduled_tokens: Mapping[str, int], states: Mapping[str, stores.States]
    ) -> Jobs:
        for followed in self._prefills.values():
            assert followed.prefill
            self._handoffs.keep_alive(followed.prefill)
        for request_id in sorted(
            scheduled_tokens.keys() | states.keys(), key=lambda each: each not in self._prefills
        ):
            if following := self._requests.get(request_id):
                if request_id in scheduled_tokens and not following.computing:
                    self._begin_computing(following)
                computed = following.request.num_computed_tokens + scheduled_tokens.get(
                    request_id, 0
                )
                self._store(
                    following,
                    computed if request_id in scheduled_tokens else 0,
                    states.get(request_id, ()),
                )
        self._stepped = time.monotonic()
        self._lookups.end_step()
        self._look_ahead()
        jobs, self._jobs = self._jobs, Jobs()
        self._sharing.end_step(jobs, computes=bool(scheduled_tokens))
        if self._unconfirmed:
            self._unconfirmed.hold_back(step, jobs.stores)
            jobs.stores = self._confirmed
            self._confirmed = []
        return jobs

    def update(
        self, outcomes: Outcomes | None, loaded: Collection[str], failed: Collection[str]
    ) -> None:
        for request_id in loaded:
            if (followed := self._requests.get(request_id)) and followed.load_started:
                followed.story.load_seconds = time.monotonic() - followed.load_started
                self._end_load(followed, succeeded=request_id not in failed)
        if outcomes:
            self._sharing.update(outcomes)
            self.holds.update(outcomes)
            if outcomes.overdue:
                self._lookups.missed_deadline()

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` of the response."""
        self._unasked.pop(request.request_id, None)
        self._lookups.close(request.request_id)
        if (followed := self._requests.pop(request.request_id, None)) and followed.computing:
            # With async scheduling a block's hash comes a step after its KV, so one may be left.
            self._store(followed, request.num_computed_tokens - request.num_in_flight_tokens, ())
            if not self.holds.room:
                self._log.warning(
                    "blocks may go unstored: copies hold as many of the engine's blocks as they may"
                )
        self._prefills.pop(request.request_id, None)
        if followed and self._options.log_requests:
            log.info(
                "kvd request %s: %s",
                request.request_id,
                followed.story.line(request.num_prompt_tokens),
            )
        return self._handoffs.finish(request, followed)

    def take_events(self) -> list[Any]:
        if not (self._announcements and self._sharing.era):
            return []
        if self.holds.ending_soon:
            self._announcements.linger()
        return self._announcements.take(self._sharing.era.name)

    def take_stats(self) -> Stats | None:
        connected = self._client.boot is not None and not self._lookups.silent
        return self._tally.take(connected=int(connected), held_blocks=self.holds.held)

    def reset(self) -> None:
        self._sharing.reset()

    def close(self) -> None:
        self._client.close()

    def _confirm(self, step: Any) -> None:
        assert self._unconfirmed
        self._confirmed += self._unconfirmed.confirm(step)

    def _mark_unsent_stores(self) -> None:
        for unsent in (self._jobs.stores, self._confirmed):
            unsent[:] = [dataclasses.replace(job, predates_reset=True) for job in unsent]

    def _set_scope(self, followed: Followed, scope: Scope | None) -> None:
        """Only before a request computes from its start, or to take its scope away."""
        if scope == followed.scope:
            return
        followed.scope = scope
        followed.stored_blocks = [0] * len(self._sizes.groups)
        self._lookups.close(followed.request.request_id)
        if followed.prefill:
            self._handoffs.withdraw(followed.prefill)

    def _begin_computing(self, followed: Followed) -> None:
        request = followed.request
        followed.computing = True
        if request in self._loading:
            self._loading.remove(request)
        elif request.num_computed_tokens and not self._sharing.trusts_local_hit(request):
            self._set_scope(
                followed, None
            )  # `offer` does not hear of a local hit of less than a block

    def _look_ahead(self) -> None:
        while self._unasked and not self._lookups.silent and self._lookups.has_room(early=True):
            followed = self._requests[next(iter(self._unasked))]
            if not self._sharing.knows(followed.request):
                return
            del self._unasked[followed.request.request_id]
            self._set_scope(followed, self._sharing.scope_of(followed.request))
            has_keys = followed.request.block_hashes or (
                followed.decode and followed.decode.handoff
            )
            if followed.scope and followed.may_load and has_keys:
                self._ask(followed)

    def _ask(self, followed: Followed) -> None:
        request, decode, scope = followed.request, followed.decode, followed.scope
        assert scope
        if decode and decode.handoff:
            decode.presented = True
            self._lookups.start(
                request.request_id, self._handoff_wants(followed, decode.handoff), decode.ticket
            )
            return

        def wants(name: str | None = None) -> list[Want]:
            return planner.wants(
                self._sizes, scope.namespaces(name), request.block_hashes, request.num_tokens
            )

        former_name = None if request.mm_features else scope.era.former_name
        self._lookups.start(
            request.request_id, wants(), former=wants(former_name) if former_name else ()
        )

    def _find(self, followed: Followed) -> Hit | int | None:
        """The hit, 0 if there can be none, or None while it is awaited. A ticket that misses leaves a lookup to try."""
        request_id, lookups, story = followed.request.request_id, self._lookups, followed.story
        lookups.refresh(request_id)
        if request_id not in lookups:
            if lookups.silent:
                story.miss = "silent_daemon"
                return 0
            if not lookups.has_room(early=False):
                return None
            self._ask(followed)
        if not lookups.is_settled(request_id):
            return None
        hit = None if lookups.silent else lookups.hit(request_id)
        story.lookup_seconds = lookups.seconds(request_id)
        story.miss = hit.reason if hit else "silent_daemon" if lookups.silent else "no_daemon"
        if followed.decode and followed.decode.presented and not (hit and hit.tokens):
            self._count_handoff(followed, story.miss)
            followed.decode = None
            lookups.close(request_id)
            return self._find(followed)
        return hit or 0

    def _claim(self, followed: Followed, hit: Hit) -> int | None:
        """Less than a block is not worth the steps that a load takes, unless a prefill was spent on it."""
        handoff = followed.decode and followed.decode.handoff
        hit_tokens, least = (
            (handoff.tokens, 1) if handoff else (hit.tokens, self._sizes.block_tokens)
        )
        work = self._sizes, followed.request.num_tokens, followed.local_tokens, hit_tokens, least
        tokens = planner.offer(*work, self.holds.room)
        if tokens < planner.offer(*work, self._sizes.engine_blocks):
            # Copies are about to give blocks back. Wait for those under way now, but not for later ones.
            followed.behind_job = followed.behind_job or self.holds.newest_job
            if self.holds.awaits(followed.behind_job):
                return None
            followed.story.miss = "hold_limit"
        return tokens

    def _note_hit(self, followed: Followed, hit: Hit, claimed_tokens: int) -> None:
        handoff = followed.decode and followed.decode.handoff
        if handoff and claimed_tokens:
            followed.story.handoff = "loading"
        elif handoff:
            self._count_handoff(
                followed, "hit" if followed.local_tokens >= handoff.tokens else "hold_limit"
            )
        tokens = handoff.tokens if handoff else hit.tokens
        if not self._lookups.is_former(
            followed.request.request_id
        ):  # or they are stored again, under the new name
            followed.stored_blocks = [tokens // group.block_tokens for group in self._sizes.groups]
        if followed.story.miss == "hold_limit":
            self._tally.counts["trimmed_hits"] += 1
            self._log.warning(
                "a hit was cut short: copies may hold only %d more of the engine's blocks",
                self.holds.room,
            )

    def _load(self, followed: Followed, tokens: int) -> None:
        request_id, story, scope = followed.request.request_id, followed.story, followed.scope
        assert scope
        target = scope.target(
            followed.request, scope.era.former_name if self._lookups.is_former(request_id) else None
        )
        hit = self._lookups.hand_over(request_id)
        self._loading.add(followed.request)
        ranges = planner.load_ranges(
            self._sizes, followed.local_tokens, followed.local_tokens + tokens
        )
        table = self._manager.get_block_ids(request_id)
        parts = [
            LoadPart(group, each.start, table[group][each.start : each.stop])
            for group, each in enumerate(ranges)
        ]
        block_ids, hit_id = [each for part in parts for each in part.block_ids], hit.id
        if stores.NULL_BLOCK in block_ids or (
            tokens != followed.offered_tokens and not self._sizes.is_plain
        ):
            hit_id ^= 1  # vLLM has taken another prefix than the one offered, so the load must fail
        job = self.holds.take(block_ids, hit)
        self._jobs.loads.append(LoadJob(job, hit.boot, target, request_id, hit_id, parts))
        peer = min(tokens, hit.peer_tokens)
        disk = min(tokens - peer, hit.disk_tokens)
        story.loaded, story.peer = (
            {"host": tokens - peer - disk, "disk": disk, "peer": peer},
            hit.peer,
        )
        followed.load_started = time.monotonic()

    def _end_load(self, followed: Followed, *, succeeded: bool) -> None:
        story = followed.story
        if story.handoff == "loading":
            self._count_handoff(
                followed, "failed" if not succeeded else "hold_limit" if story.miss else "hit"
            )
        if succeeded:
            self._tally.counts.update(
                {f"hit_tokens/{source}": tokens for source, tokens in story.loaded.items()}
            )
        else:
            self._tally.counts["failed_loads"] += 1
            followed.may_load, followed.stored_blocks = False, [0] * len(self._sizes.groups)
            story.loaded, story.miss = {}, "load_failed"

    def _store(self, followed: Followed, computed_tokens: int, states: stores.States) -> None:
        request, prefill = followed.request, followed.prefill
        if request.resumable:  # a streaming session may take back the last token that it sampled
            computed_tokens = min(computed_tokens, request.num_prompt_tokens)
            states = [each for each in states if each[2] <= request.num_prompt_tokens]
        if not (states or stores.is_due(self._sizes, followed, computed_tokens)):
            return
        if not followed.scope or not self._sharing.is_current(followed.scope, request):
            return
        if self._lookups.silent or (boot := self._client.boot) is None:
            return
        room = self.holds.room
        if request.request_id not in self._prefills:
            room -= sum(stores.owed(self._sizes, each) for each in self._prefills.values())
        plan = stores.StorePlan(
            self._sizes, followed, self._manager.get_block_ids(request.request_id), max(0, room)
        )
        plan.add_blocks(computed_tokens)
        if prefill and prefill.ticket and not prefill.stored:
            plan.add_tails(prefill, computed_tokens)
        plan.add_states(states)
        if plan.parts:
            job = self.holds.take([each for part in plan.parts for each in part.block_ids])
            listened_to = self._announcements or self._client.wants_tokens
            parts = (
                [self._describe(followed, part) for part in plan.parts]
                if listened_to
                else plan.parts
            )
            self._jobs.stores.append(StoreJob(job, boot, followed.scope.target(request), parts))

    def _describe(self, followed: Followed, part: StorePart) -> StorePart:
        if followed.prefill and part.hashes == [followed.prefill.handoff.tail]:
            return part
        lora = followed.request.lora_request
        about = About(
            b"", lora and lora.name[:1024], *self._manager.kv_cache_event_metadata[part.group]
        )
        return describe(part, followed.request, self._sizes.groups[part.group].block_tokens, about)

    def _count_handoff(self, followed: Followed, outcome: str) -> None:
        followed.story.handoff = outcome
        self._tally.counts[f"handoffs/{outcome}"] += 1

    def _handoff_wants(self, followed: Followed, handoff: Handoff) -> list[Want]:
        assert followed.scope
        hashes = followed.request.block_hashes
        return planner.handoff_wants(
            self._sizes, followed.scope.namespaces(), hashes, handoff.tokens, handoff.tail
        )
