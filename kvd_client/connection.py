"""One session with one daemon.

A session has two sockets. Requests go over ZMQ. The control socket (`lifeline.sock`) is a plain
Unix socket, which carries the greeting and the attaches with their file descriptors. Unlike ZMQ it
never reconnects, so its end tells each side that the other has gone.

No thread reads the replies. Whoever waits for a future calls `pump`, which delivers every reply
that has come.

What must stay true:

- Once a session has ended, it stays ended.
- A pending copy fails with `Unavailable` only when it can no longer touch the client's memory. That
  is at the end of the control socket, or after a grace period if the daemon crashed with copies
  queued on a GPU.
- `to_daemon_clock` never gives a later moment than it was asked for. The two clocks differ if a
  container has a time namespace of its own.
- Only `pump` and `close` wait for the daemon, and only until their deadline.
"""

import functools
import itertools
import math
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
from msgspec.structs import replace

from . import paths, wire
from .codec import Decoder, Encoder, packed
from .errors import BadRequest, KvdError, Unavailable, VersionMismatch, from_code
from .futures import Future, ignore

# ZMQ's descriptor signals an edge, which a call on another thread can consume.
_LONGEST_SLEEP = 0.01
_POLL_RESOLUTION = 0.001  # `poll` counts in whole milliseconds.
_SHORT_SLEEP = 0.00005
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_replies: Decoder[tuple[int, int, wire.Reply]] = Decoder(tuple[int, int, wire.Reply])
_control_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_control_sockets() -> None:
    """A forked child must not hide its parent's death, or the daemon would keep its memory."""
    for control_socket in _control_sockets:
        control_socket.close()


os.register_at_fork(after_in_child=_close_inherited_control_sockets)


@functools.cache
def _context(_pid: int) -> zmq.Context[Any]:
    """Each process keeps one for good. One that is garbage-collected with its socket hangs."""
    return zmq.Context()


