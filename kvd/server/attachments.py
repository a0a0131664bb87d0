"""Maps engines' memory, and unmaps it once its copies have ended."""

import asyncio
import importlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from kvd.cluster.identities import Engine, Identities
from kvd.config.settings import Settings
from kvd.config.units import format_size
from kvd.devices.host import HostDevice
from kvd.devices.mapping import Mapping
from kvd.devices.pool import Pool
from kvd.devices.rectangles import Shard
from kvd.manager.copies import EngineMemory
from kvd.manager.manager import CacheManager
from kvd.metrics.counters import Counters
from kvd.rpc import descriptors
from kvd.rpc.dispatch import Answer
from kvd.rpc.tasks import spawn
from kvd_client import wire
from kvd_client.errors import AttachFailed, BadRequest, KvdError, Overloaded
from kvd_client.layout import Namespace, as_segments, check_layer_sizes

from . import limits
from .failed_attaches import FailedAttaches
from .session import Attachment, Session

if TYPE_CHECKING:
    from kvd.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)


class Attachments:
    def __init__(
        self,
        manager: CacheManager,
        pool: Pool,
        settings: Settings,
        identities: Identities,
        counters: Counters,
    ) -> None:
        self.on_change: Callable[[list[tuple[str, str]]], None] = lambda engines: None
        """It is given the label and the namespace name of each attached engine."""
        self.cuda: CudaDevice | None = None  # from the first attach of GPU memory on
        self.failures = FailedAttaches(counters)
        self._manager = manager
        self._pool = pool
        self._settings = settings
        self._identities = identities
        self._counters = counters
        self._host = HostDevice(pool)
        self._attached: dict[Attachment, None] = {}  # of all sessions, in order

    def __iter__(self) -> Iterator[Attachment]:
        return iter(self._attached)

    def names(self) -> set[str]:
        return {attachment.memory.namespace.name for attachment in self}

    def attach(
        self, session: Session, request: wire.Attach, fds: list[int]
    ) -> Awaitable[wire.Done]:
        """Take the descriptors out of `fds`, unless the request is refused."""
        try:
            _check(session, request, len(fds))
        except KvdError as error:
            self.failures.add(session, request.attachment, _label_of(request), str(error))
            raise
        owned = fds.copy()
        fds.clear()
        session.changing.begin()
        return self._attach(session, request, owned)

    def detach(self, session: Session, attachment_id: int, *, returning: bool = False) -> Answer:
        if attachment_id not in session.attachments:
            self.failures.note_given_up(session, attachment_id)
            return wire.Done()
        attachment = self._cancel(session, attachment_id, returning=returning)
        return self._unmap(session, attachment)

    async def detach_all(self, session: Session) -> None:
        """An attach that is under way may add another attachment meanwhile."""
        while session.attachments or session.changing.count:
            for attachment_id in list(session.attachments):
                attachment = self._cancel(session, attachment_id, returning=False)
                spawn("detach", self._unmap(session, attachment))
            await session.changing.wait_until_idle()
        self.failures.note_given_up(session)
        for release in session.device_holds.values():
            release()

    async def _attach(self, session: Session, request: wire.Attach, fds: list[int]) -> wire.Done:
        try:
            namespace = Namespace.of(
                request.name, request.layouts, request.group, request.pages_per_block
            )
            shard = Shard(request.layouts, request.pages_per_block)
            mapping = await self._map(request, shard, fds)
            if request.attachment in session.attachments:
                await mapping.close()
                raise BadRequest(f"the attachment id {request.attachment} is in use")
            memory = EngineMemory(mapping, shard.placed(mapping.layer_offsets), namespace)
            self._add(session, request, memory)
        except KvdError as error:
            self.failures.add(session, request.attachment, _label_of(request), str(error))
            raise
        finally:
            for fd in fds:
                os.close(fd)
            session.changing.end()
        return wire.Done()

    async def _map(self, request: wire.Attach, shard: Shard, fds: list[int]) -> Mapping:
        memory = request.memory
        if isinstance(memory, wire.HostMemory | wire.HostLayers):
            return await self._host.map(memory, fds)
        try:
            module = await asyncio.to_thread(importlib.import_module, "kvd.devices.cuda.device")
        except ImportError as error:
            raise AttachFailed(
                f"the daemon lacks CUDA support ({error}); install its cu12 or cu13 extra, "
                "where there are a C compiler and Python's headers"
            ) from None
        self.cuda = self.cuda or module.CudaDevice(self._pool, self._settings)
        return await self.cuda.map(memory, fds, request.layouts, shard)

    def _add(self, session: Session, request: wire.Attach, memory: EngineMemory) -> None:
        label = _label_of(request)
        self.failures.note_success(session, request.attachment, label)
        blocks = request.layouts[0].blocks
        if request.replaces != request.name:
            for earlier in session.attachments.values():
                if earlier.memory.namespace.name == request.replaces:
                    earlier.is_replaced = True
        attachment = Attachment(memory, blocks, Engine(label, request.name, request.identity))
        session.attachments[request.attachment] = attachment
        self._attached[attachment] = None
        self._counters.name_model(request.name, label)
        self._manager.models.add(request.name, label)
        self._compare_engines(request.replaces)

        size = format_size(memory.namespace.entry_bytes)
        log.info("pid %d attached %r: %d blocks, entries of %s", session.pid, label, blocks, size)
        if not self._manager.can_hold(memory.namespace):
            log.warning(
                "an entry of %r does not fit in the pool, so none is stored; raise --pool-size",
                label,
            )

    def _cancel(self, session: Session, attachment_id: int, *, returning: bool) -> Attachment:
        attachment = session.attachments.pop(attachment_id)
        del self._attached[attachment]
        mapping = attachment.memory.mapping
        if returning and mapping.device not in session.device_holds:
            session.device_holds[mapping.device] = mapping.hold_device()
        attachment.memory.cancel()
        session.changing.begin()
        return attachment

    async def _unmap(self, session: Session, attachment: Attachment) -> wire.Done:
        name = attachment.memory.namespace.name
        try:
            await attachment.jobs.wait_until_idle()
            await attachment.memory.mapping.close()
            log.info("pid %d detached %r", session.pid, attachment.engine.label)
            self._compare_engines()
            if attachment.is_replaced:
                await self._manager.demote(name, is_in_use=lambda: name in self.names())
        finally:
            session.changing.end()
        return wire.Done()

    def _compare_engines(self, replaced: str = "") -> None:
        """Weights that were replaced on purpose are no reason to warn."""
        engines = [attachment.engine for attachment in self if not attachment.is_replaced]
        self._identities.set_attached(engines, self._manager.inventory.names() - {replaced})
        self.on_change([(engine.label, engine.namespace) for engine in engines])


