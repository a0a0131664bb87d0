"""The worker half of the connector, which hands the scheduler's jobs to the daemon.

A worker attaches its KV cache under the namespace of its weights. When the weights change, the
scheduler tells it to move: it attaches under the new namespace, and closes the old attachment when
the jobs that may use it have ended. While the engine sleeps, all attachments are suspended.

What must stay true:

- Every job goes to `Copies`, even one that this worker refuses, or its blocks would stay held.
- The worker knows best what it computes with. It refuses a job for other weights or adapters.
- Nothing is stored after a failed forward pass, or from blocks that a sleep has discarded.
- Only the first worker on a node relays the scheduler's calls to that node's daemon.
- Trouble with the daemon never stops a running engine.
"""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..client import Cache
from ..engine.attachments import Attachments
from ..engine.copies import Copies, EndedLoads, first_error, wait_for_all
from ..engine.identity import Fields, name_of
from ..engine.jobs import LoadJob, LoadKind, LoadRefusal, Target
from ..engine.layerwise import LayerwiseLoads
from ..engine.log import Throttled
from ..engine.nodes.messages import Call
from ..engine.nodes.relay import Relay
from ..errors import KvdError
from ..wire import SLICE_VERSION
from .adapters import LoadedAdapters
from .loaded import LoadedWeights
from .log import log
from .metadata import Jobs, Load, Outcomes, Report, Store
from .namespace import Identity
from .options import Options
from .placement import Placement, namespaces_of


@dataclass(frozen=True)
class Rank:
    """What a worker computes with."""

    number: int
    label: str
    identity: Identity
    weights: LoadedWeights
    adapters: LoadedAdapters


class _Retiring(NamedTuple):
    attachments: Attachments
    jobs: set[int]  # which must end before the attachments are closed


