"""Jobs on their way to the workers.

The daemon may have only so many of the engine's blocks at a time (see `holds.py`). A job that does
not fit waits here, and goes out in pieces as earlier copies end. So a prompt can be larger than
that limit, and a frozen daemon still ties up no more than the limit. Loads go first, then the
stores of hand-offs, and then other stores.

What must stay true:

- Every load reaches the workers in the end, since the engine waits for its result. If it has to be
  given up, what is left of it goes out with a refusal.
- A load has one piece under way at a time, and its last piece carries the result.
- Blocks wait here only while copies make progress. Otherwise they go back to the engine.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from .holds import Holds
from .jobs import JobReports, LoadJob, LoadKind, LoadRefusal, StoreJob, blocks_of, split_parts
from .request import TrackedRequest

Note = TypeVar("Note")
"""Whatever a shim wants to get back with each piece of a job."""

# Ordinary stores are dropped once requests have stood still this long, with no copy ending.
_PATIENCE_SECONDS = 1.0


class Outgoing(NamedTuple, Generic[Note]):
    job: LoadJob | StoreJob
    note: Note


@dataclass(eq=False)
class _Waiting(Generic[Note]):
    request: TrackedRequest
    job: LoadJob | StoreJob  # what is left of it
    note: Note
    last_piece: int | None = None


class Outbox(Generic[Note]):
    def __init__(self, holds: Holds, on_dropped_store: Callable[[TrackedRequest], None]) -> None:
        self.is_out_of_patience = False  # If so, plan no ordinary store.
        self._holds = holds
        self._on_dropped_store = on_dropped_store
        self._ready: list[Outgoing[Note]] = []
        self._loads: list[_Waiting[Note]] = []
        self._handoffs: list[_Waiting[Note]] = []
        self._stores: list[_Waiting[Note]] = []
        self._stalled_since: float | None = None

    def put(self, request: TrackedRequest, job: LoadJob | StoreJob, note: Note) -> None:
        waiting = _Waiting(request, job, note)
        if isinstance(job, StoreJob):
            (self._handoffs if request.prefill else self._stores).append(waiting)
        elif job.kind is LoadKind.LAYERWISE or job.refusal:
            self._send(job, note)
        else:
            self._loads.append(waiting)

    def take(self, *, is_engine_stalled: bool, is_daemon_silent: bool) -> list[Outgoing[Note]]:
        """The jobs of this step. An engine is stalled if it has requests, and runs none."""
        self._holds.renew_hits()
        for queue in (self._loads, self._handoffs, self._stores):
            queue[:] = [waiting for waiting in queue if not self._advance(waiting)]
        if is_daemon_silent or self._holds.is_stuck:
            self._give_up()
        if not (is_engine_stalled and self._stores):
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        elif time.monotonic() > self._stalled_since + _PATIENCE_SECONDS:
            self.is_out_of_patience = True
            self._drop_all(self._stores)
        ready = self._ready
        self._ready = []
        return ready

    def update(self, reports: JobReports) -> None:
        if reports.ended:
            self._stalled_since = None
            self.is_out_of_patience = False
        if reports.overdue:
            self._give_up()
        for waiting in list(self._loads):
            if waiting.last_piece in reports.failed:
                self._refuse(waiting)

    def drop(self, request: TrackedRequest, job: StoreJob) -> None:
        """Gives up a store that has not been sent."""
        self._holds.give_back(job.number)
        self._on_dropped_store(request)

    def _advance(self, waiting: _Waiting[Note]) -> bool:
        """Sends as much of the job as fits. Returns whether that was all of it."""
        job = waiting.job
        is_load = isinstance(job, LoadJob)
        if is_load and waiting.last_piece is not None and waiting.last_piece in self._holds:
            return False
        room = self._holds.room
        if blocks_of(job) <= room:
            self._send(job, waiting.note)
            return True
        if room:
            waiting.last_piece = self._holds.split(job.number, room)
            piece, waiting.job = _split(job, room, waiting.last_piece)
            self._send(piece, waiting.note)
        return False

    def _send(self, job: LoadJob | StoreJob, note: Note) -> None:
        self._holds.send(job.number)
        self._ready.append(Outgoing(job, note))

    def _give_up(self) -> None:
        for waiting in list(self._loads):
            self._refuse(waiting)
        self._drop_all(self._handoffs)
        self._drop_all(self._stores)

    def _refuse(self, waiting: _Waiting[Note]) -> None:
        assert isinstance(waiting.job, LoadJob)
        self._loads.remove(waiting)
        self._send(replace(waiting.job, refusal=LoadRefusal.EARLIER_COPY), waiting.note)

    def _drop_all(self, queue: list[_Waiting[Note]]) -> None:
        for waiting in queue:
            assert isinstance(waiting.job, StoreJob)
            self.drop(waiting.request, waiting.job)
        queue.clear()


def _split(
    job: LoadJob | StoreJob, blocks: int, number: int
) -> tuple[LoadJob | StoreJob, LoadJob | StoreJob]:
    """The first blocks as a piece with this number, and the rest."""
    if isinstance(job, LoadJob):
        first_loads, other_loads = split_parts(job.parts, blocks)
        piece = replace(job, number=number, parts=first_loads, kind=LoadKind.PIECE)
        return piece, replace(job, parts=other_loads)
    first_stores, other_stores = split_parts(job.parts, blocks)
    return replace(job, number=number, parts=first_stores), replace(job, parts=other_stores)
