"""The control connection to one other daemon."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Literal, NamedTuple

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvd_client.codec import Decoder
from kvd_client.errors import BadRequest, Unavailable
from kvd_client.wire import MAX_MESSAGE, Ping, Refused

from ..channel import Channel
from ..node import Node
from ..units import Address
from . import messages
from .secret import Secret
from .ucx import Ucx

State = Literal[
    "connecting",
    "up",
    "silent",
    "failing",
    "down",
    "wrong_secret",
    "incompatible",
    "no_rdma",
    "self",
]

HANDSHAKE_FAILED = (
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL
    | zmq.Event.HANDSHAKE_FAILED_PROTOCOL
    | zmq.Event.HANDSHAKE_FAILED_AUTH
)
_EVENTS = (
    HANDSHAKE_FAILED
    | zmq.Event.HANDSHAKE_SUCCEEDED
    | zmq.Event.DISCONNECTED
    | zmq.Event.CONNECT_RETRIED
)
_FIRST_RETRY, _LONGEST_RETRY, _LONGEST_REST = 0.1, 5.0, 60.0
_replies: Decoder[tuple[int, int, messages.Reply]] = Decoder(tuple[int, int, messages.Reply])
_ids = itertools.count(1)
log = logging.getLogger(__name__)


class Caller(NamedTuple):
    """What all of a daemon's peers have in common."""

    node: Node
    ucx: Ucx
    tuning: dict[str, str]
    secrets: list[Secret]
    changed: Callable[["Peer"], None]
    greeted: Callable[["Peer"], None]


