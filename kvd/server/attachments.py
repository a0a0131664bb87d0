"""Maps engines' memory, and unmaps it once its copies have ended."""

import asyncio
import importlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

from kvd_client import wire
from kvd_client.errors import AttachFailed, BadRequest, Overloaded
from kvd_client.layout import Namespace, as_segments

from ..answers import Answer
from ..devices.host import HostDevice
from ..devices.mapping import Mapping
from ..devices.rectangles import Share
from ..identities import Engine
from ..node import Node
from ..units import format_size
from . import limits
from .session import Attachment, Session

if TYPE_CHECKING:
    from ..devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)


class Attachments:
    def __init__(self, node: Node, sessions: set[Session]) -> None:
        self.changed: Callable[[list[tuple[str, str]]], None] | None = (
            None  # with each one's label and namespace
        )
        self._sessions = sessions
        self.cuda: CudaDevice | None = None  # from the first attach of GPU memory on
        self._node = node
        self._host = HostDevice(node.pool)

    def __iter__(self) -> Iterator[Attachment]:
        return (each for session in self._sessions for each in session.attachments.values())

    def attach(
        self, session: Session, request: wire.Attach, fds: list[int]
    ) -> Awaitable[wire.Done]:
        """Takes the descriptors out of `fds`, unless it raises."""
        if len(session.attachments) + session.changing >= limits.ATTACHMENTS:
            raise Overloaded(
                f"this client has {limits.ATTACHMENTS} attachments, which is the limit; close some"
            )
        needed = max(layout.nbytes for layout in as_segments(request.layouts))
        if not needed:
            raise BadRequest("give a Layout with at least one layer")
        if needed > request.memory.nbytes:
            raise BadRequest(
                f"the layout needs {needed} bytes, but the memory has {request.memory.nbytes}"
            )
        if len(fds) != (expected := _descriptors_of(request.memory)):
            came = f"{len(fds)} of {expected} file descriptors" if fds else "no file descriptor"
            raise Overloaded(f"{came} came with the memory; is the daemon out of descriptors?")
        owned = fds.copy()
        fds.clear()
        session.changing += 1
        return self._attach(session, request, owned)

    def detach(self, session: Session, attachment_id: int, *, returning: bool = False) -> Answer:
        if attachment_id not in session.attachments:
            return wire.Done()
        attachment = session.attachments.pop(attachment_id)
        if returning and attachment.mapping.device not in session.device_holds:
            session.device_holds[attachment.mapping.device] = attachment.mapping.hold_device()
        attachment.mapping.cancel()
        self._node.announce()
        session.changing += 1
        return self._unmap(session, attachment)

    async def detach_all(self, session: Session) -> None:
        while session.changing or session.attachments:
            for attachment_id in list(session.attachments):
                if not isinstance(work := self.detach(session, attachment_id), wire.Message):
                    self._node.spawn(work)
            await self._node.news()
        for release in session.device_holds.values():
            release()

    async def _attach(self, session: Session, request: wire.Attach, fds: list[int]) -> wire.Done:
        try:
            namespace, share = (
                Namespace.of(request.name, request.layouts, request.group),
                Share(request.layouts),
            )
            mapping = await self._map(request, share, fds)
            if request.attachment in session.attachments:
                await mapping.close()
                raise BadRequest(f"the attachment id {request.attachment} is in use")
            blocks, label = request.layouts[0].blocks, request.label or request.name
            engine = Engine(label, request.name, request.identity)
            for earlier in session.attachments.values():
                earlier.is_replaced |= earlier.namespace.name == request.replaces != request.name
            session.attachments[request.attachment] = Attachment(
                mapping, share, namespace, blocks, engine, session.jobs
            )
            self._node.counters.name_model(request.name, label)
            self._compare_engines(request.replaces)
        except AttachFailed as error:
            log.warning("pid %d cannot attach: %s", session.pid, error)
            raise
        finally:
            for fd in fds:
                os.close(fd)
            session.changing -= 1
            self._node.announce()
        size = format_size(namespace.entry_bytes)
        log.info("pid %d attached %r: %d blocks, entries of %s", session.pid, label, blocks, size)
        if namespace.entry_bytes > self._node.cache.slabs.largest:
            log.warning(
                "an entry of %r does not fit in the pool, so none is stored; raise --pool-size",
                label,
            )
        return wire.Done()

    def _compare_engines(self, replaced: str = "") -> None:
        """Weights that were replaced on purpose are no reason to warn."""
        cached = {namespace.name for namespace in self._node.cache.spaces} - {replaced}
        current = [each for each in self if not each.is_replaced]
        self._node.identities.set_attached([each.engine for each in current], cached)
        if self.changed:
            self.changed([(each.engine.label, each.namespace.name) for each in current])

    async def _demote(self, name: str) -> None:
        for entries in self._node.cache.in_turns(name):
            if any(each.namespace.name == name for each in self):
                return
            self._node.cache.order.demote(entries)
            await asyncio.sleep(0)

    async def _map(self, request: wire.Attach, share: Share, fds: list[int]) -> Mapping:
        memory = request.memory
        if isinstance(memory, wire.HostMemory):
            return await self._host.map(fds[0], memory.nbytes)
        try:
            module = await asyncio.to_thread(importlib.import_module, "kvd.devices.cuda.device")
        except ImportError as error:
            raise AttachFailed(
                f"the daemon lacks CUDA support ({error}); install its cu12 or cu13 extra, "
                "where there are a C compiler and Python's headers"
            ) from None
        self.cuda = self.cuda or module.CudaDevice(self._node.pool, self._node.settings)
        return await self.cuda.map(memory, fds, request.layouts, share)

    async def _unmap(self, session: Session, attachment: Attachment) -> wire.Done:
        while attachment.jobs:
            await self._node.news()
        await attachment.mapping.close()
        log.info("pid %d detached %r", session.pid, attachment.engine.label)
        self._compare_engines()
        if attachment.is_replaced:
            await self._demote(attachment.namespace.name)
        session.changing -= 1
        self._node.announce()
        return wire.Done()


def _descriptors_of(memory: wire.Memory) -> int:
    if isinstance(memory, wire.VmmMemory):
        return len(memory.allocations)
    return 1 if isinstance(memory, wire.HostMemory) else 0
