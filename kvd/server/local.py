"""The sockets that this node's clients use, and the life of their sessions.

Requests come over ZMQ. Beside that, each client keeps a control socket: a plain Unix socket that
carries its greeting and its attaches, with their file descriptors. Its end is the session's end.

What must stay true:
- The daemon closes a control socket only when that client's copies have ended. An engine takes
  that as proof that it may reuse its blocks.
- A request acts after the hello and the attaches that were sent before it, on the other socket.
"""

import asyncio
import logging
import os
import socket
import time
from collections import Counter
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any

import zmq

from kvd.config.settings import Settings
from kvd.rpc import descriptors
from kvd.rpc.channel import Channel, private_sockets
from kvd.rpc.dispatch import Answer, Dispatcher
from kvd.rpc.tasks import spawn
from kvd.rpc.waiting import InFlight
from kvd_client import paths, wire
from kvd_client.codec import Decoder, Encoder
from kvd_client.errors import BadRequest, Overloaded, Unavailable, VersionMismatch

from . import limits
from .control import ControlListener
from .requests import Requests
from .session import Session

_UNREAD_REQUESTS = 64  # of one client; the rest wait in its own memory
_requests: Decoder[tuple[int, wire.Request]] = Decoder(tuple[wire.Id, wire.Request])
_control_requests: Decoder[tuple[int, wire.LifelineRequest]] = Decoder(
    tuple[wire.Id, wire.LifelineRequest]
)
log = logging.getLogger(__name__)


