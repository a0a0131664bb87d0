"""Handles loads and stores. Every check comes before the manager is called."""

from collections.abc import Callable, Coroutine
from typing import Any

import numpy as np

from kvd.cache.entries import Ints, ReplicaRank, Run
from kvd.events import event_metadata, extra_keys
from kvd.manager.copies import EngineBlocks, Stored, StoreKeys
from kvd.manager.leases import HitLease
from kvd.manager.manager import CacheManager
from kvd.manager.tenants import Origin
from kvd.rpc.dispatch import Answer, require_distinct
from kvd_client import wire
from kvd_client.errors import BadRequest, HitExpired, Unavailable

from . import limits
from .savings import Savings
from .session import Attachment, Session

_PAGE_ID = np.dtype("<i4")


class _Job:
    """Counts a copy against its client's quota, and keeps its memory mapped, until it has ended."""

    def __init__(self, session: Session, attachment: Attachment, blocks: int) -> None:
        self._session = session
        self._attachment = attachment
        self._blocks = blocks
        session.jobs.take(blocks)
        attachment.jobs.begin()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._session.jobs.give_back(self._blocks)
        self._attachment.jobs.end()


class CopyHandlers:
    def __init__(self, manager: CacheManager, savings: Savings, boot: int) -> None:
        self._manager = manager
        self._savings = savings
        self._boot = boot

    def load(self, session: Session, request: wire.Load) -> Answer:
        attachment = session.attachment(request.attachment)
        if request.boot != self._boot:
            raise HitExpired(
                "the hit came from another daemon, or from before a restart; look it up again"
            )
        target = _engine_blocks(attachment, request)
        require_distinct(request.block_ids, "the block ids of a load")
        count = len(target.block_ids)
        try:
            lease = self._manager.hit_to_load(request.hit)
        except HitExpired:
            if not count:  # a miss has no lease
                return wire.Done()
            raise
        run = _run_for(attachment, lease)
        if not run.first <= request.start <= run.first + len(run.entries) - count:
            raise BadRequest(
                f"{count} blocks from start={request.start} lie outside the hit, which has "
                f"{len(run.entries)} from {run.first}; give one block id for each block to load"
            )
        session.jobs.require(len(run.entries))
        on_success = self._savings.expect(lease, run, range(request.start, request.start + count))
        copy = self._manager.load(lease, run, request.start, target)
        return _finish_load(_Job(session, attachment, len(run.entries)), copy, on_success)

    def store(self, session: Session, request: wire.Store) -> Answer:
        attachment = session.attachment(request.attachment)
        if request.boot not in (None, self._boot):
            raise Unavailable("the store was planned for another daemon, or before a restart")
        source = _engine_blocks(attachment, request)
        keys = _store_keys(attachment, request, len(source.block_ids))
        count = len(keys.hashes)
        session.jobs.require(count)
        result = self._manager.store(keys, source)
        if isinstance(result, Stored):
            return _stored(count, result)
        return _finish_store(_Job(session, attachment, count), count, result)


async def _finish_load(
    job: _Job, copy: Coroutine[Any, Any, None], on_success: Callable[[], None] | None
) -> wire.Done:
    with job:
        await copy
    if on_success:
        on_success()
    return wire.Done()


async def _finish_store(job: _Job, count: int, copy: Coroutine[Any, Any, Stored]) -> wire.Stored:
    with job:
        return _stored(count, await copy)


def _stored(count: int, result: Stored) -> wire.Stored:
    present = count - result.stored - result.dropped
    return wire.Stored(result.stored, present, result.dropped, result.reason or "")


