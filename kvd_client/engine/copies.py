"""A worker's copies under way, with their deadlines.

A copy has two endings. Its request learns the result when the copy ends or misses its deadline,
whichever comes first, so that a frozen daemon holds no request up. Its blocks are free only when
the daemon has really answered or died.

What must stay true:

- Every job is reported as ended exactly once, even one for which this rank had nothing to copy.
- Every load has exactly one result. One that was overdue has failed, however it ends.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..futures import Future
from ..layout import Namespace
from .jobs import JobReports, LoadJob, LoadKind, LoadRefusal, StoreJob
from .log import Throttled

_SLOWEST_BYTES_PER_SECOND = 100e6  # A deadline allows for this speed on top of the timeout.


@dataclass
class EndedLoads:
    """Request ids."""

    succeeded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)


@dataclass
class _Copy:
    futures: list[Future[Any]]
    deadline: float
    load: LoadJob | None = None  # None for a store
    refusal: LoadRefusal | None = None
    started_at: float = field(default_factory=time.monotonic)
    seconds: float = 0.0  # until the last poll that found it under way
    is_overdue: bool = False

    def trouble(self) -> Exception | LoadRefusal | None:
        """Why the copy has failed, once all its futures are done."""
        return first_error(self.futures) or self.refusal


class Copies:
    def __init__(
        self, namespaces: Sequence[Namespace | None], timeout: float, log: logging.Logger
    ) -> None:
        """`namespaces` gives the size of the entries of each cache group that the node has."""
        self._entry_bytes = [namespace.entry_bytes if namespace else 0 for namespace in namespaces]
        self._timeout = timeout
        self._copies: dict[int, _Copy] = {}  # by job
        self._reports = JobReports()
        self._throttled = Throttled(log)

    @property
    def jobs(self) -> set[int]:
        """The numbers of the jobs that have not ended."""
        return set(self._copies)

    def add_load(self, job: LoadJob, futures: list[Future[Any]]) -> None:
        self._copies[job.number] = _Copy(futures, self._deadline(job), job, job.refusal)

    def add_store(self, job: StoreJob, futures: list[Future[Any]]) -> None:
        self._copies[job.number] = _Copy(futures, self._deadline(job))

    def deadline_of(self, job: int) -> float:
        return self._copies[job].deadline

    def spoil(self, job: int, refusal: LoadRefusal) -> None:
        """Makes a load count as failed, however it ends."""
        self._copies[job].refusal = refusal

    def poll(self) -> EndedLoads:
        """Returns the loads that have ended or missed their deadline since the last call."""
        loads = EndedLoads()
        now = time.monotonic()
        for job, copy in list(self._copies.items()):
            if all(future.done() for future in copy.futures):
                del self._copies[job]
                self._reports.ended.append(job)
                if not copy.is_overdue:
                    self._conclude(copy, copy.trouble(), loads)
                continue
            copy.seconds = now - copy.started_at
            if now >= copy.deadline and not copy.is_overdue:
                copy.is_overdue = True
                self._reports.overdue.append(job)
                self._conclude(copy, "the daemon missed its deadline", loads)
        return loads

    def take_reports(self) -> JobReports:
        """What `poll` has found since the last call, for the scheduler."""
        reports = self._reports
        self._reports = JobReports()
        return reports

    def wait(self, deadline: float) -> None:
        """Waits for the copies that are not overdue."""
        for copy in self._copies.values():
            if not copy.is_overdue:
                wait_for_all(copy.futures, deadline)

    def _deadline(self, job: LoadJob | StoreJob) -> float:
        nbytes = sum(len(part.block_ids) * self._entry_bytes[part.group] for part in job.parts)
        return deadline_for(nbytes, self._timeout)

    def _conclude(self, copy: _Copy, trouble: Exception | str | None, loads: EndedLoads) -> None:
        load = copy.load
        if load is None:
            if trouble is not None:
                self._throttled.warning("a store failed: %s", trouble)
            return
        if trouble is None:
            self._reports.load_seconds[load.number] = copy.seconds
        else:
            self._reports.failed.append(load.number)
            self._throttled.warning("a load failed: %s", trouble)
        if load.kind is LoadKind.WHOLE:
            (loads.succeeded if trouble is None else loads.failed).add(load.request_id)


def deadline_for(nbytes: int, timeout: float) -> float:
    """For a copy that starts now."""
    return time.monotonic() + timeout + nbytes / _SLOWEST_BYTES_PER_SECOND


def wait_for_all(futures: Iterable[Future[Any]], deadline: float) -> bool:
    """Whether all the futures are done by the deadline, which is on the monotonic clock."""
    return all(future.wait(max(0.0, deadline - time.monotonic())) for future in futures)


def first_error(futures: Iterable[Future[Any]]) -> Exception | None:
    """The futures must be done."""
    for future in futures:
        error = future.exception()
        if error:
            return error
    return None
