"""From a lookup to an offer of tokens, and from the offer to a load job.

A decode request presents its ticket first. If that misses, it gets an ordinary lookup like any
other request. The offer is the part of the hit that adds to the engine's own prefix cache and fits
within the limit on held blocks. When the engine has allocated blocks for it, the hit passes from
the lookup to the job, and is released when the job has ended.

What must stay true:

- An offer never blocks. While the answer is unknown, the engine is told to ask again.
- A request waits for room only behind the copies that were under way when it first lacked room.
- Once the engine has claimed tokens it waits for a load, so a job is made even if it must fail.
"""

import logging
import time
from collections import Counter
from typing import NamedTuple

from ..hits import Hit
from . import planner
from .handoffs import wants_of_handoff
from .holds import EngineBlocks, Holds
from .jobs import NULL_BLOCK, LoadJob, LoadPart, LoadRefusal, Target
from .log import Throttled
from .lookups import Lookups
from .request import StartedLoad, TrackedRequest
from .trace import HandoffOutcome, MissReason, Tier


class _Answer(NamedTuple):
    hit: Hit | None  # None if the daemon is absent or silent


class Loads:
    def __init__(
        self,
        sizes: planner.Sizes,
        lookups: Lookups,
        holds: Holds,
        blocks: EngineBlocks,
        counts: Counter[str],
        log: logging.Logger,
    ) -> None:
        self._sizes = sizes
        self._lookups = lookups
        self._holds = holds
        self._blocks = blocks
        self._counts = counts
        self._throttled = Throttled(log)

    def look_up(self, request: TrackedRequest) -> None:
        key_space = request.key_space
        assert key_space
        decode = request.decode
        if decode and decode.handoff:
            decode.is_presented = True
            wants = wants_of_handoff(self._sizes, request, decode.handoff)
            self._lookups.start_with_ticket(request.id, wants, decode.ticket)
            return
        wants = planner.wants(self._sizes, key_space.namespaces, request.hashes, request.tokens)
        former = []
        if key_space.former_name:
            namespaces = key_space.under(key_space.former_name)
            former = planner.wants(self._sizes, namespaces, request.hashes, request.tokens)
        self._lookups.start(request.id, wants, former)

    def offer(self, request: TrackedRequest, local_tokens: int) -> int | None:
        """The tokens that a load would add to `local_tokens`, or None to be asked again."""
        request.offer.local_tokens = local_tokens
        if request.key_space is None:
            request.trace.miss = MissReason.CHANGED_WEIGHTS
            return 0
        if not request.may_load:
            return 0
        missing_tokens = request.tokens - 1 - local_tokens
        if missing_tokens < self._sizes.block_tokens and not request.incoming_handoff:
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
        if request.latest_load is None:
            request.trace.local_tokens = request.offer.local_tokens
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
        if request.offer.is_trimmed:
            self._counts["trimmed_hits"] += 1
            self._throttled.warning(
                "a hit was cut short: copies may hold only %d more of the engine's blocks",
                self._holds.room,
            )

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

        by_tier = _tokens_by_tier(hit, tokens)
        is_handoff = request.incoming_handoff is not None
        request.latest_load = StartedLoad(time.monotonic(), by_tier, is_handoff)
        request.trace.loaded_tokens = by_tier
        request.trace.peer = hit.peer or None
        return LoadJob(number, hit.boot, target, request.id, hit.id, parts, refusal)

    def end(self, request: TrackedRequest, *, succeeded: bool) -> None:
        load = request.latest_load
        assert load
        request.trace.load_seconds = time.monotonic() - load.started_at
        if load.is_handoff and not succeeded:
            self._count_handoff(request, HandoffOutcome.FAILED)
        elif load.is_handoff and request.offer.is_trimmed:
            self._count_handoff(request, HandoffOutcome.HOLD_LIMIT)
        elif load.is_handoff:
            self._count_handoff(request, HandoffOutcome.HIT)
        if succeeded:
            for tier, tokens in load.tokens.items():
                self._counts[f"hit_tokens/{tier}"] += tokens
        else:
            self._counts["failed_loads"] += 1
            request.forget_stored_blocks()
            request.trace.loaded_tokens = {}
            request.trace.miss = MissReason.LOAD_FAILED

    def _find(self, request: TrackedRequest) -> _Answer | None:
        """Returns None while the daemon's answer is awaited."""
        lookups = self._lookups
        lookups.refresh(request.id)
        if request.id not in lookups:
            if lookups.silent:
                request.offer.is_trimmed = False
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
        request.offer.is_trimmed = False
        request.trace.lookup_seconds = lookups.seconds(request.id)
        request.trace.miss = reason or None

        is_miss = hit is None or hit.tokens == 0
        if is_miss and request.decode and request.decode.is_presented:
            # The ticket has missed, but an ordinary lookup may still find some of the prompt.
            self._count_handoff(request, reason)
            request.decode = None
            lookups.close(request.id)
            return self._find(request)
        return _Answer(hit)

    def _claim(self, request: TrackedRequest, hit: Hit) -> int | None:
        """The tokens of the hit to offer, or None if it is worth waiting for more room."""
        offer = request.offer
        handoff = request.incoming_handoff
        hit_tokens = handoff.tokens if handoff else hit.tokens
        # Less than a block is not worth the steps that a load takes, unless a prefill computed it.
        least = 1 if handoff else self._sizes.block_tokens

        def tokens_within(room: int) -> int:
            return planner.offer(
                self._sizes, request.tokens, offer.local_tokens, hit_tokens, least, room
            )

        tokens = tokens_within(self._holds.room)
        if tokens < tokens_within(self._sizes.engine_blocks):
            # Copies are about to give blocks back. Wait for those under way, but not for new ones.
            if not offer.behind_job:
                offer.behind_job = self._holds.newest_job
            if self._holds.awaits(offer.behind_job):
                return None
            offer.is_trimmed = True
            request.trace.miss = MissReason.HOLD_LIMIT
        return tokens

    def _target(self, request: TrackedRequest) -> Target:
        key_space = request.key_space
        assert key_space
        if key_space.former_name and self._lookups.is_former(request.id):
            return Target(key_space.former_name, key_space.salt)
        return Target(key_space.name, key_space.salt)

    def _parts(self, request: TrackedRequest, tokens: int) -> list[LoadPart]:
        local_tokens = request.offer.local_tokens
        ranges = planner.load_ranges(self._sizes, local_tokens, local_tokens + tokens)
        table = self._blocks.table(request.id)
        return [
            LoadPart(group, blocks.start, table[group][blocks.start : blocks.stop])
            for group, blocks in enumerate(ranges)
        ]

    def _count_handoff(self, request: TrackedRequest, outcome: HandoffOutcome | str) -> None:
        request.trace.handoff = outcome
        self._counts[f"handoffs/{outcome}"] += 1


def _tokens_by_tier(hit: Hit, tokens: int) -> dict[Tier, int]:
    from_peer = min(tokens, hit.peer_tokens)
    from_disk = min(tokens - from_peer, hit.disk_tokens)
    return {Tier.HOST: tokens - from_peer - from_disk, Tier.DISK: from_disk, Tier.PEER: from_peer}
