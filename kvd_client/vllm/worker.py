"""The worker half: hands the scheduler's jobs to the daemon, and reports each exactly once."""

import time
from dataclasses import dataclass
from typing import Any

from ..client import Cache
from ..errors import KvdError
from ..futures import Future
from ..layout import Namespace
from .adapters import LoadedAdapters
from .attachments import Attachments
from .loaded import LoadedWeights
from .log import Throttled, log
from .metadata import Jobs, LoadJob, Outcomes, Report, StoreJob, Target
from .namespace import Fields, Identity, name_of
from .options import Options
from .parallel import Share

_SLOWEST_BYTES_PER_SECOND = 100e6  # a deadline allows this much on top of `copy_timeout`


@dataclass
class _Copy:
    futures: list[Future[Any]]
    deadline: float
    request_id: str | None  # of a load
    overdue: bool = False
    refusal: str | None = None


@dataclass(frozen=True)
class Rank:
    """What a worker computes with."""

    number: int
    label: str
    identity: Identity
    weights: LoadedWeights
    adapters: LoadedAdapters


class WorkerHalf:
    def __init__(self, options: Options, memory: object, shares: list[Share], rank: Rank) -> None:
        self._timeout = options.copy_timeout
        self._client = options.connect()
        self._memory = memory
        self._shares = shares
        self._rank = rank
        self._copies: dict[int, _Copy] = {}
        self._outcomes = Outcomes()
        self._report: Report | None = None
        self._storing = True
        self._has_slept = False  # since the last step
        self._log = Throttled()
        name = name_of(rank.identity.at_start)
        self._namespaces = tuple(
            Namespace.of(name, share.loads, group) for group, share in enumerate(shares)
        )
        self._name = name
        self._current: Attachments | None = self._attach(name, rank.identity.at_start)
        self._move_to: Fields | None = None  # which waits while there is no KV cache to attach
        self._is_asleep = False
        self._former: Attachments | None = None  # from the first hit under the former name on
        self._retiring: list[tuple[Attachments, set[int]]] = []  # with the jobs that must end first
        self._leaving: list[Attachments] = []  # this step's jobs may still be for these
        self._report_attaches()

    def begin_step(self, jobs: Jobs) -> None:
        if jobs.move_to is not None:
            self._move_to = jobs.move_to
            self._move_if_awake()
        for lora_request in jobs.adapters_to_identify:
            self._rank.adapters.tell(lora_request)
        rank = self._rank
        if jobs.inquiry is not None and (not self._report or self._report.inquiry != jobs.inquiry):
            self._report = Report(
                jobs.inquiry, rank.number, rank.identity, self._namespaces, rank.weights.examine()
            )
        if rank.weights.was_written:
            self._outcomes.wants_inquiry = True
        elif jobs.inquiry is not None and self._report:
            self._outcomes.reports.append(self._report)

    def load(self, job: LoadJob) -> None:
        attachments = self._attachments_for(job.target, has_computed=False)
        loaders = attachments.loaders if attachments else {}
        futures = [
            loaders[part.group].load((job.boot, job.hit), part.block_ids, start=part.start)
            for part in job.parts
            if part.group in loaders
        ]
        self._follow(
            job,
            futures,
            job.request_id,
            None if attachments else "the weights or the adapter have changed",
        )

    def store(self, job: StoreJob) -> None:
        attachments = self._attachments_for(job.target, has_computed=True)
        is_intact = self._storing and not (job.predates_reset and self._has_slept)
        storers = attachments.storers if attachments and is_intact else {}
        futures = []
        for part in job.parts:
            if part.group in storers:
                share = self._shares[part.group]
                future = storers[part.group].store(
                    part.hashes,
                    part.block_ids,
                    parent=part.parent,
                    salt=job.target.salt,
                    boot=job.boot,
                    chained=part.chained,
                    turn=(
                        (share.turn + job.job) % share.turns,
                        share.turns,
                    ),  # rotated: most stores are one block
                    tokens=part.tokens,
                    extra_keys=part.extra_keys,
                    about=part.about,
                )
                futures.append(future)
        self._follow(job, futures)

    def end_step(self) -> None:
        self._has_slept = False
        while self._leaving:
            self._retiring.append((self._leaving.pop(), set(self._copies)))
        self._close_retired()

    def stop_storing(self) -> None:
        """For good: later steps build on the KV that is missing."""
        self._storing = False
        self._outcomes.stopped_storing = True
        log.warning("a forward pass failed, so this worker stores no more blocks in kvd")

    def poll(self) -> dict[str, bool]:
        """The requests whose load has come to an end or to its deadline, each with whether it succeeded."""
        self._client.boot  # noqa: B018  # attaches to a new daemon ahead of the first job
        loaded, now = {}, time.monotonic()
        for job, copy in list(self._copies.items()):
            if all(each.done() for each in copy.futures):
                del self._copies[job]
                self._outcomes.ended.append(job)
                if copy.overdue:
                    continue
                trouble: object = next(
                    filter(None, (each.exception() for each in copy.futures)), copy.refusal
                )
            elif now > copy.deadline and not copy.overdue:
                copy.overdue, trouble = True, "the daemon missed its deadline"
                self._outcomes.overdue.append(job)
            else:
                continue
            if copy.request_id is not None:
                loaded[copy.request_id] = not trouble
            if trouble:
                self._log.warning(
                    "a store failed: %s" if copy.request_id is None else "a load failed: %s",
                    trouble,
                )
        self._close_retired()
        return loaded

    def take_outcomes(self) -> Outcomes | None:
        self._outcomes.adapters += self._rank.adapters.take_news()
        if self._outcomes == Outcomes():
            return None
        outcomes, self._outcomes = self._outcomes, Outcomes()
        return outcomes

    def sleep(self) -> None:
        """The daemon must let go of the KV cache, or its memory would stay allocated."""
        deadline = time.monotonic() + self._timeout
        self._finish_copies(deadline)
        self._is_asleep = True
        detaches = [cache.suspend() for cache in self._caches]
        if not _wait_for_all(detaches, deadline):
            log.warning(
                "kvd has not let go of the KV cache, whose GPU memory stays in use until kvd answers or exits"
            )

    def wake(self) -> None:
        self._is_asleep = False
        self._has_slept = True
        for cache in self._caches:
            cache.resume()
        self._move_if_awake()
        self._report_attaches()

    def close(self) -> None:
        self._finish_copies(time.monotonic() + self._timeout)
        self._client.close()

    @property
    def _caches(self) -> set[Cache]:
        everything = [
            self._current,
            self._former,
            *self._leaving,
            *(old for old, _ in self._retiring),
        ]
        return {cache for attachments in everything if attachments for cache in attachments.caches}

    def _move_if_awake(self) -> None:
        if self._move_to is None or self._is_asleep:
            return
        self._leaving += filter(None, [self._current, self._former])
        name = name_of(self._move_to)
        self._current = self._try_to_attach(name, self._move_to, replaces=self._name)
        self._former = None
        self._name = name
        self._move_to = None

    def _try_to_attach(self, name: str, fields: Fields, replaces: str = "") -> Attachments | None:
        """Memory that cannot be exported stops an engine's start, but never a running engine."""
        try:
            return self._attach(name, fields, replaces)
        except (KvdError, OSError) as error:
            self._log.warning("serving uncached: %s", error)
            return None

    def _attach(self, name: str, fields: Fields, replaces: str = "") -> Attachments:
        return Attachments(
            self._client,
            self._memory,
            self._shares,
            name=name,
            label=self._rank.label,
            fields=fields,
            replaces=replaces,
        )

    def _attachments_for(self, target: Target, *, has_computed: bool) -> Attachments | None:
        """None if this worker does not compute with what the scheduler thought."""
        lora = target.lora_request
        if self._rank.weights.was_written:
            return None
        if lora and not self._rank.adapters.confirm(lora, target.salt, has_computed=has_computed):
            return None
        for attachments in (self._current, self._former, *self._leaving):
            if attachments and attachments.name == target.namespace:
                return attachments
        if self._is_asleep or target.namespace != self._rank.identity.former_name:
            return None
        self._former = self._try_to_attach(target.namespace, {})
        return self._former

    def _close_retired(self) -> None:
        for retired in [
            (old, jobs) for old, jobs in self._retiring if jobs.isdisjoint(self._copies)
        ]:
            self._retiring.remove(retired)
            retired[0].close()

    def _finish_copies(self, deadline: float) -> None:
        """Lets the last stores finish, since the next engine, or a decoder, is the one that will want them."""
        _wait_for_all(
            [each for copy in self._copies.values() if not copy.overdue for each in copy.futures],
            deadline,
        )

    def _report_attaches(self) -> None:
        attaches = [cache.attached for cache in self._caches]
        if not _wait_for_all(attaches, time.monotonic() + self._timeout):
            log.warning(
                "kvd has not answered yet, perhaps because it is pinning its pool; caching starts when it does"
            )
        elif error := next(filter(None, (each.exception() for each in attaches)), None):
            log.warning("serving uncached: %s", error)
        else:
            log.info("caching in kvd, in the namespace %s", self._name[:16])

    def _follow(
        self,
        job: LoadJob | StoreJob,
        futures: list[Future[Any]],
        request_id: str | None = None,
        refusal: str | None = None,
    ) -> None:
        nbytes = sum(
            len(part.block_ids) * self._namespaces[part.group].entry_bytes for part in job.parts
        )
        deadline = time.monotonic() + self._timeout + nbytes / _SLOWEST_BYTES_PER_SECOND
        self._copies[job.job] = _Copy(futures, deadline, request_id, refusal=refusal)


def _wait_for_all(futures: list[Future[Any]], deadline: float) -> bool:
    return all(future.wait(max(0.0, deadline - time.monotonic())) for future in futures)
