"""The control connection to one other daemon.

A peer is dialled, shakes hands under the cluster secret, and is greeted. From then on it is UP, and
lookups ask it. ZMQ reports connections as they come and go, so an idle peer costs no heartbeat.

What must stay true:
- Each connection gets a new socket. Left to reconnect by itself, ZMQ would deliver stale requests.
- `_next` is the one thing that is scheduled for this peer: a dial, a deadline or a retry.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import zmq
from zmq.utils.monitor import parse_monitor_message

from kvd.config.units import Address
from kvd.rpc.channel import Channel
from kvd.rpc.tasks import spawn
from kvd_client.codec import Decoder
from kvd_client.errors import BadRequest, Unavailable
from kvd_client.wire import Ping, Refused

from . import messages
from .secret import Secret
from .sockets import HANDSHAKE_FAILED, Sockets, configure
from .this_daemon import ENCRYPT_FIX, ThisDaemon

_EVENTS = (
    HANDSHAKE_FAILED
    | zmq.Event.HANDSHAKE_SUCCEEDED
    | zmq.Event.DISCONNECTED
    | zmq.Event.CONNECT_RETRIED
)
_FIRST_RETRY = 0.1
_LONGEST_RETRY = 5.0
_LONGEST_REST = 60.0  # after pulls that failed
_replies: Decoder[tuple[int, int, messages.Reply]] = Decoder(tuple[int, int, messages.Reply])
_ids = itertools.count(1)
log = logging.getLogger(__name__)


class PeerState(StrEnum):
    CONNECTING = "connecting"
    UP = "up"
    SILENT = "silent"  # it has missed a deadline
    FAILING = "failing"  # it answers, but a pull from it has failed
    DOWN = "down"
    WRONG_SECRET = "wrong_secret"
    INCOMPATIBLE = "incompatible"
    NO_RDMA = "no_rdma"
    SELF = "self"


class KeyShares(NamedTuple):
    """What the two ends gave in their greeting. Both are empty without encryption."""

    ours: bytes = b""
    theirs: bytes = b""


@dataclass(frozen=True)
class PeerEvents:
    changed: Callable[["Peer"], None]  # its state
    greeted: Callable[["Peer"], None]
    hung_up: Callable[["Peer"], None]


class Peer:
    def __init__(self, us: ThisDaemon, address: Address, events: PeerEvents) -> None:
        self.address = address
        self.state = PeerState.CONNECTING
        self.detail = ""
        self.boot = 0
        self.version = 0  # of the cluster protocol
        self.worker = b""  # its UCX address; empty while there is no connection
        self.key_shares = KeyShares()
        self.secret = us.secrets[0]  # of the latest dial
        self.last_of_use = 0.0
        self._us = us
        self._events = events
        self._loop = asyncio.get_running_loop()
        self._pending: dict[int, asyncio.Future[messages.Reply]] = {}
        self._sockets: Sockets | None = None
        self._is_closed = False
        self._failures = 0  # in a row
        self._last_worker = b""  # its transfers get one redial, since a reload only hangs up
        self._next: asyncio.Handle | asyncio.Task[None] = self._loop.call_soon(self._dial)

    @property
    def transport(self) -> str:
        """Empty until UCX has had a reason to connect."""
        return self._us.ucx.links.lanes.get(self.worker, "")

    def call(self, request: messages.Request) -> asyncio.Future[messages.Reply]:
        """The future never raises: a lost connection answers `Refused`."""
        future: asyncio.Future[messages.Reply] = self._loop.create_future()
        request_id = next(_ids)
        if self._sockets and self._sockets.messages.send((request_id, request)):
            self._pending[request_id] = future
            self._us.counters.add("peer_requests", label=type(request).__name__.lower())
        else:
            future.set_result(Refused(Unavailable.code, "not connected"))
        return future

    def missed_deadline(self) -> None:
        if self.state is PeerState.UP:
            self._next = spawn("pinging a peer", self._wait_until_prompt())
            self._enter(
                PeerState.SILENT,
                "it missed a deadline, and is not asked again until it answers in time",
            )

    def transfer_ended(self, error: str | None) -> None:
        """A peer that answers but cannot send would turn every hit into a failed load."""
        if not error:
            self._failures = 0
            self.last_of_use = time.monotonic()
        elif self.state is PeerState.UP:
            rest = self._back_off(_LONGEST_REST)
            self._next = self._loop.call_later(rest, self._enter, PeerState.UP)
            self._enter(
                PeerState.FAILING,
                f"a pull failed ({error}); check that UCX's own port is reachable",
            )

    def redial(self) -> None:
        """Try now, rather than after the back-off."""
        is_waiting = self.state in (PeerState.DOWN, PeerState.WRONG_SECRET) and not self._sockets
        if is_waiting and not self._is_closed:
            self._next.cancel()
            self._next = self._loop.call_soon(self._dial)

    def reconnect(self) -> None:
        self._lose(PeerState.CONNECTING, "")

    def close(self) -> None:
        self._is_closed = True
        self._hang_up()
        self._forget_last_worker()
        self.state = PeerState.DOWN

    def _dial(self, secret: Secret | None = None) -> None:
        self.secret = secret or self._us.secrets[0]
        try:
            self._sockets = self._connect()
        except zmq.ZMQError as error:
            self._lose(PeerState.DOWN, f"cannot open a socket ({error}); raise `ulimit -n`")
            return
        patience = self._us.settings.current.peer_timeout
        self._next = self._loop.call_later(
            patience, self._lose, PeerState.DOWN, f"no answer within {patience:g} s"
        )

    def _connect(self) -> Sockets:
        with ExitStack() as undo:
            dealer = self._us.zmq.socket(zmq.DEALER)
            undo.callback(dealer.close)
            self.secret.secure_caller(dealer)
            configure(dealer, self.address)
            # A frozen peer would run into a limit, and look like one with another secret.
            dealer.handshake_ivl = 0
            monitor = dealer.get_monitor_socket(_EVENTS, f"inproc://peer-{next(_ids)}")
            undo.callback(monitor.close)
            dealer.connect(f"tcp://{self.address}")
            undo.pop_all()
        return Sockets(Channel(dealer, self._on_reply), Channel(monitor, self._on_event))

    def _on_event(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        last_secret = self._us.secrets[-1]
        if event == zmq.Event.HANDSHAKE_SUCCEEDED:
            hello = self._us.hello()
            self.key_shares = KeyShares(ours=hello.key_share)
            self.call(hello).add_done_callback(self._on_greeting)
        elif not event & HANDSHAKE_FAILED:
            self._lose(
                PeerState.DOWN, "cannot connect; check that it runs and listens on this address"
            )
        elif self.secret != last_secret:
            self._hang_up()
            self._dial(last_secret)
        else:
            self._lose(
                PeerState.WRONG_SECRET,
                "it refused the handshake; give both daemons the same --secret-file",
            )

    def _on_greeting(self, future: asyncio.Future[messages.Reply]) -> None:
        reply = future.result()
        if not self._sockets:
            return
        if isinstance(reply, messages.Welcome):
            self._next.cancel()
            self._next = spawn("admitting a peer", self._admit(reply))
        elif isinstance(reply, Refused) and reply.code != Unavailable.code:
            self._next.cancel()
            self._enter(PeerState.INCOMPATIBLE, reply.message)

    async def _admit(self, welcome: messages.Welcome) -> None:
        if self.boot == self._us.boot:
            self._enter(PeerState.SELF)
            return
        if self.key_shares.ours and not welcome.key_share:
            self._enter(PeerState.INCOMPATIBLE, f"only this daemon encrypts blocks; {ENCRYPT_FIX}")
            return
        if welcome.worker != self._last_worker:
            self._forget_last_worker()
        if self._us.settings.current.require_rdma or welcome.require_rdma:
            refusal = await asyncio.shield(self._us.ucx.links.check_rdma(welcome.worker))
            if refusal:
                self._enter(PeerState.NO_RDMA, refusal)
                return
        self.version = welcome.version
        self.worker = welcome.worker
        self.key_shares = self.key_shares._replace(theirs=welcome.key_share)
        self._last_worker = b""
        self._failures = 0
        self._enter(PeerState.UP)
        self._events.greeted(self)

    def _on_reply(self, frames: list[bytes]) -> None:
        try:
            request_id, self.boot, body = _replies.decode(frames[0])
        except BadRequest as error:
            self._enter(PeerState.INCOMPATIBLE, str(error))
            return
        future = self._pending.pop(request_id, None)
        if future:
            future.set_result(body)

    def _lose(self, state: PeerState, detail: str) -> None:
        was_connected = bool(self.worker)
        if was_connected:
            self._failures = 0
        else:
            self._forget_last_worker()
        self._hang_up()
        self._next = self._loop.call_later(self._back_off(_LONGEST_RETRY), self._dial)
        self._enter(state, detail)

    def _hang_up(self) -> None:
        self._next.cancel()
        if self._sockets:
            self._sockets.close()
            self._sockets = None
        for future in self._pending.values():
            future.set_result(Refused(Unavailable.code, "the connection was lost"))
        self._pending.clear()
        if self.worker:
            self._events.hung_up(self)
            self._last_worker = self.worker
            self.worker = b""

    def _forget_last_worker(self) -> None:
        if self._last_worker:
            self._us.ucx.links.forget(self._last_worker)
            self._last_worker = b""

    def _back_off(self, longest: float) -> float:
        self._failures = min(self._failures + 1, 16)
        return min(longest, _FIRST_RETRY * 2.0**self._failures)

    async def _wait_until_prompt(self) -> None:
        """A late answer proves nothing: a peer that is always late would delay every lookup."""
        while True:
            await asyncio.sleep(self._back_off(_LONGEST_RETRY))
            deadline = time.monotonic() + self._us.settings.current.peer_lookup_timeout / 2
            reply = await asyncio.shield(self.call(Ping()))
            if not isinstance(reply, Refused) and time.monotonic() < deadline:
                self._enter(PeerState.UP)
                return

    def _enter(self, state: PeerState, detail: str = "") -> None:
        if state is self.state:
            return
        if detail:
            log.warning("peer %s: %s: %s", self.address, state.replace("_", " "), detail)
        else:
            log.info("peer %s: %s", self.address, state.replace("_", " "))
        self.state = state
        self.detail = detail
        self._events.changed(self)
