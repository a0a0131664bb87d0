"""The worker half: hands the scheduler's jobs to the daemon, and reports each exactly once."""

import time
from dataclasses import dataclass
from typing import Any

from ..client import Cache
from ..futures import Future
from ..layout import Layout, Namespace
from .log import Throttled, log
from .metadata import LoadJob, Outcomes, StoreJob
from .namespace import name_of
from .options import Options
from .parallel import Share

_SLOWEST_BYTES_PER_SECOND = 100e6  # a deadline allows this much on top of `copy_timeout`


@dataclass
class _Copy:
    futures: list[Future[Any]]
    deadline: float
    request_id: str | None  # of a load
    overdue: bool = False


class WorkerHalf:
    def __init__(
        self, options: Options, memory: object, shares: list[Share], identity: dict[str, str], label: str
    ) -> None:
        self._timeout = options.copy_timeout
        self._client = options.connect()
        self._shares = shares
        self._loaders: dict[int, Cache] = {}  # by group; a pipeline stage may have no layers of one
        self._storers: dict[int, Cache] = {}
        self._copies: dict[int, _Copy] = {}
        self._outcomes = Outcomes()
        self._storing = True
        self._log = Throttled()
        name = name_of(identity)
        self._namespaces = tuple(Namespace.of(name, share.loads, group) for group, share in enumerate(shares))

        def attach(layouts: list[Layout], group: int) -> Cache:
            return self._client.attach(memory, layouts, name, group=group, label=label, identity=identity, wait=False)

        for group, share in enumerate(shares):
            if any(each.layers for each in share.loads):
                self._loaders[group] = attach(share.loads, group)
            if any(each.layers for each in share.stores):
                self._storers[group] = (
                    self._loaders[group] if share.stores == share.loads else attach(share.stores, group)
                )
        self._report_attaches()

    def tell_namespaces(self) -> None:
        self._outcomes.namespaces = self._namespaces

    def load(self, job: LoadJob) -> None:
        futures = [
            cache.load((job.boot, job.hit), part.block_ids, start=part.start)
            for part in job.parts
            if (cache := self._loaders.get(part.group))
        ]
        self._follow(job, futures, job.request_id)

    def store(self, job: StoreJob) -> None:
        futures = []
        for part in job.parts:
            if self._storing and (cache := self._storers.get(part.group)):
                share = self._shares[part.group]
                turn = (share.turn + job.job) % share.turns, share.turns  # rotated, since most stores are one block
                keywords: dict[str, Any] = {"salt": job.salt, "boot": job.boot, "chained": part.chained, "turn": turn}
                keywords |= {"tokens": part.tokens, "extra_keys": part.extra_keys, "about": part.about}
                futures.append(cache.store(part.hashes, part.block_ids, parent=part.parent, **keywords))
        self._follow(job, futures)

    def stop_storing(self) -> None:
        """For good: later steps build on the KV that is missing."""
        self._storing = False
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
                trouble: object = next(filter(None, (each.exception() for each in copy.futures)), None)
            elif now > copy.deadline and not copy.overdue:
                copy.overdue, trouble = True, "the daemon missed its deadline"
                self._outcomes.overdue.append(job)
            else:
                continue
            if copy.request_id is not None:
                loaded[copy.request_id] = not trouble
            if trouble:
                self._log.warning("a store failed: %s" if copy.request_id is None else "a load failed: %s", trouble)
        return loaded

    def take_outcomes(self) -> Outcomes | None:
        if self._outcomes == Outcomes():
            return None
        outcomes, self._outcomes = self._outcomes, Outcomes()
        return outcomes

    def sleep(self) -> None:
        """The daemon must let go of the KV cache, or its memory would stay allocated."""
        deadline = time.monotonic() + self._timeout
        self._finish_copies(deadline)
        detaches = [cache.suspend() for cache in self._caches]
        if not _wait_for_all(detaches, deadline):
            log.warning("kvd has not let go of the KV cache, whose GPU memory stays in use until kvd answers or exits")

    def wake(self) -> None:
        for cache in self._caches:
            cache.resume()
        self._report_attaches()

    def close(self) -> None:
        self._finish_copies(time.monotonic() + self._timeout)
        self._client.close()

    @property
    def _caches(self) -> set[Cache]:
        return {*self._loaders.values(), *self._storers.values()}

    def _finish_copies(self, deadline: float) -> None:
        """Lets the last stores finish, since the next engine, or a decoder, is the one that will want them."""
        _wait_for_all([each for copy in self._copies.values() if not copy.overdue for each in copy.futures], deadline)

    def _report_attaches(self) -> None:
        attaches = [cache.attached for cache in self._caches]
        if not _wait_for_all(attaches, time.monotonic() + self._timeout):
            log.warning("kvd has not answered yet, perhaps because it is pinning its pool; caching starts when it does")
        elif error := next(filter(None, (each.exception() for each in attaches)), None):
            log.warning("serving uncached: %s", error)
        else:
            log.info("caching in kvd, in the namespace %s", self._namespaces[0].name[:16])

    def _follow(self, job: LoadJob | StoreJob, futures: list[Future[Any]], request_id: str | None = None) -> None:
        nbytes = sum(len(part.block_ids) * self._namespaces[part.group].entry_bytes for part in job.parts)
        deadline = time.monotonic() + self._timeout + nbytes / _SLOWEST_BYTES_PER_SECOND
        self._copies[job.job] = _Copy(futures, deadline, request_id)


def _wait_for_all(futures: list[Future[Any]], deadline: float) -> bool:
    return all(future.wait(max(0.0, deadline - time.monotonic())) for future in futures)