def _engine_blocks(attachment: Attachment, request: wire.Load | wire.Store) -> EngineBlocks:
    memory = attachment.memory
    if memory.mapping.needs_fence and not request.fence:
        raise BadRequest(
            "a copy on a GPU needs a fence, or it could race with the engine's kernels"
        )
    layers = request.layers if isinstance(request, wire.Load) else None
    if layers and layers.number >= layers.slices:
        raise BadRequest(f"slice {layers.number} is not one of {layers.slices}; count from 0")
    if layers and memory.shard.has_placed_layers:
        raise BadRequest("a list of allocations cannot be loaded in slices; load all the layers")
    has_pages = memory.shard.pages_per_block > 1
    if request.block_ids if has_pages else request.page_ids:
        raise BadRequest("give page_ids if a block has several pages, and otherwise block_ids")
    ids = _page_ids(attachment, request) if has_pages else _block_ids(attachment, request)
    deadline = request.deadline if isinstance(request, wire.Store) else None
    return EngineBlocks(memory, ids, request.fence, layers, deadline)


def _page_ids(attachment: Attachment, request: wire.Load | wire.Store) -> Ints:
    """Return a row for each block."""
    pages_per_block = attachment.memory.shard.pages_per_block
    if len(request.page_ids) % (pages_per_block * _PAGE_ID.itemsize):
        raise BadRequest(f"give {pages_per_block} page ids for each block")
    page_ids = np.frombuffer(request.page_ids, _PAGE_ID)
    is_load = isinstance(request, wire.Load)
    copied = np.sort(page_ids[page_ids != wire.NO_PAGE]) if is_load else page_ids
    _require_in_layout(attachment, "page", int(copied.min(initial=0)), int(copied.max(initial=0)))
    if is_load and (copied[1:] == copied[:-1]).any():
        raise BadRequest("the page ids of a load must all differ")
    return page_ids.astype(np.int64).reshape(-1, pages_per_block)


def _block_ids(attachment: Attachment, request: wire.Load | wire.Store) -> Ints:
    block_ids = request.block_ids
    _require_in_layout(attachment, "block", min(block_ids, default=0), max(block_ids, default=0))
    parts = len(attachment.memory.shard.block)
    if len(block_ids) * parts > limits.RECTANGLES:
        raise BadRequest(
            f"a block of this layout lies in {parts} parts, and one copy may have "
            f"{limits.RECTANGLES}; send at most {limits.RECTANGLES // parts} blocks at a time"
        )
    return np.array(block_ids, np.int64)


def _require_in_layout(attachment: Attachment, unit: str, lowest: int, highest: int) -> None:
    for extreme in (lowest, highest):
        if not 0 <= extreme < attachment.blocks:
            raise BadRequest(
                f"{unit} id {extreme} is out of range: "
                f"the layout has {unit}s 0 to {attachment.blocks - 1}"
            )


def _store_keys(attachment: Attachment, request: wire.Store, count: int) -> StoreKeys:
    namespace = attachment.memory.namespace
    if len(request.hashes) != count:
        raise BadRequest(
            f"{len(request.hashes)} hashes but {count} block ids; give one of each a block"
        )
    if request.tokens is not None and len(request.tokens) != count * namespace.block_tokens:
        raise BadRequest(
            f"{len(request.tokens)} tokens; give {namespace.block_tokens} for each block"
        )
    if request.extra_keys is not None:
        extra_keys.check(request.extra_keys, count)
    require_distinct([request.parent, *request.hashes], "the hashes of a store, and their parent,")
    if request.turn >= request.turns:
        raise BadRequest(f"turn {request.turn} is not one of {request.turns}; count from 0")

    def encode_metadata(position: int) -> bytes | None:
        model = attachment.engine.label
        return event_metadata.encode(request, position, model, namespace.block_tokens)

    return StoreKeys(
        namespace=namespace.salted(request.salt),
        hashes=request.hashes,
        parent=request.parent,
        chained=request.chained,
        replica=ReplicaRank(request.turn, request.turns),
        event_metadata=encode_metadata if request.tokens else None,
        origin=Origin(attachment.engine.label, request.tenant),
    )


def _run_for(attachment: Attachment, lease: HitLease) -> Run:
    for run in lease.runs:
        if run.namespace.salted(b"") == attachment.memory.namespace:
            return run
    raise BadRequest(
        "the hit is of another namespace or layout than this memory; load it where it was looked up"
    )
