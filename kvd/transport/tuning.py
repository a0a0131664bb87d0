"""Configures UCX, and finds the RDMA devices that it can use.

UCX reads its settings from the environment when it is imported, so `tune` must run before that. A
variable that the operator has already set is left alone.
"""

import ipaddress
import os
from pathlib import Path

from .addresses import interface_of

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
    # ucxx sets some variables for CUDA, which go unused here.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_LEVEL": "error",
}
_WITH_RDMA = {
    # The pool is host memory, and a CUDA transport would create a context on the GPU.
    "UCX_TLS": "^cuda",
}
_WITHOUT_RDMA = {
    "UCX_TLS": "tcp",
    # With active messages, closing an endpoint stops its writes.
    "UCX_RNDV_SCHEME": "am",
}
# Peers must agree on these, because a segment that is larger than expected crashes the receiver.
_SHARED_WITH_PEERS = ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE")


def tune(host: str) -> dict[str, str]:
    """Set the environment for a daemon that advertises the IP address `host`.

    Return the settings on which peers must agree.
    """
    devices = [] if ipaddress.ip_address(host).is_loopback else rdma_devices()
    settings = _ALWAYS | (_WITH_RDMA if devices else _WITHOUT_RDMA)
    settings["UCX_TCP_AF_PRIO"] = "inet6" if ":" in host else "inet"
    interface = interface_of(host)
    if interface:
        settings["UCX_NET_DEVICES"] = ",".join([*devices, interface])
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    return {name: os.environ[name].upper() for name in _SHARED_WITH_PEERS}


def rdma_hardware(root: Path = Path("/")) -> list[str]:
    """Return the RDMA ports that this process can open, by UCX's names, such as `mlx5_0:1`."""
    ports = []
    for device in root.glob("sys/class/infiniband/*"):
        # A container sees every device in /sys, but can open only those that are in its /dev.
        verbs = device.glob("device/infiniband_verbs/*")
        if any((root / "dev/infiniband" / path.name).exists() for path in verbs):
            ports += [f"{device.name}:{port.name}" for port in device.glob("ports/*")]
    return sorted(ports)


def rdma_devices(root: Path = Path("/")) -> list[str]:
    """Return the RDMA ports that UCX can use. The UCX in the wheel has no RDMA support."""
    prefer_system = os.environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "false")
    if prefer_system.lower() == "false":
        return []
    return rdma_hardware(root)