class Peer:
    """ZMQ reports connections as they come and go, so an idle peer costs no heartbeat.

    Each connection gets a new socket. Left to reconnect by itself, ZMQ would deliver stale requests.
    """

    def __init__(self, caller: Caller, address: Address) -> None:
        self.address = address
        self.state: State = "connecting"
        self.detail = ""
        self.boot = 0
        self.worker = b""  # empty while there is no connection
        self.secret = caller.secrets[0]  # of the latest dial
        self.last_of_use = 0.0
        self._caller = caller
        self._node = caller.node
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, asyncio.Future[messages.Reply]] = {}
        self._channels: list[Channel] = []  # the socket and its monitor
        self._failures = 0  # in a row
        self._last_worker = b""  # its transfers get one redial, since a reload only hangs up
        self._next: asyncio.Handle | asyncio.Task[None] = self._loop.call_soon(self._dial)

    @property
    def transport(self) -> str:
        """Empty until UCX has had a reason to connect."""
        return self._caller.ucx.transports.get(self.worker, "")

    def call(self, request: messages.Request) -> asyncio.Future[messages.Reply]:
        """The future never raises: a lost connection answers `Refused`."""
        future: asyncio.Future[messages.Reply] = self._loop.create_future()
        request_id = next(_ids)
        if self._channels and self._channels[0].send((request_id, request)):
            self._pending[request_id] = future
            self._node.counters.add("peer_requests", label=type(request).__name__.lower())
        else:
            future.set_result(Refused(Unavailable.code, "not connected"))
        return future

    def missed_deadline(self) -> None:
        if self.state == "up":
            self._next = self._loop.create_task(self._wait_until_prompt())
            self._enter(
                "silent", "it missed a deadline, and is not asked again until it answers in time"
            )

    def transfer_ended(self, error: str | None) -> None:
        """A peer that answers but cannot send would turn every hit into a failed load."""
        if not error:
            self._failures, self.last_of_use = 0, time.monotonic()
        elif self.state == "up":
            self._next = self._loop.call_later(self._back_off(_LONGEST_REST), self._enter, "up")
            self._enter(
                "failing", f"a pull failed ({error}); check that UCX's own port is reachable"
            )

    def redial(self) -> None:
        """Tries now, rather than after the back-off."""
        if self.state in ("down", "wrong_secret") and not self._channels:
            self._next.cancel()
            self._next = self._loop.call_soon(self._dial)

    def reconnect(self) -> None:
        self._lose("connecting", "")

    def close(self) -> None:
        self._hang_up()
        self._forget_worker()
        self.state = "down"

    def _hang_up(self) -> None:
        self._next.cancel()
        if self._channels:
            self._channels[0].socket.disable_monitor()
        while self._channels:
            self._channels.pop().close()
        while self._pending:
            self._pending.popitem()[1].set_result(
                Refused(Unavailable.code, "the connection was lost")
            )
        if self.worker:
            self._node.identities.forget_peer(self.boot)
            self._last_worker, self.worker = self.worker, b""

    def _forget_worker(self) -> None:
        if self._last_worker:
            self._caller.ucx.forget(self._last_worker, "the connection was lost")
            self._last_worker = b""

    def _dial(self, which: int = 0) -> None:
        self.secret = self._caller.secrets[which]
        try:
            with ExitStack() as undo:
                undo.callback((dealer := self._node.zmq.socket(zmq.DEALER)).close)
                self.secret.secure_caller(dealer)
                configure(dealer, self.address)
                dealer.handshake_ivl = (
                    0  # a frozen peer would run into it, and look like one with another secret
                )
                undo.callback(
                    (
                        monitor := dealer.get_monitor_socket(_EVENTS, f"inproc://peer-{next(_ids)}")
                    ).close
                )
                dealer.connect(f"tcp://{self.address}")
                undo.pop_all()
        except zmq.ZMQError as error:
            self._lose("down", f"cannot open a socket ({error}); raise `ulimit -n`")
            return
        self._channels = [Channel(dealer, self._on_reply), Channel(monitor, self._on_event)]
        patience = self._node.settings.peer_timeout
        self._next = self._loop.call_later(
            patience, self._lose, "down", f"no answer within {patience:g} s"
        )

    def _on_event(self, frames: list[bytes]) -> None:
        event, node = parse_monitor_message(frames)["event"], self._node
        if event == zmq.Event.HANDSHAKE_SUCCEEDED:
            versions = messages.OLDEST_VERSION, messages.NEWEST_VERSION
            hello = messages.Hello(
                *versions, self._caller.tuning, node.settings.cache_epoch, node.boot
            )
            self.call(hello).add_done_callback(self._on_greeting)
        elif not event & HANDSHAKE_FAILED:
            self._lose("down", "cannot connect; check that it runs and listens on this address")
        elif self.secret != self._caller.secrets[-1]:
            self._hang_up()
            self._dial(-1)
        else:
            self._lose(
                "wrong_secret", "it refused the handshake; give both daemons the same --secret-file"
            )

    def _lose(self, state: State, detail: str) -> None:
        self._failures *= not self.worker
        if not self.worker:
            self._forget_worker()
        self._hang_up()
        self._next = self._loop.call_later(self._back_off(_LONGEST_RETRY), self._dial)
        self._enter(state, detail)

    def _back_off(self, longest: float) -> float:
        self._failures = min(self._failures + 1, 16)
        return min(longest, _FIRST_RETRY * 2.0**self._failures)

    async def _wait_until_prompt(self) -> None:
        """A late answer proves nothing: a peer that is always late would delay every other lookup."""
        while True:
            await asyncio.sleep(self._back_off(_LONGEST_RETRY))
            start = time.monotonic()
            reply = await asyncio.shield(self.call(Ping()))
            if (
                not isinstance(reply, Refused)
                and time.monotonic() - start < self._node.settings.peer_lookup_timeout / 2
            ):
                return self._enter("up")

    def _on_greeting(self, future: asyncio.Future[messages.Reply]) -> None:
        reply = future.result()
        if isinstance(reply, messages.Welcome) and self._channels:
            self._next.cancel()
            self._next = self._loop.create_task(self._admit(reply))
        elif isinstance(reply, Refused) and reply.code != Unavailable.code and self._channels:
            self._next.cancel()
            self._enter("incompatible", reply.message)

    async def _admit(self, welcome: messages.Welcome) -> None:
        if self.boot == self._node.boot:
            return self._enter("self")
        if welcome.worker != self._last_worker:
            self._forget_worker()
        needs_rdma = self._node.settings.require_rdma or welcome.require_rdma
        if needs_rdma and (
            refusal := await asyncio.shield(self._caller.ucx.connect_by_rdma(welcome.worker))
        ):
            return self._enter("no_rdma", refusal)
        self.worker, self._last_worker, self._failures = welcome.worker, b"", 0
        self._enter("up")
        return self._caller.greeted(self)

    def _on_reply(self, frames: list[bytes]) -> None:
        try:
            request_id, self.boot, body = _replies.decode(frames[0])
        except BadRequest as error:
            self._enter("incompatible", str(error))
            return
        if future := self._pending.pop(request_id, None):
            future.set_result(body)

    def _enter(self, state: State, detail: str = "") -> None:
        if state != self.state:
            level = logging.WARNING if detail else logging.INFO
            log.log(
                level,
                "peer %s: %s%s",
                self.address,
                state.replace("_", " "),
                detail and f": {detail}",
            )
            self.state, self.detail = state, detail
            self._caller.changed(self)


def configure(socket: zmq.Socket[bytes], address: Address) -> None:
    """What both ends of a control connection have in common."""
    socket.ipv6 = ":" in address.host
    socket.maxmsgsize = 2 * MAX_MESSAGE
    socket.tcp_keepalive = 1  # finds a host that vanished without closing its connections
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 5
    socket.tcp_maxrt = (
        15_000  # or, with data unacknowledged, TCP would retry for a quarter of an hour
    )
