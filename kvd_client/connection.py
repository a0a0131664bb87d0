"""One session with one daemon. Once it has ended, it stays ended."""

import functools
import itertools
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Any, cast

import zmq

from . import paths, wire
from .codec import Decoder, Encoder
from .errors import BadRequest, KvdError, Unavailable, VersionMismatch, from_code
from .futures import Future, ignore

# ZMQ's descriptor signals an edge, which a call on another thread can consume.
_LONGEST_SLEEP = 0.01
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_replies: Decoder[tuple[int, int, wire.Reply]] = Decoder(tuple[int, int, wire.Reply])
_lifelines: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _drop_inherited_lifelines() -> None:
    """Or a forked child would hide its parent's death, and the daemon would keep the parent's memory."""
    for lifeline in _lifelines:
        lifeline.close()


os.register_at_fork(after_in_child=_drop_inherited_lifelines)


@functools.cache
def _context(_pid: int) -> zmq.Context[Any]:
    """One a process, for good: a context that is garbage-collected together with its socket hangs."""
    return zmq.Context()


class Connection:
    """Nothing here blocks on the daemon except `pump` and `close`, and those only until their deadline."""

    def __init__(self, run_dir: Path, operator: bool) -> None:
        self.run_dir = run_dir
        self.boot: int | None = None
        self.wants_tokens = False
        self.error: KvdError | None = None
        self.afterlife = 0.0  # how long copies may outlast a daemon that went without a goodbye
        self._copies_end = 0.0
        self._lifeline = _dial(run_dir)
        _lifelines.add(self._lifeline)
        self._lock = threading.RLock()
        self._encoder = Encoder()
        self._ids = itertools.count(1)
        self._pending: dict[int, Future[Any]] = {}
        self.version = wire.NEWEST_VERSION  # until the daemon has answered
        self._needed_versions: dict[int, int] = {}  # by request

        session = b"s" + os.urandom(15)  # a routing id must not start with a zero byte
        self._socket = _context(os.getpid()).socket(zmq.DEALER)
        self._socket.routing_id = session
        self._socket.linger = self._socket.sndhwm = self._socket.rcvhwm = 0
        self._socket.connect(f"ipc://{run_dir / paths.REQUESTS}")
        self._fds = (self._lifeline.fileno(), self._socket.fileno())
        self._lifeline_poller = select.poll()
        self._lifeline_poller.register(self._lifeline, select.POLLIN)

        self.greeting = Future(ignore)
        self.send_on_lifeline(
            wire.Hello(wire.OLDEST_VERSION, wire.NEWEST_VERSION, session, operator), self.greeting
        )

    def send(self, request: wire.Request, future: Future[Any]) -> None:
        with self._lock:
            data = self._encoder.encode((request_id := next(self._ids), request))
            self._expect(request_id, future)
            self._socket.send(data, copy=True)

    def send_on_lifeline(
        self,
        request: wire.LifelineRequest,
        future: Future[Any],
        fds: Sequence[int] = (),
        since: int = 0,
    ) -> None:
        """`since` is the first protocol version that has this request."""
        with self._lock:
            data = self._encoder.encode((request_id := next(self._ids), request))
            self._expect(request_id, future)
            self._needed_versions[request_id] = since
            try:
                socket.send_fds(self._lifeline, [data], fds, socket.MSG_NOSIGNAL)
            except OSError as error:
                # Only the lifeline's end proves that copies have ended, so other requests live on.
                del self._pending[request_id]
                future._fail(
                    Unavailable(f"cannot write to the kvd daemon at {self.run_dir}: {error}")
                )

    def pump(self, finished: Callable[[], bool], deadline: float) -> None:
        poller = select.poll()
        for fd in self._fds:
            poller.register(fd, select.POLLIN)
        while True:
            self.read()
            left = deadline - time.monotonic()
            if finished() or left <= 0:
                return
            if self.error:
                time.sleep(min(left, _LONGEST_SLEEP))
            elif left < 0.001:  # poll counts in whole milliseconds
                time.sleep(min(left, 0.00005))
            else:
                poller.poll(int(min(left, _LONGEST_SLEEP) * 1000))

    def read(self) -> None:
        with self._lock:
            if not self.error:
                while cast(int, self._socket.get(_EVENTS)) & _POLLIN:
                    self._deliver(self._socket.recv())
                self._read_lifeline()
            if self.error and time.monotonic() >= self._copies_end:
                while self._pending:
                    self._pending.popitem()[1]._fail(self.error)

    def close(self, timeout: float) -> bool:
        """Waits for the daemon to hang up in turn, which it does when its copies have ended. False if it has not."""
        with self._lock, suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + (timeout if self.boot or len(self._pending) > 1 else 0)
        self.pump(lambda: self.error is not None and not self._pending, deadline)
        with self._lock:
            hung_up = self.error is not None
            self._end(KvdError("the client was closed before the daemon answered"))
            self._copies_end = 0
            self.read()
        return hung_up

    def _expect(self, request_id: int, future: Future[Any]) -> None:
        if self.error:
            raise copy(self.error)
        self._pending[request_id] = future
        future._pump = self.pump

    def _read_lifeline(self) -> None:
        while not self.error and self._lifeline_poller.poll(0):
            try:
                data = self._lifeline.recv(wire.MAX_LIFELINE_MESSAGE)
            except ConnectionError:
                continue  # reported once, ahead of the daemon's last words
            if data:
                self._deliver_from_lifeline(data)
            else:
                self._end(Unavailable(f"the kvd daemon at {self.run_dir} has gone away"))
                self._copies_end = time.monotonic() + self.afterlife

    def _deliver_from_lifeline(self, data: bytes) -> None:
        self.boot = self._deliver(data) or self.boot
        if refusal := self.greeting._error:
            self._end(refusal)

    def _deliver(self, data: bytes) -> int | None:
        """Returns the boot id in the reply."""
        try:
            request_id, boot, body = _replies.decode(data)
        except BadRequest:
            return None  # its request runs into the caller's deadline, as if the daemon were silent
        if isinstance(body, wire.Welcome | wire.Found):
            self.wants_tokens = body.wants_tokens
        if isinstance(body, wire.Welcome):
            self.version = body.version
        needed_version = self._needed_versions.pop(request_id, 0)
        if isinstance(body, wire.Goodbye):
            self.afterlife = 0
        elif future := self._pending.pop(request_id, None):
            if isinstance(body, wire.Refused) and needed_version > self.version:
                speaks = f"this memory needs protocol {needed_version}, but the daemon speaks {self.version}"
                future._fail(VersionMismatch(f"{speaks}; upgrade the daemon"))
            elif isinstance(body, wire.Refused):
                future._fail(from_code(body.code, body.message))
            else:
                future._resolve(body, boot)
        return boot

    def _end(self, error: KvdError) -> None:
        self.error = self.error or error
        self.boot = None
        self._socket.close()
        self._lifeline.close()


def _dial(run_dir: Path) -> socket.socket:
    lifeline = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        lifeline.connect(str(run_dir / paths.LIFELINE))
    except OSError as error:
        lifeline.close()
        fix = (
            "run as the daemon's user or in its group"
            if isinstance(error, PermissionError)
            else "start one with `kvd serve`, or give the run directory that it uses"
        )
        raise Unavailable(
            f"no kvd daemon answers at {run_dir} ({error.strerror or error}); {fix}"
        ) from None
    return lifeline
