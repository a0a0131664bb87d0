"""What the scheduler half and the worker halves tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ..engine.identity import Fields
from ..engine.jobs import JobReports, LoadJob, StoreJob
from ..engine.nodes.messages import Call, DaemonState, Node, Placed, Reply
from ..layout import Namespace
from ..pytorch.checksums import Checksum
from .namespace import Identity

Salt = bytes | None
"""The digest of a LoRA adapter, or None if its content is unknown."""


class AdapterKey(NamedTuple):
    number: int  # by which the workers know it
    name: str  # The name and the path are in vLLM's hashes.
    path: str


def adapter_key(lora_request: Any) -> AdapterKey:
    return AdapterKey(lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path)


class JobNote(NamedTuple):
    """What a worker needs to know of the time when a job was planned."""

    lora_request: Any  # so that the worker can check the salt in the job's target
    resets: int  # of vLLM's prefix cache. A sleep follows a reset, and discards all blocks.


class Load(NamedTuple):
    job: LoadJob
    note: JobNote
    placed: Sequence[Placed] = ()  # by node, if the scheduler does not reach the one daemon itself


class Store(NamedTuple):
    job: StoreJob
    note: JobNote
    placed: Sequence[Placed] = ()


@dataclass
class Jobs(KVConnectorMetadata):
    """What the scheduler sends every worker in one step."""

    loads: list[Load] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    resets: int = 0  # of vLLM's prefix cache, so far
    # The number of a call for `Report`s, repeated until all are in. vLLM's handshake cannot carry
    # them: it happens once, and under MultiConnector it serves one connector alone.
    inquiry: int | None = None
    adapters_to_identify: list[Any] = field(default_factory=list)
    move_to: Fields | None = None  # the fields of the namespace to attach under from now on
    calls: list[Call] = field(default_factory=list)  # to the daemons of other nodes


class WeightsState(NamedTuple):
    checksum: Checksum
    is_as_at_start: bool
    changes: int  # how often an examination has found them changed
    was_written: bool  # through the model's own loader, since the examination before


class Report(NamedTuple):
    """The answer to an inquiry. Only a worker knows its real pages, backend and weights."""

    inquiry: int
    rank: int
    identity: Identity
    namespaces: tuple[Namespace, ...]  # of whole blocks, one for each cache group
    former_namespaces: tuple[Namespace, ...] | None  # under `identity.former_name`
    weights: WeightsState
    node: Node
    daemon: DaemonState


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    """What a worker sends the scheduler after a step. vLLM merges those of all ranks."""

    jobs: JobReports = field(default_factory=JobReports)
    reports: list[Report] = field(default_factory=list)
    adapters: list[tuple[AdapterKey, Salt]] = field(default_factory=list)
    wants_inquiry: bool = False
    stopped_storing: bool = False
    skips_layers: bool = False  # The forward pass does not wait for every layer's load.
    replies: list[Reply] = field(default_factory=list)
    daemons: list[DaemonState] = field(default_factory=list)  # those that have changed

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(
            jobs=self.jobs.merged(other.jobs),
            reports=self.reports + other.reports,
            adapters=self.adapters + other.adapters,
            wants_inquiry=self.wants_inquiry or other.wants_inquiry,
            stopped_storing=self.stopped_storing or other.stopped_storing,
            skips_layers=self.skips_layers or other.skips_layers,
            replies=self.replies + other.replies,
            daemons=self.daemons + other.daemons,
        )