class WorkerHalf:
    def __init__(self, options: Options, memory: object, placement: Placement, rank: Rank) -> None:
        self._timeout = options.copy_timeout
        self._client = options.connect()
        self._memory = memory
        self._placement = placement
        self._rank = rank
        self._name = name_of(rank.identity.at_start)
        self._relay = Relay(self._client, placement.node_number)
        self._is_relaying = False  # It is, from the scheduler's first call to this node on.
        self._copies = Copies(placement.node.namespaces, self._timeout, log)
        self._may_load_layerwise = options.load == "layerwise"
        self._layerwise = LayerwiseLoads(placement.shards, self._copies)
        self._outcomes = Outcomes()
        self._report: Report | None = None
        self._storing = True
        self._is_asleep = False
        self._has_slept = False  # since the last step
        self._resets_before_waking = 0
        self._throttled = Throttled(log)

        self._current: Attachments | None = self._attach(self._name, rank.identity.at_start)
        self._former: Attachments | None = None  # made at the first hit under the former name
        self._move_to: Fields | None = None  # A move waits while there is no KV cache to attach.
        self._leaving: list[Attachments] = []  # This step's jobs may still be for these.
        self._retiring: list[_Retiring] = []
        self._report_attaches()

    def begin_step(self, jobs: Jobs) -> None:
        if self._has_slept:
            self._has_slept = False
            self._resets_before_waking = jobs.resets
        if jobs.move_to is not None:
            self._move_to = jobs.move_to
            self._move_if_awake()
        self._start_calls(jobs.calls)
        rank = self._rank
        for lora_request in jobs.adapters_to_identify:
            rank.adapters.tell(lora_request)
        if jobs.inquiry is not None and (not self._report or self._report.inquiry != jobs.inquiry):
            self._report = self._examine(jobs.inquiry)
        if rank.weights.was_written:
            self._outcomes.wants_inquiry = True
        elif jobs.inquiry is not None and self._report:
            self._outcomes.reports.append(self._report)
        self._start_loads(jobs.loads)

    def wait_for_layer(self, layer: str) -> None:
        if self._may_load_layerwise:
            self._layerwise.wait_for(layer)

    def store(self, store: Store) -> None:
        job, note, placed = store
        if placed:
            job = dataclasses.replace(job, boot=placed[self._placement.node_number].boot)
        attachments = self._attachments_for(job.target, note.lora_request, has_computed=True)
        is_intact = self._storing and note.resets >= self._resets_before_waking
        futures = attachments.store(job) if attachments and is_intact else []
        self._copies.add_store(job, futures)

    def end_step(self) -> None:
        for attachments in self._leaving:
            self._retiring.append(_Retiring(attachments, self._copies.jobs))
        self._leaving = []
        self._close_retired()

    def stop_storing(self) -> None:
        """Stops for good, because later steps build on the KV that is missing."""
        self._storing = False
        self._outcomes.stopped_storing = True
        log.warning("a forward pass failed, so this worker stores no more blocks in kvd")

    def poll(self) -> EndedLoads:
        # Reading the boot id attaches to a new daemon, ahead of the first job for it.
        _ = self._client.boot
        self._layerwise.end_step()
        self._outcomes.skips_layers |= self._layerwise.take_skipped_layers()
        loads = self._copies.poll()
        self._close_retired()
        return loads

    def take_outcomes(self) -> Outcomes | None:
        """Returns None if there is nothing to tell the scheduler."""
        outcomes = self._outcomes
        self._outcomes = Outcomes()
        outcomes.jobs = self._copies.take_reports()
        if self._is_relaying:
            outcomes.replies = self._relay.take_replies()
            outcomes.daemons = self._relay.take_state()
        outcomes.adapters = self._rank.adapters.take_changes()
        return None if outcomes == Outcomes() else outcomes

    def sleep(self) -> None:
        """The daemon must let go of the KV cache, or its memory would stay allocated."""
        deadline = time.monotonic() + self._timeout
        self._copies.wait(deadline)
        self._is_asleep = True
        detaches = [cache.suspend() for cache in self._caches]
        if not wait_for_all(detaches, deadline):
            log.warning(
                "kvd has not let go of the KV cache, "
                "whose GPU memory stays in use until kvd answers or exits"
            )

    def wake(self) -> None:
        self._is_asleep = False
        self._has_slept = True
        for cache in self._caches:
            cache.resume()
        self._move_if_awake()
        self._report_attaches()

    def close(self) -> None:
        """Lets the last stores finish, since the next engine or a decoder will want them."""
        self._copies.wait(time.monotonic() + self._timeout)
        self._client.close()

    @property
    def _usable(self) -> list[Attachments]:
        """The attachments that a new job may be for."""
        candidates = [self._current, self._former, *self._leaving]
        return [attachments for attachments in candidates if attachments]

    @property
    def _caches(self) -> set[Cache]:
        retiring = [retiring.attachments for retiring in self._retiring]
        return {cache for attachments in self._usable + retiring for cache in attachments.caches}

    def _examine(self, inquiry: int) -> Report:
        rank = self._rank
        placement = self._placement
        former_name = rank.identity.former_name
        return Report(
            inquiry,
            rank.number,
            rank.identity,
            namespaces_of(self._name, placement.whole),
            namespaces_of(former_name, placement.former) if former_name else None,
            rank.weights.examine(),
            placement.node,
            self._relay.state,
        )

    def _start_calls(self, calls: list[Call]) -> None:
        if self._placement.is_first_on_node:
            for call in calls:
                self._is_relaying |= self._relay.start(call)

    def _start_loads(self, loads: list[Load]) -> None:
        """They start before the forward pass, so that the copies run beside it."""
        layerwise: list[tuple[LoadJob, Attachments]] = []
        others: list[tuple[LoadJob, Attachments]] = []
        for job, note, placed in loads:
            if placed:
                boot, hit_id = placed[self._placement.node_number]
                job = dataclasses.replace(job, boot=boot, hit_id=hit_id)
            attachments = self._attachments_for(job.target, note.lora_request, has_computed=False)
            if not attachments:
                refused = dataclasses.replace(job, refusal=LoadRefusal.OTHER_WEIGHTS)
                self._copies.add_load(refused, [])
            elif job.kind is LoadKind.LAYERWISE:
                layerwise.append((job, attachments))
            else:
                others.append((job, attachments))
        self._layerwise.start(layerwise, can_slice=self._client.speaks(SLICE_VERSION))
        for job, attachments in others:
            self._copies.add_load(job, attachments.load(job))

    def _move_if_awake(self) -> None:
        if self._move_to is None or self._is_asleep:
            return
        self._leaving = self._usable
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
            self._throttled.warning("serving uncached: %s", error)
            return None

    def _attach(self, name: str, fields: Fields, replaces: str = "") -> Attachments:
        is_former = name == self._rank.identity.former_name
        return Attachments(
            self._client,
            self._memory,
            self._placement.former if is_former else self._placement.shards,
            name=name,
            label=self._rank.label,
            fields=fields,
            replaces=replaces,
            part=self._placement.node.part,
        )

    def _attachments_for(
        self, target: Target, lora_request: Any, *, has_computed: bool
    ) -> Attachments | None:
        """Returns None if this worker does not compute with what the scheduler thought."""
        rank = self._rank
        if rank.weights.was_written:
            return None
        if lora_request and not rank.adapters.confirm(
            lora_request, target.salt, has_computed=has_computed
        ):
            return None
        for attachments in self._usable:
            if attachments.name == target.namespace:
                return attachments
        if self._is_asleep or target.namespace != rank.identity.former_name:
            return None
        self._former = self._try_to_attach(target.namespace, {})
        return self._former

    def _close_retired(self) -> None:
        for retiring in list(self._retiring):
            if retiring.jobs.isdisjoint(self._copies.jobs):
                self._retiring.remove(retiring)
                retiring.attachments.close()

    def _report_attaches(self) -> None:
        attaches = [cache.attached for cache in self._caches]
        if not wait_for_all(attaches, time.monotonic() + self._timeout):
            log.warning(
                "kvd has not answered yet, perhaps because it is pinning its pool; "
                "caching starts when it does"
            )
            return
        error = first_error(attaches)
        if error:
            log.warning("serving uncached: %s", error)
        else:
            log.info("caching in kvd, in the namespace %s", self._name[:16])
