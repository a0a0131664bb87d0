"""UCX's settings. It reads them from the environment on import; what the operator has set there wins."""

import ipaddress
import os
from pathlib import Path

from .addresses import interface_of

_ALWAYS = {
    "UCX_TCP_TX_SEG_SIZE": "1M",  # three times the throughput of the default
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_TCP_CONN_NB": "y",  # or one unreachable peer blocks every transfer
    "UCX_TCP_BRIDGE_ENABLE": "y",  # the advertised address may be on one
    "UCX_TCP_KEEPIDLE": "1s",
    "UCX_TCP_KEEPINTVL": "1s",
    "UCX_TCP_KEEPCNT": "3",
    "UCX_DEBUG_SIGNO": "0",  # or UCX takes SIGHUP
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # ucxx sets some for CUDA
    "UCX_LOG_LEVEL": "error",
}
_WITH_RDMA = {
    "UCX_TLS": "^cuda"
}  # the pool is host memory, and a CUDA transport would make a context
_WITHOUT_RDMA = {
    "UCX_TLS": "tcp",
    "UCX_RNDV_SCHEME": "am",
}  # under am, closing an endpoint stops its writes


def tune(host: str) -> dict[str, str]:
    """Sets the environment for a daemon that advertises the IP address `host`.

    Returns the settings that peers must share: a larger segment from a sender crashes its receiver.
    """
    devices = [] if ipaddress.ip_address(host).is_loopback else rdma_devices()
    settings = _ALWAYS | (_WITH_RDMA if devices else _WITHOUT_RDMA)
    settings["UCX_TCP_AF_PRIO"] = "inet6" if ":" in host else "inet"
    if interface := interface_of(host):
        settings["UCX_NET_DEVICES"] = ",".join([*devices, interface])
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    return {
        name: os.environ[name].upper() for name in ("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE")
    }


def rdma_hardware(root: Path = Path("/")) -> list[str]:
    """As UCX names the ports. A container sees all of them in /sys, but can open only those in /dev."""
    verbs = {
        each.parents[2]
        for each in root.glob("sys/class/infiniband/*/device/infiniband_verbs/*")
        if _is_open(root, each)
    }
    return sorted(
        f"{device.name}:{port.name}" for device in verbs for port in device.glob("ports/*")
    )


def rdma_devices(root: Path = Path("/")) -> list[str]:
    """The UCX in the wheel can use none."""
    is_the_wheels = (
        os.environ.get("RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY", "false").lower() == "false"
    )
    return [] if is_the_wheels else rdma_hardware(root)


def _is_open(root: Path, verbs: Path) -> bool:
    return (root / "dev/infiniband" / verbs.name).exists()
