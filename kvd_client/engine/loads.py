"""From a lookup to an offer of tokens, and from the offer to a load job.

A decode request presents its ticket first. If that misses, it gets an ordinary lookup like any
other request. The offer is the part of the hit that adds to the engine's own prefix cache, if
`costs.py` finds that worth loading. When the engine has allocated blocks for it, the hit passes
from the lookup to the job, and is released when the job has ended.

What must stay true:

- An offer never blocks. While the answer is unknown, the engine is told to ask again.
- Once the engine has claimed tokens it waits for a load, so a job is made even if it must fail.
- A layerwise load is of whole blocks that are in the pool, and goes to the workers in one piece.
"""

import logging
import time
from collections import Counter
from typing import NamedTuple

from ..caller import Caller
from ..hits import Hit
from . import planner
from .bursts import SharedLoads
from .costs import Costs
from .handoffs import wants_of_handoff
from .holds import EngineBlocks, Holds
from .jobs import NULL_BLOCK, JobReports, LoadJob, LoadKind, LoadPart, LoadRefusal, Target
from .log import Throttled
from .lookups import Lookups
from .request import StartedLoad, TrackedRequest
from .trace import HandoffOutcome, MissReason, Tier

_NOT_A_TICKET = "malformed"


class _Answer(NamedTuple):
    hit: Hit | None  # None if the daemon is absent or silent


