"""Loads a waiting request's prefix into the engine's prefix cache.

A `Prefetch` goes through these steps on every rank, and the engine polls it between them:

1. Each daemon's leader looks the prompt up, and waits until the engine has room for the hit.
2. The ranks take the minimum of their `proposal`s, and `accept` it.
3. The engine allocates pages, and each rank `load`s its shard into them.
4. If every rank has succeeded, the engine adds the pages to its prefix cache.

A request whose hit is being loaded for another waits for that load, and then needs none of its own.

What must stay true:

- A load ends only when the daemon has answered or died. A frozen daemon can wake up and write, so
  at its deadline the request goes on without it, but its pages stay allocated.
- The engine locks a request's own prefix while its prefetch is open. So a prefetch stops waiting
  when a running request needs that memory.
- A load fails if the weights have changed since its lookup.
"""

import itertools
import logging
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ...cache import Cache
from ...client import Client
from ...futures import Future
from ...hits import Hit
from ...wire import NO_PAGE
from ..copies import deadline_for
from ..loads import tokens_by_tier
from ..log import Throttled
from ..lookups import Lookups
from ..options import Options
from ..planner import Sizes
from ..trace import MissReason, RequestTrace
from .line import Claim, Line, Prompt
from .place import Place
from .room import Room, is_short, poll

_NO_SAY = (1 << 63) - 1


class _Step(Enum):
    UNSENT = auto()  # Too many other lookups are open.
    LOOKING_UP = auto()
    DECIDED = auto()
    LOADING = auto()
    ENDED = auto()


@dataclass(eq=False)
class Prefetches:
    """What the prefetches of one rank have in common."""

    client: Client
    lookups: Lookups
    room: Room
    place: Place
    sizes: Sizes  # in blocks of kvd's
    page_tokens: int
    options: Options
    log: logging.Logger
    cache: Cache | None = None  # of the present weights

    def __post_init__(self) -> None:
        self.throttled = Throttled(self.log)
        self.numbers = itertools.count()
        self.line = Line(self.sizes, self.room)
        self.unsent: dict[str, None] = {}  # the names of lookups, oldest first
        self.loading: weakref.WeakSet[Prefetch] = weakref.WeakSet()

    def start(self, prompt: Prompt) -> "Prefetch":
        assert self.cache
        self.lookups.end_step()
        return Prefetch(self, self.cache, prompt)

    def no_proposal(self) -> list[int]:
        """For a rank whose prefetch the engine has given up."""
        return [0, *[_NO_SAY] * (2 * self.place.daemons)]

    def wait(self) -> None:
        """Returns when every load has ended or missed its deadline."""
        for prefetch in list(self.loading):
            prefetch.wait()


