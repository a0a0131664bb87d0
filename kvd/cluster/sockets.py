"""What both ends of a control connection have in common."""

from typing import NamedTuple

import zmq

from kvd.config.units import Address
from kvd.rpc.channel import Channel
from kvd_client.wire import MAX_MESSAGE

HANDSHAKE_FAILED = (
    zmq.Event.HANDSHAKE_FAILED_NO_DETAIL
    | zmq.Event.HANDSHAKE_FAILED_PROTOCOL
    | zmq.Event.HANDSHAKE_FAILED_AUTH
)


class Sockets(NamedTuple):
    messages: Channel
    monitor: Channel

    def close(self) -> None:
        self.messages.socket.disable_monitor()
        self.monitor.close()
        self.messages.close()


def configure(socket: zmq.Socket[bytes], address: Address) -> None:
    socket.ipv6 = ":" in address.host
    socket.maxmsgsize = 2 * MAX_MESSAGE
    # Find a host that has vanished without closing its connections.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 5
    socket.tcp_keepalive_intvl = 5
    # With data unacknowledged, TCP would otherwise retry for a quarter of an hour.
    socket.tcp_maxrt = 15_000
