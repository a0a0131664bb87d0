"""The socket that peers call."""

import logging
import os
import socket
import time
from collections.abc import Callable
from typing import Any

import zmq

from kvd_client.codec import Decoder
from kvd_client.wire import Id

from ..answers import Answer, answer
from ..channel import Channel
from ..node import Node
from ..units import Address
from . import messages
from .addresses import cannot_listen
from .peer import HANDSHAKE_FAILED, configure
from .secret import Secret

_WARN_EVERY = 300.0
_requests: Decoder[tuple[int, messages.Request]] = Decoder(tuple[Id, messages.Request])
log = logging.getLogger(__name__)


class Listener:
    """It keeps the TCP socket itself, so that the port stays open while ZMQ's is replaced."""

    def __init__(
        self, node: Node, address: Address, handle: Callable[[messages.Request], Answer]
    ) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(
                address,
                family=family,
                backlog=socket.SOMAXCONN,
                dualstack_ipv6=address.host == "::",
            )
        except (OSError, ValueError) as error:
            raise cannot_listen(address, error) from None
        self._socket.setblocking(False)
        self.address = Address(*self._socket.getsockname()[:2])
        self._node = node
        self._handle = handle
        self._warned = -_WARN_EVERY
        self._channels: list[Channel] = []  # the socket and its monitor
        self._secret: Secret | None = None
        gate = node.zmq.socket(zmq.REP)  # without it, CURVE would accept any caller's key
        gate.bind("inproc://zeromq.zap.01")
        self._gate = Channel(gate, self._judge)

    def open(self, secret: Secret) -> None:
        """Hangs up on every caller, so that each must show the secret and say hello again."""

        def receive(frames: list[bytes]) -> None:
            answer(
                self._node,
                frames[1:],
                _requests,
                self._handle,
                lambda reply: channel.send(reply, frames[0]),
            )

        self._hang_up()
        self._secret = secret
        router: zmq.Socket[Any] = self._node.zmq.socket(zmq.ROUTER)
        secret.secure_listener(router)
        configure(router, self.address)
        monitor = router.get_monitor_socket(
            HANDSHAKE_FAILED, f"inproc://listener-{time.monotonic_ns()}"
        )
        router.set(zmq.USE_FD, os.dup(self._socket.fileno()))
        router.bind(f"tcp://{self.address}")
        self._channels = [
            channel := Channel(router, receive),
            Channel(monitor, self._on_failed_handshake),
        ]

    def close(self) -> None:
        self._hang_up()
        self._gate.close()
        self._socket.close()

    def _hang_up(self) -> None:
        if self._channels:
            self._channels[0].socket.disable_monitor()
        while self._channels:
            self._channels.pop().close()

    def _judge(self, frames: list[bytes]) -> None:
        status = b"200" if self._secret and self._secret.admits(frames[5:]) else b"400"
        self._gate.socket.send_multipart([*frames[:2], status, b"", b"", b""])

    def _on_failed_handshake(self, _frames: list[bytes]) -> None:
        self._node.counters.add("failed_handshakes")
        if time.monotonic() > self._warned + _WARN_EVERY:
            self._warned = time.monotonic()
            log.warning(
                "refused a caller without the cluster secret; all daemons need the same --secret-file"
            )
