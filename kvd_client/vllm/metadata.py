"""What the scheduler half and the worker halves tell each other."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ..layout import Namespace
from ..wire import About
from .checksums import Checksum
from .namespace import Fields, Identity

Salt = bytes | None
"""Of a LoRA adapter. None if its content is unknown."""


class AdapterKey(NamedTuple):
    number: int  # by which the workers know it
    name: str  # these two are in vLLM's hashes
    path: str


def adapter_key(lora_request: Any) -> AdapterKey:
    return AdapterKey(lora_request.lora_int_id, lora_request.lora_name, lora_request.lora_path)


class LoadPart(NamedTuple):
    group: int
    start: int
    block_ids: list[int]


class StorePart(NamedTuple):
    group: int
    hashes: list[bytes]
    parent: bytes | None
    chained: bool
    block_ids: list[int]
    start: int
    tokens: list[int] | None = None  # these three only if somebody listens to KV events
    extra_keys: list[Any] | None = None
    about: About | None = None


class Target(NamedTuple):
    """Whose KV a job copies. A worker refuses the job if it knows better."""

    namespace: str
    salt: bytes
    lora_request: Any


@dataclass(frozen=True)
class LoadJob:
    job: int
    boot: int
    target: Target
    request_id: str
    hit: int
    parts: list[LoadPart]


@dataclass(frozen=True)
class StoreJob:
    job: int
    boot: int
    target: Target
    parts: list[StorePart]
    predates_reset: bool = False  # a sleep may have followed that reset, and discarded the blocks


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[LoadJob] = field(default_factory=list)
    stores: list[StoreJob] = field(default_factory=list)
    # The number of a call for `Report`s, repeated until all are in. vLLM's handshake cannot carry
    # them: it happens once, and under MultiConnector it serves one connector alone.
    inquiry: int | None = None
    adapters_to_identify: list[Any] = field(default_factory=list)
    move_to: Fields | None = None


class WeightsState(NamedTuple):
    checksum: Checksum
    is_as_at_start: bool
    changes: int  # how often an examination has found them changed
    was_written: bool  # through the model's own loader, since the examination before


class Report(NamedTuple):
    """Only a worker knows the real pages, attention backend and weights."""

    inquiry: int
    rank: int
    identity: Identity
    namespaces: tuple[Namespace, ...]  # one for each cache group
    weights: WeightsState


@dataclass
class Outcomes(KVConnectorWorkerMetadata):
    """Each rank lists each job once in `ended`. An `overdue` job has not ended: it may still write."""

    ended: list[int] = field(default_factory=list)
    overdue: list[int] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    adapters: list[tuple[AdapterKey, Salt]] = field(default_factory=list)
    wants_inquiry: bool = False
    stopped_storing: bool = False

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        return Outcomes(
            self.ended + other.ended,
            self.overdue + other.overdue,
            self.reports + other.reports,
            self.adapters + other.adapters,
            self.wants_inquiry or other.wants_inquiry,
            self.stopped_storing or other.stopped_storing,
        )