class LocalServer:
    def __init__(
        self,
        settings: Settings,
        context: zmq.Context[Any],
        dispatcher: Dispatcher,
        requests: Requests,
    ) -> None:
        self.sessions: set[Session] = set()
        self._settings = settings
        self._dispatcher = dispatcher
        self._requests = requests
        self._greeted: dict[bytes, Session] = {}  # by routing id
        self._ending = InFlight()
        self._encoder = Encoder()
        self._loop = asyncio.get_running_loop()

        router = context.socket(zmq.ROUTER)
        router.router_mandatory = True
        router.router_handover = True
        router.sndhwm = limits.UNREAD_REPLIES
        router.rcvhwm = _UNREAD_REQUESTS
        # ZMQ hangs up without a word on a larger message, so leave room for a refusal.
        router.maxmsgsize = 2 * wire.MAX_MESSAGE
        self._channel = Channel(router, self._on_request)
        self._listener = self._bind()

    def bind_again(self) -> None:
        """After the socket files were deleted. Clients that are connected notice nothing."""
        listener = self._bind()
        self._listener.accept_all()
        self._listener.close()
        self._listener = listener

    async def close(self) -> None:
        self._listener.close()
        for session in list(self.sessions):
            self._end(session)
        await self._ending.wait_until_idle()
        self._channel.close()

    def _bind(self) -> ControlListener:
        run_dir = self._settings.run_dir
        with private_sockets():
            self._channel.socket.bind(f"ipc://{run_dir / paths.REQUESTS}")
        self._channel.poke()
        return ControlListener(run_dir / paths.LIFELINE, self._open_session)

    # Requests over ZMQ

    def _on_request(self, frames: list[bytes]) -> None:
        routing_id = frames[0]
        session = self._catch_up_with(routing_id)
        if session and session.attaching and session.postpone(frames):
            return

        def send(reply: tuple[object, ...]) -> None:
            if not self._channel.send(reply, routing_id) and session and not session.is_ending:
                log.info("pid %d takes no more replies, so its session ends", session.pid)
                self._end(session)

        self._dispatcher.answer(frames[1:], _requests, partial(self._handle, session), send)

    def _catch_up_with(self, routing_id: bytes) -> Session | None:
        """A client writes its hello and its attaches before the requests that need them."""
        if routing_id not in self._greeted:
            self._listener.accept_all()
            for session in list(self.sessions):
                if not session.routing_id and not session.is_ending:
                    self._read_control(session)
        greeted = self._greeted.get(routing_id)
        while greeted and greeted.has_control_input():
            self._read_control(greeted)
            greeted = self._greeted.get(routing_id)
        return greeted

    def _handle(self, session: Session | None, request: wire.Request) -> Answer:
        if not session:
            # This also stops ZMQ, which reconnects by itself, from replaying a job to a new daemon.
            raise Unavailable(
                "the daemon does not know this client: it has restarted, or is stopping"
            )
        if session.attaching:
            raise Overloaded(
                "too many requests wait behind this client's attach; wait for it to end"
            )
        return self._requests.handle(session, request)

    # The control socket

    def _open_session(self, control: socket.socket, pid: int) -> None:
        session = Session(control, pid)
        self.sessions.add(session)
        self._loop.add_reader(control, self._read_control, session)
        session.greeting_deadline = self._loop.call_later(
            limits.SECONDS_FOR_HELLO, self._end, session
        )

    def _read_control(self, session: Session) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(
                session.control, wire.MAX_LIFELINE_MESSAGE, wire.MAX_ALLOCATIONS
            )
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
            fds = []
        if session.greeting_deadline:
            session.greeting_deadline.cancel()
        if data:
            handle = partial(self._handle_control, session, fds)
            self._dispatcher.answer([data], _control_requests, handle, partial(self._tell, session))
        for fd in fds:
            os.close(fd)
        if not data or not session.routing_id:
            self._end(session)

    def _handle_control(
        self, session: Session, fds: list[int], request: wire.LifelineRequest
    ) -> Answer:
        if isinstance(request, wire.Hello):
            return self._greet(session, request)
        if not session.routing_id:
            raise BadRequest("a session starts with hello")
        attach = self._requests.attachments.attach(session, request, fds)
        session.attaching += 1
        return self._resume_after(session, attach)

    def _tell(self, session: Session, reply: tuple[object, ...]) -> None:
        try:
            session.control.send(self._encoder.encode(reply), socket.MSG_NOSIGNAL)
        except OSError:
            self._end(session)

    async def _resume_after(self, session: Session, attach: Awaitable[wire.Done]) -> wire.Done:
        try:
            return await attach
        finally:
            session.attaching -= 1
            for frames in session.take_postponed():
                self._on_request(frames)

    def _greet(self, session: Session, hello: wire.Hello) -> wire.Welcome:
        version = min(hello.newest, wire.NEWEST_VERSION)
        if version < max(hello.oldest, wire.OLDEST_VERSION):
            older = "daemon" if hello.oldest > wire.NEWEST_VERSION else "client"
            raise VersionMismatch(
                f"no protocol version in common: the client speaks {hello.oldest} to "
                f"{hello.newest} and the daemon {wire.OLDEST_VERSION} to {wire.NEWEST_VERSION}; "
                f"upgrade the {older}"
            )
        if session.routing_id or hello.session in self._greeted:
            raise BadRequest("this session has already been opened")
        self._require_room(is_operator=hello.operator)
        session.routing_id = hello.session
        self._greeted[hello.session] = session
        return wire.Welcome(version, bool(self._settings.events), clock=time.monotonic())

    def _require_room(self, *, is_operator: bool) -> None:
        """An operator's command gets in when engines have filled the daemon."""
        most = limits.CLIENTS + limits.OPERATORS if is_operator else limits.CLIENTS
        if len(self._greeted) >= most:
            pid, count = Counter(session.pid for session in self.sessions).most_common(1)[0]
            raise Overloaded(
                f"the daemon has {limits.CLIENTS} clients, which is the limit; "
                f"pid {pid} has {count} of them"
            )
        if is_operator:
            descriptors.require_spare(descriptors.low_mark())
        else:
            # A client's ZMQ connection may not have been accepted yet, so each counts once more.
            descriptors.require_spare(descriptors.reserve() + len(self._greeted))

    def _end(self, session: Session) -> None:
        if not session.is_ending:
            session.is_ending = True
            self._loop.remove_reader(session.control)
            self._greeted.pop(session.routing_id, None)
            self._ending.begin()
            spawn("ending a session", self._hang_up(session))

    async def _hang_up(self, session: Session) -> None:
        try:
            await self._requests.end_session(session)
            with suppress(OSError), session.control:
                if session.routing_id:
                    goodbye = self._encoder.encode((0, self._dispatcher.boot, wire.Goodbye()))
                    session.control.send(goodbye, socket.MSG_NOSIGNAL)
            self.sessions.remove(session)
        finally:
            self._ending.end()