class Prefetch:
    """The engine drops it once every rank has ended it, and its claim on memory ends with that."""

    def __init__(self, common: Prefetches, cache: Cache, prompt: Prompt) -> None:
        self._all = common
        self._cache = cache
        self._prompt = prompt
        self._name = str(next(common.numbers))
        self._block_tokens = common.sizes.block_tokens
        self._step = _Step.UNSENT
        self._blocks = 0  # from the start of the prompt to the end of the load
        self._hit: Hit | None = None  # on a leader
        self._claim: Claim | None = None  # likewise
        self._hit_name = (0, 0)  # its boot id and its id, on every rank
        self._followed: RequestTrace | None = None  # of a request that loads the same hit
        self._is_cancelled = False
        self._has_loaded = False
        self._reply: Future[None] | None = None  # to the ping or the load
        self._load_started_at = 0.0
        self._deadline = 0.0
        self._trace = RequestTrace(local_tokens=prompt.local_tokens)
        if self._all.lookups.silent:
            self._decide(0, MissReason.SILENT_DAEMON)
        elif self._all.place.is_leader:
            self._all.unsent[self._name] = None
            self._send_lookup()
        else:  # The reply tells this rank the daemon's clock, which its stores will need.
            self._reply = self._all.client.ping()
            self._decide(len(prompt.keys))

    def done(self) -> bool:
        """Whether the ranks may agree on it, or after `load`, whether its pages are safe."""
        if self._step in (_Step.UNSENT, _Step.LOOKING_UP):
            self._poll_leader()
        elif self._step is _Step.LOADING:
            self._poll_load()
        elif self._reply:
            self._reply.done()
        return self._step in (_Step.DECIDED, _Step.ENDED)

    def result(self) -> "Prefetch | bool":
        """Itself for the ranks to agree on, or after `load`, whether the pages hold the prefix."""
        if self._step is _Step.DECIDED:
            return self
        return self._has_loaded and self._is_wanted()

    def cancel(self) -> bool:
        """The engine no longer wants the prefix. That cannot stop a copy."""
        self._is_cancelled = True
        if self._step not in (_Step.LOADING, _Step.ENDED):
            self._trace.miss = self._reason_for_waiting()
            self._end()
        return self._step is _Step.ENDED

    def cancelled(self) -> bool:
        return self._is_cancelled and self._step is _Step.ENDED

    def proposal(self) -> list[int]:
        """The blocks that this rank can have, and then the name of each daemon's hit."""
        place = self._all.place
        proposal = self._all.no_proposal()
        proposal[0] = self._blocks if self._is_wanted() else 0
        if self._hit:
            proposal[1 + 2 * place.daemon] = self._hit.boot
            proposal[2 + 2 * place.daemon] = self._hit.id
        return proposal

    def accept(self, agreed: Sequence[int]) -> int:
        """Takes the minimum of the proposals, and returns the number of pages to allocate."""
        daemon = self._all.place.daemon
        if agreed[0] < self._blocks:
            self._trace.miss = MissReason.OTHER_NODE
        self._blocks = agreed[0]
        self._hit_name = (agreed[1 + 2 * daemon], agreed[2 + 2 * daemon])
        if not self._new_tokens(self._blocks):
            self._end()
        return self._new_tokens(self._blocks) // self._all.page_tokens

    def load(self, page_ids: Sequence[int]) -> None:
        """The engine may have the first pages of the first block already."""
        first_block, local_tokens = divmod(self._prompt.local_tokens, self._block_tokens)
        skipped = [NO_PAGE] * (local_tokens // self._all.page_tokens)
        nbytes = (self._blocks - first_block) * self._cache.namespace.entry_bytes
        self._load_started_at = time.monotonic()
        self._deadline = deadline_for(nbytes, self._all.options.copy_timeout)
        self._reply = self._cache.load(self._hit_name, [*skipped, *page_ids], start=first_block)
        self._all.loading.add(self)
        if self._claim:
            self._claim.allocated_tokens = self._new_tokens(self._blocks)
        self._step = _Step.LOADING

    def wait(self) -> None:
        if self._step is _Step.LOADING and self._reply:
            self._reply.wait(max(0.0, self._deadline - time.monotonic()))

    def _is_wanted(self) -> bool:
        return not self._is_cancelled and self._cache is self._all.cache

    def _new_tokens(self, blocks: int) -> int:
        return max(0, blocks * self._block_tokens - self._prompt.local_tokens)

    def _reason_for_waiting(self) -> MissReason:
        is_unanswered = self._name in self._all.lookups and not self._all.lookups.hit(self._name)
        if self._cache is not self._all.cache:
            return MissReason.CHANGED_WEIGHTS
        return MissReason.SILENT_DAEMON if is_unanswered else MissReason.HOLD_LIMIT

    def _poll_leader(self) -> None:
        if self._step is _Step.UNSENT:
            self._send_lookup()
        if self._step is _Step.LOOKING_UP:
            self._poll_lookup()
        locks_memory = self._step is not _Step.DECIDED and self._prompt.local_tokens
        if locks_memory and is_short(self._all.room, self._block_tokens):
            self._decide(0, MissReason.HOLD_LIMIT)

    def _send_lookup(self) -> None:
        lookups = self._all.lookups
        prompt = self._prompt
        if next(iter(self._all.unsent)) != self._name:
            return
        if lookups.silent:
            self._decide(0, MissReason.SILENT_DAEMON)
        elif lookups.has_room(early=False):
            del self._all.unsent[self._name]
            lookups.start(self._name, prompt.key_space, prompt.keys, prompt.tokens)
            self._step = _Step.LOOKING_UP

    def _poll_lookup(self) -> None:
        lookups = self._all.lookups
        lookups.refresh(self._name)
        if self._name in lookups and not lookups.is_settled(self._name):
            return
        hit = lookups.hit(self._name)
        if hit is None:
            self._decide(0, MissReason.SILENT_DAEMON if lookups.silent else MissReason.NO_DAEMON)
            return
        self._trace.note_lookup(*lookups.timing(self._name))
        self._trace.miss = hit.reason
        self._consider(hit)

    def _consider(self, hit: Hit) -> None:
        """Decides how much of the hit to load, or leaves that to a later poll."""
        new_tokens = self._new_tokens(hit.blocks)
        claim = self._all.line.claim_on(self._prompt, hit.blocks) if new_tokens else None
        if not new_tokens:
            self._decide(0)
        elif new_tokens < (self._all.options.min_hit_tokens or 0):
            self._decide(0, MissReason.CHEAPER_TO_COMPUTE)
        elif self._all.lookups.silent:
            self._decide(0, MissReason.SILENT_DAEMON)
        elif claim:
            self._followed = claim.trace
            self._all.line.leave(self._name)
        elif self._followed:
            self._decide(0, None if self._followed.loaded_tokens else self._followed.miss)
        else:
            blocks = self._all.line.blocks_for(self._name, self._prompt, hit.blocks)
            if blocks is not None:
                self._decide(blocks, MissReason.HOLD_LIMIT if blocks < hit.blocks else None)

    def _decide(self, blocks: int, miss: str | None = None) -> None:
        self._blocks = blocks if self._new_tokens(blocks) else 0
        self._trace.miss = miss or self._trace.miss
        self._leave_queues()
        self._step = _Step.DECIDED
        if self._blocks and self._all.place.is_leader:
            self._hit = self._all.lookups.hand_over(self._name)
            self._claim = self._all.line.claim(self._prompt, blocks, self._trace)

    def _poll_load(self) -> None:
        assert self._reply
        if not poll(self._reply, self._deadline, self._all.room, self._block_tokens):
            if time.monotonic() >= self._deadline:
                self._all.lookups.missed_deadline()
            return
        self._trace.load_seconds = time.monotonic() - self._load_started_at
        error = self._reply.exception()
        if error:
            self._all.throttled.warning("a load failed: %s", error)
        self._has_loaded = not error
        if not self._has_loaded or not self._is_wanted():
            self._trace.miss = MissReason.LOAD_FAILED
        elif self._hit and self._all.place.rank == 0:
            self._trace.loaded_tokens = tokens_by_tier(self._hit, self._new_tokens(self._blocks))
            by_name = {tier.value: tokens for tier, tokens in self._trace.loaded_tokens.items()}
            self._all.client.report_load(self._cache.namespace.name, by_name)
        self._end()

    def _leave_queues(self) -> None:
        self._all.unsent.pop(self._name, None)
        self._all.line.leave(self._name)

    def _end(self) -> None:
        """A hit that every rank has loaded is unpinned by those loads."""
        self._step = _Step.ENDED
        self._leave_queues()
        self._all.lookups.close(self._name)
        if self._hit and not self._has_loaded:
            self._hit.release()
        if self._all.options.log_requests and self._all.place.rank == 0:
            line = self._trace.line(self._prompt.tokens)
            self._all.log.info("kvd request %s: %s", self._prompt.request_id, line)
