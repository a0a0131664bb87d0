"""Leads each request of a local client to its handler."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from kvd.cluster.cluster import Cluster
from kvd.cluster.survey import survey
from kvd.control.moves import Moves
from kvd.control.prompts import Prompts
from kvd.control.purge import Purger
from kvd.manager.manager import CacheManager
from kvd.metrics.status import Status
from kvd.metrics.summary import summarize
from kvd.rpc.dispatch import Answer
from kvd.rpc.tasks import spawn
from kvd_client import wire
from kvd_client.errors import BadRequest

from .admin import Admin
from .attachments import Attachments
from .copies import CopyHandlers
from .lookups import LookupHandlers
from .savings import Savings
from .session import Session
from .watches import Watches


@dataclass(eq=False)
class Requests:
    manager: CacheManager
    lookups: LookupHandlers
    copies: CopyHandlers
    savings: Savings
    attachments: Attachments
    watches: Watches
    admin: Admin
    purger: Purger
    prompts: Prompts
    moves: Moves
    cluster: Cluster | None
    status: Callable[[], Status]

    def handle(self, session: Session, request: wire.Request) -> Answer:
        match request:
            case wire.Lookup():
                return self.lookups.lookup(session, request)
            case wire.Load():
                return self.copies.load(session, request)
            case wire.Store():
                return self.copies.store(session, request)
            case wire.Release():
                self.manager.release(request.hit)
            case wire.Finish():
                self.lookups.finish(request)
            case wire.Loaded():
                self.savings.count_reported(request)
            case wire.Renew():
                self.manager.renew(request.hit)
            case wire.Pull():
                return self.lookups.pull(session, request)
            case wire.Issue():
                return self.lookups.issue(session, request)
            case wire.Decline():
                self.manager.decline(request.ticket)
            case wire.Extend():
                self.manager.tickets.extend(request.ticket)
            case wire.Detach():
                return self.attachments.detach(
                    session, request.attachment, returning=request.returning
                )
            case wire.CannotAttach():
                self.attachments.failures.add(
                    session, request.attachment, request.label, request.reason
                )
            case wire.Ping():
                return wire.Done(clock=time.monotonic())
            case wire.Describe():
                self._describe(session, request)
            case wire.Unretain():
                self.manager.retentions.release(request.name)
            case wire.Status(cluster=True):
                return self._cluster_status()
            case wire.Status():
                return wire.Report(msgspec.to_builtins(self.status()))
            case wire.Watch():
                return self.watches.watch(session, request)
            case wire.Pause():
                return self.admin.pause(request.paused)
            case wire.Purge():
                return self.purger.purge(wire.Erase(request.namespace), self.attachments.names())
            case wire.Erase():
                return self.purger.purge(request, self.attachments.names())
            case wire.Locate():
                return _report(self.prompts.locate(request.prompt))
            case wire.Prefetch():
                return _report(self.prompts.prefetch(request.prompt))
            case wire.Retain():
                return _report(self.prompts.retain(request.prompt, request.seconds))
            case wire.Drain():
                return self.moves.drain(request.seconds)
            case wire.Warm():
                return self.moves.warm(request.seconds)
            case wire.Measure():
                if not self.cluster:
                    raise BadRequest("this daemon has no peers; start it with --listen")
                return self.cluster.measure(request.peer, request.nbytes)
        return wire.Done()

    def _describe(self, session: Session, description: wire.Describe) -> None:
        session.description = description
        self.watches.note_engine(description)
        self.prompts.schemes.set(description.label, description.keys)
        for namespace in filter(None, [description.former_namespace, description.namespace]):
            self.manager.models.add(namespace, description.label)

    async def _cluster_status(self) -> wire.Report:
        nodes = [summarize(self.status())]
        if self.cluster:
            nodes += await survey(self.cluster.membership)
        return wire.Report({"nodes": msgspec.to_builtins(nodes)})

    async def end_session(self, session: Session) -> None:
        """Return when nothing is left of the client, and none of its copies is running."""
        self.watches.end(session)
        releasing = spawn("releasing hits", self.manager.release_all(session))
        await self.attachments.detach_all(session)
        await releasing


async def _report(result: Awaitable[dict[str, Any]]) -> wire.Report:
    return wire.Report(await result)