def _check(session: Session, request: wire.Attach, descriptor_count: int) -> None:
    if len(session.attachments) + session.changing.count >= limits.ATTACHMENTS:
        raise Overloaded(
            f"this client has {limits.ATTACHMENTS} attachments, which is the limit; close some"
        )
    needed = max(layout.nbytes for layout in as_segments(request.layouts))
    if not needed:
        raise BadRequest("give a Layout with at least one layer")
    if isinstance(request.memory, wire.Layers):
        check_layer_sizes(request.layouts, request.memory.layer_sizes)
    elif request.pages_per_block > 1:
        raise BadRequest("pages_per_block needs a list of allocations, one for each layer")
    elif needed > request.memory.nbytes:
        raise BadRequest(
            f"the layout needs {needed} bytes, but the memory has {request.memory.nbytes}"
        )
    expected = _descriptors_of(request.memory)
    if descriptor_count != expected:
        came = "no file descriptor"
        if descriptor_count:
            came = f"{descriptor_count} of {expected} file descriptors"
        raise Overloaded(f"{came} came with the memory; is the daemon out of descriptors?")
    descriptors.require_spare(descriptors.low_mark())


def _label_of(request: wire.Attach) -> str:
    return request.label or request.name


def _descriptors_of(memory: wire.Memory) -> int:
    if isinstance(memory, wire.VmmMemory):
        return len(memory.allocations)
    if isinstance(memory, wire.HostLayers):
        return len(memory.sizes)
    return 1 if isinstance(memory, wire.HostMemory) else 0
