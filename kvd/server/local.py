"""The sockets that this node's clients use.

Requests come over ZMQ. Beside it each client keeps a lifeline, a plain Unix socket that carries its
greeting and its file descriptors. The daemon closes a lifeline only when that client's copies have ended.
"""

import asyncio
import errno
import logging
import os
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import zmq

from kvd_client import paths, wire
from kvd_client.codec import Decoder, Encoder
from kvd_client.errors import BadRequest, Overloaded, Unavailable, VersionMismatch

from ..answers import Answer, answer
from ..channel import Channel, private_sockets
from ..cluster.member import Member
from ..events.announcer import Announcer
from ..leases import Leases
from ..node import Node
from . import limits
from .admin import Admin
from .attachments import Attachments
from .copies import Copies
from .handoffs import Handoffs
from .lookups import Lookups
from .session import Session
from .watches import Watches

_UNREAD_REQUESTS = 64  # a client; the rest wait in its own memory
_requests: Decoder[tuple[int, wire.Request]] = Decoder(tuple[wire.Id, wire.Request])
_lifeline_requests: Decoder[tuple[int, wire.LifelineRequest]] = Decoder(
    tuple[wire.Id, wire.LifelineRequest]
)
log = logging.getLogger(__name__)


class LocalServer:
    def __init__(
        self,
        node: Node,
        member: Member | None,
        announcer: Announcer,
        status: Callable[[], dict[str, Any]],
    ) -> None:
        self.sessions: set[Session] = set()
        self.hits = Leases(node, node.settings.pin_timeout)
        self._node = node
        self._status = status
        self._greeted: dict[bytes, Session] = {}
        self.attachments = Attachments(node, self.sessions)
        self._lookups = Lookups(node, self.hits, member, announcer)
        self._copies = Copies(node, self.hits)
        self._handoffs = Handoffs(node, self.hits, member, announcer)
        self._member = member
        self._watches = Watches(announcer)
        self.admin = Admin(node, announcer)
        self._encoder = Encoder()
        self._loop = asyncio.get_running_loop()

        router = node.zmq.socket(zmq.ROUTER)
        router.router_mandatory = router.router_handover = True
        router.sndhwm, router.rcvhwm = limits.UNREAD_REPLIES, _UNREAD_REQUESTS
        router.maxmsgsize = (
            2 * wire.MAX_MESSAGE
        )  # ZMQ hangs up without a word, so leave room for a refusal
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with private_sockets():
            router.bind(f"ipc://{node.settings.run_dir / paths.REQUESTS}")
            self._listener.bind(str(node.settings.run_dir / paths.LIFELINE))
        self._listener.listen(socket.SOMAXCONN)
        self._channel = Channel(router, self._on_request)
        self._listen()

    async def drain(self) -> None:
        """Returns when every ticket has been served, and the copies and transfers for them have ended."""
        node, member = self._node, self._member
        while node.tickets.pinning or self._handoffs.open_hits or (member and member.is_serving):
            await node.news()
        await self._copies.wait_for_loads()

    async def close(self) -> None:
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for session in list(self.sessions):
            self._end(session)
        while self.sessions:
            await self._node.news()
        self._channel.close()

    def _on_request(self, frames: list[bytes]) -> None:
        # A client writes its hello and its attaches before the requests that need them, but on the other socket.
        if frames[0] not in self._greeted:
            self._greet_newcomers()
        while (session := self._greeted.get(frames[0])) and self._on_lifeline(session):
            pass
        if session and session.can_queue:
            session.waiting.append(frames)
            session.waiting_bytes += sum(map(len, frames))
            return

        def send(reply: tuple[object, ...]) -> None:
            if not self._channel.send(reply, frames[0]) and session and not session.ending:
                log.info("pid %d takes no more replies, so its session ends", session.pid)
                self._end(session)

        answer(
            self._node, frames[1:], _requests, lambda request: self._handle(session, request), send
        )

    def _handle(self, session: Session | None, request: wire.Request) -> Answer:
        if not session:
            # This also stops ZMQ, which reconnects by itself, from replaying a job to the next daemon.
            raise Unavailable(
                "the daemon does not know this client: it has restarted, or is stopping"
            )
        if session.attaching:
            raise Overloaded(
                "too many requests wait behind this client's attach; wait for it to end"
            )
        match request:
            case wire.Lookup():
                return self._lookups.lookup(session, request)
            case wire.Load():
                return self._copies.load(session.attachment(request.attachment), request)
            case wire.Store():
                return self._copies.store(session.attachment(request.attachment), request)
            case wire.Pull():
                return self._handoffs.pull(session, request)
            case wire.Issue():
                return self._handoffs.issue(request)
            case wire.Decline():
                return self._handoffs.decline(request)
            case wire.Extend():
                self._node.tickets.extend(request.ticket)
            case wire.Renew():
                self.hits.renew(request.hit)
            case wire.Release():
                self.hits.release(request.hit)
            case wire.Detach():
                return self.attachments.detach(
                    session, request.attachment, returning=request.returning
                )
            case wire.Describe():
                session.description = request
            case wire.Status():
                return wire.Report(self._status())
            case wire.Watch():
                return self._watches.watch(session, request)
            case wire.Pause():
                return self.admin.pause(request.paused)
            case wire.Purge():
                return self.admin.purge(
                    request.namespace, {each.namespace.name for each in self.attachments}
                )
            case wire.Measure():
                if not self._member:
                    raise BadRequest("this daemon has no peers; start it with --listen")
                return self._member.measure(request.peer, request.nbytes)
        return wire.Done()

    def _greet_newcomers(self) -> None:
        while self._listener.fileno() >= 0 and self._accept():
            pass
        for session in [each for each in self.sessions if not (each.routing_id or each.ending)]:
            self._on_lifeline(session)

    async def _resume_after(self, session: Session, attach: Awaitable[wire.Done]) -> wire.Done:
        try:
            return await attach
        finally:
            session.attaching -= 1
            waiting, session.waiting, session.waiting_bytes = session.waiting, [], 0
            for frames in waiting:
                self._on_request(frames)

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> bool:
        try:
            lifeline, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                log.error("cannot accept a client: out of file descriptors; raise `ulimit -n`")
                self._loop.remove_reader(self._listener)
                self._loop.call_later(1, self._listen)
            return False
        lifeline.setblocking(False)
        pid, _, _ = struct.unpack(
            "3i", lifeline.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        )
        self.sessions.add(session := Session(lifeline, pid))
        self._loop.add_reader(lifeline, self._on_lifeline, session)
        session.deadline = self._loop.call_later(limits.SECONDS_FOR_HELLO, self._end, session)
        return True

    def _on_lifeline(self, session: Session) -> bool:
        """False if there was nothing to read."""
        try:
            data, fds, _, _ = socket.recv_fds(
                session.lifeline, wire.MAX_LIFELINE_MESSAGE, wire.MAX_ALLOCATIONS
            )
        except BlockingIOError:
            return False
        except ConnectionError:
            data, fds = b"", []

        def handle(request: wire.LifelineRequest) -> Answer:
            if isinstance(request, wire.Hello):
                return self._greet(session, request)
            if not session.routing_id:
                raise BadRequest("a session starts with hello")
            attach = self.attachments.attach(session, request, fds)
            session.attaching += 1
            return self._resume_after(session, attach)

        def send(reply: tuple[object, ...]) -> None:
            try:
                session.lifeline.send(self._encoder.encode(reply), socket.MSG_NOSIGNAL)
            except OSError:
                self._end(session)

        if session.deadline:
            session.deadline.cancel()
        if data:
            answer(self._node, [data], _lifeline_requests, handle, send)
        for fd in fds:
            os.close(fd)
        if not data or not session.routing_id:
            self._end(session)
        return True

    def _greet(self, session: Session, hello: wire.Hello) -> wire.Welcome:
        version = min(hello.newest, wire.NEWEST_VERSION)
        if version < max(hello.oldest, wire.OLDEST_VERSION):
            older = "daemon" if hello.oldest > wire.NEWEST_VERSION else "client"
            raise VersionMismatch(
                f"no protocol version in common: the client speaks {hello.oldest} to {hello.newest} and the "
                f"daemon {wire.OLDEST_VERSION} to {wire.NEWEST_VERSION}; upgrade the {older}"
            )
        if session.routing_id or hello.session in self._greeted:
            raise BadRequest("this session has already been opened")
        if len(self._greeted) >= limits.CLIENTS + hello.operator * limits.OPERATORS:
            ((pid, count),) = Counter(each.pid for each in self.sessions).most_common(1)
            raise Overloaded(
                f"the daemon has {limits.CLIENTS} clients, which is the limit; pid {pid} has {count} of them"
            )
        session.routing_id = hello.session
        self._greeted[hello.session] = session
        return wire.Welcome(version, bool(self._node.settings.events))

    def _end(self, session: Session) -> None:
        if not session.ending:
            session.ending = True
            self._loop.remove_reader(session.lifeline)
            self._greeted.pop(session.routing_id, None)
            self.hits.release_all(session)
            self._watches.end(session)
            self._node.spawn(self._hang_up(session))

    async def _hang_up(self, session: Session) -> None:
        await self.attachments.detach_all(session)
        with suppress(OSError), session.lifeline:
            if session.routing_id:
                session.lifeline.send(
                    self._encoder.encode((0, self._node.boot, wire.Goodbye())), socket.MSG_NOSIGNAL
                )
        self.sessions.remove(session)
        self._node.announce()
