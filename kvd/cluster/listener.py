"""The socket that peers call."""

import logging
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import zmq

from kvd.config.units import Address
from kvd.metrics.counters import Counters
from kvd.rpc.channel import Channel
from kvd.rpc.dispatch import Answer, Dispatcher
from kvd.transport.addresses import cannot_listen
from kvd_client.codec import Decoder
from kvd_client.wire import Id

from . import messages
from .secret import Secret
from .sockets import HANDSHAKE_FAILED, Sockets, configure

_BETWEEN_WARNINGS = 300.0
_requests: Decoder[tuple[int, messages.Request]] = Decoder(tuple[Id, messages.Request])
log = logging.getLogger(__name__)


class PeerListener:
    """It keeps the TCP socket itself, so that the port stays open while ZMQ's is replaced."""

    def __init__(
        self,
        address: Address,
        context: zmq.Context[Any],
        dispatcher: Dispatcher,
        counters: Counters,
        handle: Callable[[messages.Request], Answer],
    ) -> None:
        try:
            self._socket = socket.create_server(
                address,
                family=socket.AF_INET6 if ":" in address.host else socket.AF_INET,
                backlog=socket.SOMAXCONN,
                dualstack_ipv6=address.host == "::",
            )
        except (OSError, ValueError) as error:
            raise cannot_listen(address, error) from None
        self._socket.setblocking(False)
        self.address = Address(*self._socket.getsockname()[:2])
        self._context = context
        self._dispatcher = dispatcher
        self._counters = counters
        self._handle = handle
        self._next_warning = 0.0
        self._sockets: Sockets | None = None
        self._secret: Secret | None = None
        gate = context.socket(zmq.REP)  # without it, CURVE would accept any caller's key
        gate.bind("inproc://zeromq.zap.01")
        self._gate = Channel(gate, self._judge)

    def open(self, secret: Secret) -> None:
        """Hang up on every caller, so that each must show the secret and say hello again."""

        def receive(frames: list[bytes]) -> None:
            send = partial(channel.send, to=frames[0])
            self._dispatcher.answer(frames[1:], _requests, self._handle, send)

        self._hang_up()
        self._secret = secret
        router = self._context.socket(zmq.ROUTER)
        secret.secure_listener(router)
        configure(router, self.address)
        monitor_address = f"inproc://listener-{time.monotonic_ns()}"
        monitor = router.get_monitor_socket(HANDSHAKE_FAILED, monitor_address)
        router.set(zmq.USE_FD, os.dup(self._socket.fileno()))
        router.bind(f"tcp://{self.address}")
        channel = Channel(router, receive)
        self._sockets = Sockets(channel, Channel(monitor, self._on_failed_handshake))

    def close(self) -> None:
        self._hang_up()
        self._gate.close()
        self._socket.close()

    def _hang_up(self) -> None:
        if self._sockets:
            self._sockets.close()
            self._sockets = None

    def _judge(self, frames: list[bytes]) -> None:
        """Answer ZMQ's question whether to admit a caller, as its ZAP protocol has it."""
        is_admitted = self._secret and self._secret.admits(frames[5:])
        status = b"200" if is_admitted else b"400"
        self._gate.socket.send_multipart([*frames[:2], status, b"", b"", b""])

    def _on_failed_handshake(self, _frames: list[bytes]) -> None:
        self._counters.add("failed_handshakes")
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _BETWEEN_WARNINGS
            log.warning(
                "refused a caller without the cluster secret; "
                "all daemons need the same --secret-file"
            )