class Connection:
    def __init__(self, run_dir: Path, operator: bool) -> None:
        self.run_dir = run_dir
        self.boot: int | None = None
        self.wants_tokens = False
        self.error: KvdError | None = None
        # The grace period after a crash: how long copies may outlast a daemon that said no goodbye.
        self.afterlife = 0.0
        self._copies_end = 0.0
        self._clock_offset = -math.inf  # the least by which the daemon's clock is ahead of ours
        self._control_socket = _dial(run_dir)
        _control_sockets.add(self._control_socket)
        self._lock = threading.RLock()
        self._encoder = Encoder()
        self._ids = itertools.count(1)
        self._pending: dict[int, Future[Any]] = {}
        self.version = wire.NEWEST_VERSION  # until the daemon has answered
        self._needed_versions: dict[int, int] = {}  # by request

        session = b"s" + os.urandom(15)  # a routing id must not start with a zero byte
        self._socket = _context(os.getpid()).socket(zmq.DEALER)
        self._socket.routing_id = session
        self._socket.linger = 0
        self._socket.sndhwm = 0
        self._socket.rcvhwm = 0
        self._socket.connect(f"ipc://{run_dir / paths.REQUESTS}")
        self._fds = (self._control_socket.fileno(), self._socket.fileno())
        self._control_poller = select.poll()
        self._control_poller.register(self._control_socket, select.POLLIN)

        self.greeting = Future(ignore)
        self.send_on_lifeline(
            wire.Hello(wire.OLDEST_VERSION, wire.NEWEST_VERSION, session, operator), self.greeting
        )

    def send(self, request: wire.Request, future: Future[Any]) -> None:
        with self._lock:
            can_pack = self.boot and self.version >= wire.PACKED_VERSION
            if can_pack and isinstance(request, wire.Lookup | wire.Finish):
                request = replace(request, groups=[packed(want) for want in request.groups])
            request_id = next(self._ids)
            data = self._encoder.encode((request_id, request))
            self._expect(request_id, future)
            self._socket.send(data, copy=True)

    def send_on_lifeline(
        self,
        request: wire.LifelineRequest,
        future: Future[Any],
        fds: Sequence[int] = (),
        since: int = 0,
    ) -> None:
        """Sends on the control socket. `since` is the first protocol version with this request."""
        with self._lock:
            request_id = next(self._ids)
            data = self._encoder.encode((request_id, request))
            self._expect(request_id, future)
            self._needed_versions[request_id] = since
            try:
                socket.send_fds(self._control_socket, [data], fds, socket.MSG_NOSIGNAL)
            except OSError as error:
                # Other requests live on, since only the socket's end proves that copies have ended.
                del self._pending[request_id]
                future._fail(
                    Unavailable(f"cannot write to the kvd daemon at {self.run_dir}: {error}")
                )

    def to_daemon_clock(self, moment: float) -> float:
        """Converts a time of `time.monotonic`, to within the delay of the promptest reply."""
        if not self.boot:
            raise Unavailable(f"the kvd daemon at {self.run_dir} has not answered yet")
        if self.version < wire.DEADLINE_VERSION:
            raise VersionMismatch("this daemon cannot enforce a store's deadline; upgrade it")
        return moment + self._clock_offset

    def pump(self, finished: Callable[[], bool], deadline: float) -> None:
        """Delivers replies until `finished` is true or the deadline has passed."""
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
            elif left < _POLL_RESOLUTION:
                time.sleep(min(left, _SHORT_SLEEP))
            else:
                poller.poll(int(min(left, _LONGEST_SLEEP) * 1000))

    def read(self) -> None:
        with self._lock:
            if not self.error:
                while cast(int, self._socket.get(_EVENTS)) & _POLLIN:
                    self._deliver(self._socket.recv())
                self._read_control_socket()
            if self.error and time.monotonic() >= self._copies_end:
                while self._pending:
                    _, future = self._pending.popitem()
                    future._fail(self.error)

    def close(self, timeout: float) -> bool:
        """Hangs up, and returns whether the daemon has too, as it does when its copies end."""
        with self._lock, suppress(OSError):
            self._control_socket.shutdown(socket.SHUT_WR)
        # A daemon that has been sent only the greeting, and has not answered it, has no memory.
        may_have_memory = bool(self.boot) or len(self._pending) > 1
        deadline = time.monotonic() + (timeout if may_have_memory else 0)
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

    def _read_control_socket(self) -> None:
        while not self.error and self._control_poller.poll(0):
            try:
                data = self._control_socket.recv(wire.MAX_LIFELINE_MESSAGE)
            except ConnectionError:
                continue  # This is reported once, ahead of the daemon's last messages.
            if data:
                self._deliver_from_control_socket(data)
            else:
                self._end(Unavailable(f"the kvd daemon at {self.run_dir} has gone away"))
                self._copies_end = time.monotonic() + self.afterlife

    def _deliver_from_control_socket(self, data: bytes) -> None:
        self.boot = self._deliver(data) or self.boot
        if self.greeting._error:
            self._end(self.greeting._error)

    def _deliver(self, data: bytes) -> int | None:
        """Returns the boot id in the reply."""
        try:
            request_id, boot, body = _replies.decode(data)
        except BadRequest:
            # Its request runs into the caller's deadline, as if the daemon were silent.
            return None
        if isinstance(body, wire.Welcome | wire.Found):
            self.wants_tokens = body.wants_tokens
        if isinstance(body, wire.Welcome | wire.Found | wire.Done) and body.clock is not None:
            self._clock_offset = max(self._clock_offset, body.clock - time.monotonic())
        if isinstance(body, wire.Welcome):
            self.version = body.version
        needed_version = self._needed_versions.pop(request_id, 0)
        if isinstance(body, wire.Goodbye):
            self.afterlife = 0
            return boot
        future = self._pending.pop(request_id, None)
        if future is None:
            return boot
        if not isinstance(body, wire.Refused):
            future._resolve(body, boot)
        elif needed_version > self.version:
            future._fail(
                VersionMismatch(
                    f"this memory needs protocol {needed_version}, "
                    f"but the daemon speaks {self.version}; upgrade the daemon"
                )
            )
        else:
            future._fail(from_code(body.code, body.message))
        return boot

    def _end(self, error: KvdError) -> None:
        self.error = self.error or error
        self.boot = None
        self._socket.close()
        self._control_socket.close()


def _dial(run_dir: Path) -> socket.socket:
    control_socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        control_socket.connect(str(run_dir / paths.LIFELINE))
    except OSError as error:
        control_socket.close()
        if isinstance(error, PermissionError):
            fix = "run as the daemon's user or in its group"
        elif isinstance(error, BlockingIOError):
            fix = "too many clients wait for it, so try again"
        else:
            fix = "start one with `kvd serve`, or give the run directory that it uses"
        raise Unavailable(
            f"no kvd daemon answers at {run_dir} ({error.strerror or error}); {fix}"
        ) from None
    return control_socket