class Loads:
    def __init__(
        self,
        client: Caller,
        sizes: planner.Sizes,
        lookups: Lookups,
        holds: Holds,
        blocks: EngineBlocks,
        costs: Costs,
        counts: Counter[str],
        log: logging.Logger,
    ) -> None:
        self.is_layerwise = False  # where a hit allows it
        self._client = client
        self._sizes = sizes
        self._lookups = lookups
        self._holds = holds
        self._blocks = blocks
        self._costs = costs
        self._shared = SharedLoads(sizes)
        self._timed: dict[int, dict[Tier, int]] = {}  # the tokens of loads under way, by job
        self._step = 0
        self._counts = counts
        self._throttled = Throttled(log)

    def look_up(self, request: TrackedRequest) -> None:
        key_space = request.key_space
        assert key_space
        decode = request.decode
        if decode and decode.handoff:
            decode.is_presented = True
            wants = wants_of_handoff(self._sizes, request, decode.handoff)
            # The daemon hears of a missing or bad ticket too, so that it counts the miss.
            ticket = decode.ticket or (_NOT_A_TICKET if decode.is_malformed else "")
            self._lookups.start_with_ticket(request.id, key_space, wants, ticket)
        else:
            hashes = request.hashes
            if request.most_loaded_tokens is not None:
                end = request.offer.local_tokens + request.most_loaded_tokens
                hashes = hashes[: end // self._sizes.hash_tokens]
            self._lookups.start(request.id, key_space, hashes, request.tokens)

    def offer(self, request: TrackedRequest, local_tokens: int) -> int | None:
        """The tokens that a load would add to `local_tokens`, or None to be asked again."""
        has_other_limit = request.most_loaded_tokens and local_tokens != request.offer.local_tokens
        if has_other_limit and request.incoming_handoff is None:
            self._lookups.close(request.id)
        request.offer.local_tokens = local_tokens
        request.offer.declined = None
        if request.key_space is None:
            request.trace.miss = MissReason.CHANGED_WEIGHTS
            return 0
        if not request.may_load:
            return 0
        missing_tokens = request.tokens - 1 - local_tokens
        is_handoff = request.incoming_handoff is not None
        if missing_tokens < self._sizes.block_tokens and not is_handoff:
            return 0
        if self._shared.should_wait(request):
            return None
        if not (is_handoff or self._could_pay(missing_tokens)):
            # No hit could pay, so the request does not even wait for the answer.
            request.offer.declined = MissReason.CHEAPER_TO_COMPUTE
            return 0
        answer = self._find(request)
        if answer is None:
            tokens = None
        elif answer.hit is None:
            tokens = 0
        else:
            tokens = self._claim(request, answer.hit)
        request.offer.tokens = tokens or 0
        return tokens

    def note_admission(self, request: TrackedRequest, claimed_tokens: int) -> None:
        """Records what the request's hit, if it has one, says of the daemon's contents."""
        request.trace.note_admission()
        if request.latest_load is None:
            request.trace.local_tokens = request.offer.local_tokens
        if request.offer.declined is MissReason.CHEAPER_TO_COMPUTE:
            self._costs.note_skipped_hit()
        hit = self._lookups.hit(request.id)
        if hit is None:
            return
        handoff = request.incoming_handoff
        if handoff and claimed_tokens:
            request.trace.handoff = HandoffOutcome.LOADING
        elif handoff and request.offer.local_tokens >= handoff.tokens:
            self._count_handoff(request, HandoffOutcome.HIT)
        elif handoff:
            self._count_handoff(request, HandoffOutcome.HOLD_LIMIT)
        # Blocks that were found under the former name are stored again, under the present one.
        if not self._lookups.is_former(request.id):
            tokens = handoff.tokens if handoff else hit.tokens
            request.stored_blocks = [tokens // group.block_tokens for group in self._sizes.groups]
        request.shared_tokens = hit.shared_tokens
        if request.offer.declined and self._tokens_to_add(request, hit):
            self._note_declined(request, request.offer.declined)

    def start(self, request: TrackedRequest, tokens: int) -> LoadJob:
        """Makes the job that loads `tokens` into the blocks that the engine has just allocated."""
        target = self._target(request)
        hit = self._lookups.hand_over(request.id)
        parts = self._parts(request, tokens)
        block_ids = [block_id for part in parts for block_id in part.block_ids]
        # A window or a state is good only for the very position that was offered.
        has_moved = tokens != request.offer.tokens and not self._sizes.is_plain
        refusal = LoadRefusal.OTHER_PREFIX if has_moved or NULL_BLOCK in block_ids else None
        number = self._holds.take(block_ids, hit)

        by_tier = tokens_by_tier(hit, tokens)
        is_handoff = request.incoming_handoff is not None
        kind = LoadKind.LAYERWISE if request.offer.is_layerwise else LoadKind.WHOLE
        is_timed = kind is LoadKind.WHOLE and not is_handoff  # which may wait for its prefill
        # The steps are to show what a load costs beyond its copy, so none from afar counts.
        counts_steps = is_timed and not hit.arriving and self._costs.running_requests > 0
        step = self._step if counts_steps else None
        request.latest_load = StartedLoad(
            time.monotonic(), target.namespace, step, by_tier, is_handoff
        )
        request.trace.loaded_tokens = by_tier
        request.trace.peer = hit.peer or None
        if kind is LoadKind.WHOLE:
            local_tokens = request.offer.local_tokens
            self._shared.lead(request, local_tokens, local_tokens + tokens)
        if is_timed:
            self._timed[number] = by_tier
        return LoadJob(number, hit.boot, target, request.id, hit.id, parts, refusal, kind)

    def end(self, request: TrackedRequest, *, succeeded: bool) -> None:
        load = request.latest_load
        assert load
        request.trace.load_seconds = time.monotonic() - load.started_at
        if load.is_handoff and not succeeded:
            self._count_handoff(request, HandoffOutcome.FAILED)
        elif load.is_handoff:
            self._count_handoff(request, HandoffOutcome.HIT)
        if succeeded and load.step is not None:
            self._costs.note_load_steps(self._step - load.step)
        if succeeded:
            for tier, tokens in load.tokens.items():
                self._counts[f"hit_tokens/{tier}"] += tokens
            by_name = {tier.value: tokens for tier, tokens in load.tokens.items()}
            self._client.report_load(load.namespace, by_name)
        else:
            self._counts["failed_loads"] += 1
            request.may_load = False
            request.forget_stored_blocks()
            request.trace.loaded_tokens = {}
            request.trace.miss = MissReason.LOAD_FAILED

    def update(self, reports: JobReports) -> None:
        for job in reports.ended:
            by_tier = self._timed.pop(job, None)
            if by_tier and job in reports.load_seconds:
                seconds = reports.load_seconds[job]
                self._costs.note_copy(_farthest(by_tier), sum(by_tier.values()), seconds)

    def end_step(self) -> None:
        self._step += 1
        self._shared.end_step()

    def _find(self, request: TrackedRequest) -> _Answer | None:
        """Returns None while the daemon's answer is awaited."""
        lookups = self._lookups
        lookups.refresh(request.id)
        if request.id not in lookups:
            if lookups.silent:
                request.trace.miss = MissReason.SILENT_DAEMON
                return _Answer(None)
            if not lookups.has_room(early=False):
                return None
            self.look_up(request)
        if not lookups.is_settled(request.id):
            return None

        is_silent = lookups.silent
        hit = None if is_silent else lookups.hit(request.id)
        if hit:
            reason = hit.reason
        else:
            reason = MissReason.SILENT_DAEMON if is_silent else MissReason.NO_DAEMON
        request.trace.note_lookup(*lookups.timing(request.id))
        request.trace.miss = reason or None

        is_miss = hit is None or hit.tokens == 0
        if is_miss and request.decode and request.decode.is_presented:
            # The ticket has missed, but an ordinary lookup may still find some of the prompt.
            self._count_handoff(request, reason)
            request.decode = None
            lookups.close(request.id)
            return self._find(request)
        return _Answer(hit)

    def _claim(self, request: TrackedRequest, hit: Hit) -> int:
        """The tokens of the hit to offer."""
        offer = request.offer
        tokens = self._tokens_to_add(request, hit)
        if not tokens:
            return 0
        offer.is_layerwise = self._can_load_layerwise(request, hit, tokens)
        if self._holds.is_stuck:
            offer.declined = MissReason.HOLD_LIMIT
        elif not (request.incoming_handoff or self._is_worth_loading(request, hit, tokens)):
            offer.declined = MissReason.CHEAPER_TO_COMPUTE
        return 0 if offer.declined else tokens

    def _tokens_to_add(self, request: TrackedRequest, hit: Hit) -> int:
        """Less than a block is never worth a load, unless a prefill has computed it."""
        sizes = self._sizes
        handoff = request.incoming_handoff
        return planner.offer(
            sizes,
            request.tokens,
            request.offer.local_tokens,
            hit_tokens=handoff.tokens if handoff else hit.tokens,
            least=1 if handoff else sizes.block_tokens,
            room=sizes.engine_blocks,
        )

    def _could_pay(self, tokens: int) -> bool:
        return self._costs.is_worth_loading(tokens, tier=None, is_layerwise=self.is_layerwise)

    def _is_worth_loading(self, request: TrackedRequest, hit: Hit, tokens: int) -> bool:
        tier = _farthest(tokens_by_tier(hit, tokens))
        return self._costs.is_worth_loading(tokens, tier, is_layerwise=request.offer.is_layerwise)

    def _can_load_layerwise(self, request: TrackedRequest, hit: Hit, tokens: int) -> bool:
        """A layer writes its new KV before it waits, so no block may be both loaded and written.

        The whole batch waits for such a load, so it must not wait for a peer or a disk in turn.
        """
        local_tokens = request.offer.local_tokens
        end = local_tokens + tokens
        if not self.is_layerwise or request.incoming_handoff or hit.arriving or end != hit.tokens:
            return False
        return (
            sum(map(len, planner.load_ranges(self._sizes, local_tokens, end))) <= self._holds.room
        )

    def _note_declined(self, request: TrackedRequest, reason: MissReason) -> None:
        request.trace.miss = reason
        if reason is MissReason.CHEAPER_TO_COMPUTE:
            self._counts["skipped_hits"] += 1
        else:
            self._counts["trimmed_hits"] += 1
            self._throttled.warning(
                "a hit was not loaded: overdue copies hold too many of the engine's blocks"
            )

    def _target(self, request: TrackedRequest) -> Target:
        key_space = request.key_space
        assert key_space
        if key_space.former and self._lookups.is_former(request.id):
            return Target(key_space.former[0].name, key_space.salt)
        return Target(key_space.name, key_space.salt)

    def _parts(self, request: TrackedRequest, tokens: int) -> list[LoadPart]:
        local_tokens = request.offer.local_tokens
        is_handoff = request.incoming_handoff is not None
        ranges = planner.load_ranges(
            self._sizes, local_tokens, local_tokens + tokens, is_handoff=is_handoff
        )
        return [
            LoadPart(group, blocks.start, self._blocks.ids(request.id, group, blocks))
            for group, blocks in enumerate(ranges)
            if blocks
        ]

    def _count_handoff(self, request: TrackedRequest, outcome: HandoffOutcome | str) -> None:
        request.trace.handoff = outcome
        self._counts[f"handoffs/{outcome}"] += 1


def _farthest(by_tier: dict[Tier, int]) -> Tier:
    return next(tier for tier in reversed(Tier) if by_tier[tier])


def tokens_by_tier(hit: Hit, tokens: int) -> dict[Tier, int]:
    """The farthest tier has the end of the hit, which is the part that is loaded."""
    from_store = min(tokens, hit.shared_store_tokens)
    from_peer = min(tokens - from_store, hit.peer_tokens)
    from_disk = min(tokens - from_store - from_peer, hit.disk_tokens)
    return {
        Tier.HOST: tokens - from_store - from_peer - from_disk,
        Tier.DISK: from_disk,
        Tier.PEER: from_peer,
        Tier.SHARED: from_store,
    }
