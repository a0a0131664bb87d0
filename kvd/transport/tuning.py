"""Configures UCX, which reads its settings from the environment.

A variable that the operator has already set is left alone.
"""

import ipaddress
import os
from typing import NamedTuple

from kvd.config.errors import StartError

from . import adapters
from .addresses import interface_of
from .libucx import UcxError

_ALWAYS = {
    # Large segments give three times the throughput of the default.
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
    # With blocking connects, one unreachable peer would hold up every transfer.
    "UCX_TCP_CONN_NB": "y",
    # The advertised address may be on a bridge.
    "UCX_TCP_BRIDGE_ENABLE": "y",
    "UCX_TCP_KEEPIDLE": "1s",
    "UCX_TCP_KEEPINTVL": "1s",
    "UCX_TCP_KEEPCNT": "3",
    # By default UCX takes over SIGHUP, which the daemon needs for reloading.
    "UCX_DEBUG_SIGNO": "0",
    # The pool is host memory, and UCX's CUDA modules could create a context on a GPU.
    "UCX_MODULES": "^cuda,rocm,ze",
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_LEVEL": "error",
    # Daemons of release 0.1 send tagged messages, and have these two.
    "UCX_RNDV_THRESH": "8192",
    "UCX_MAX_RNDV_RAILS": "1",
}
_WITH_RDMA = {
    # Daemons on one machine use the network too, since shared memory cannot report a dead peer.
    "UCX_TLS": "ib,tcp",
    # Rather fail a read than have the holder's UCX emulate it, which aborts if the reader dies.
    "UCX_PROTOS": "^get/am/bcopy",
}
_WITHOUT_RDMA = {
    "UCX_TLS": "tcp",
    # With active messages, closing an endpoint stops the writes of tagged messages.
    "UCX_RNDV_SCHEME": "am",
}
# Peers must agree on these, because a segment that is larger than expected crashes the receiver.
_SHARED_WITH_PEERS = ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE")
_NAMES_OF_RDMA = ("all", "ib", "rc", "dc", "srd")  # in UCX_TLS, before any underscore


class Tuning(NamedTuple):
    rdma_ports: list[str]  # those that UCX will use
    devices: str  # all that it will use, as in UCX_NET_DEVICES
    shared: dict[str, str]  # the settings on which peers must agree


def tune(host: str) -> Tuning:
    """Set the environment for a daemon that advertises the IP address `host`, and load UCX."""
    _set_defaults(_ALWAYS)
    _set_defaults({"UCX_TCP_AF_PRIO": "inet6" if ":" in host else "inet"})
    ports = [] if ipaddress.ip_address(host).is_loopback else _allowed_rdma_ports()
    _set_defaults(_WITH_RDMA if ports else _WITHOUT_RDMA)
    _set_defaults({"UCX_MAX_RMA_RAILS": str(max(1, len(ports)))})
    interface = interface_of(host)
    if interface:
        _set_defaults({"UCX_NET_DEVICES": ",".join([*ports, interface])})
    return Tuning(
        rdma_ports=ports,
        devices=os.environ.get("UCX_NET_DEVICES", "all"),
        shared={name: os.environ[name].upper() for name in _SHARED_WITH_PEERS},
    )


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def _allowed_rdma_ports() -> list[str]:
    """The usable ports that the operator's own variables do not rule out."""
    if not _allows_rdma(os.environ.get("UCX_TLS", "all")):
        return []
    try:
        ports = adapters.usable_ports()
    except UcxError as error:
        raise StartError(
            f"UCX cannot list the RDMA adapters ({error}); check its variables, or set UCX_TLS=tcp"
        ) from None
    devices = os.environ.get("UCX_NET_DEVICES", "all")
    return [port for port in ports if _allows_device(devices, port)]


def _allows_rdma(transports: str) -> bool:
    """UCX's lists name either what is allowed or, after a `^`, what is not."""
    names = transports.removeprefix("^").split(",")
    if transports.startswith("^"):
        return "ib" not in names
    return any(name.lstrip("\\").partition("_")[0] in _NAMES_OF_RDMA for name in names)


def _allows_device(devices: str, port: str) -> bool:
    names = devices.removeprefix("^").split(",")
    is_named = not {"all", port, port.partition(":")[0]}.isdisjoint(names)
    return is_named != devices.startswith("^")
