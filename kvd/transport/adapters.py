"""Finds the RDMA adapters that UCX can use, and the locked memory that they need."""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import byref, c_uint, c_void_p
from pathlib import Path

from kvd.config.errors import StartError
from kvd.config.units import format_size

from . import libucx
from .libucx import ComponentAttributes, check

MEMLOCK_FIX = "set LimitMEMLOCK=infinity or `ulimit -l unlimited`, or grant IPC_LOCK"

_RDMA_FAMILIES = ("rc", "dc", "srd")
# UCX's own queues and buffers. It allocates them as it needs them, and hangs if it cannot.
_LOCKED_BY_UCX_FOR_AN_ADAPTER = 256 << 20


def is_rdma(lanes: str) -> bool:
    """Tell whether lanes such as `rc_mlx5/mlx5_0:1,tcp/eth0` include RDMA."""
    transports = [lane.partition("/")[0] for lane in lanes.split(",")]
    return any(transport.partition("_")[0] in _RDMA_FAMILIES for transport in transports)


@functools.cache
def usable_ports() -> list[str]:
    """Ask UCX for the active RDMA ports that it can open, such as `mlx5_0:1`."""
    ports = set()
    for component, domain in _verbs_domains():
        for transport, port in _transports_of(component, domain):
            if is_rdma(transport):
                ports.add(port)
    return sorted(ports)


def installed(root: Path = Path("/")) -> list[str]:
    """The adapters that the kernel shows, whether or not UCX can use them."""
    return sorted(device.name for device in root.glob("sys/class/infiniband/*"))


def locked_memory_needed(nbytes: int, ports: Sequence[str]) -> int:
    """The kernel counts registered memory once for each adapter."""
    adapters = {port.partition(":")[0] for port in ports}
    return len(adapters) * (nbytes + _LOCKED_BY_UCX_FOR_AN_ADAPTER)


def require_memlock(limit: int | None, nbytes: int, ports: Sequence[str]) -> None:
    needed = locked_memory_needed(nbytes, ports)
    if limit is not None and limit < needed:
        raise StartError(
            f"RDMA on {', '.join(ports)} must lock {format_size(needed)} of memory, "
            f"and the limit is {format_size(limit)}; {MEMLOCK_FIX}, or set UCX_TLS=tcp"
        )


def _verbs_domains() -> Iterator[tuple[int, bytes]]:
    """UCX calls an adapter a memory domain. The UCX in the wheel has none for RDMA."""
    ucx = libucx.functions()
    components = ctypes.POINTER(c_void_p)()
    count = c_uint()
    check(ucx.uct_query_components(byref(components), byref(count)))
    try:
        for component in components[: count.value]:
            attributes = ComponentAttributes(ComponentAttributes.NAME_AND_COUNT)
            status = ucx.uct_component_query(component, byref(attributes))
            if status != libucx.OK or attributes.name != b"ib":
                continue
            domains = (libucx.DomainName * attributes.count)()
            attributes = ComponentAttributes(ComponentAttributes.DOMAINS, domains=domains)
            check(ucx.uct_component_query(component, byref(attributes)))
            for domain in domains:
                yield component, domain.value
    finally:
        ucx.uct_release_component_list(components)


def _transports_of(component: int, domain_name: bytes) -> list[tuple[str, str]]:
    """Each transport with its port. An adapter that this process cannot open has none."""
    ucx = libucx.functions()
    config = c_void_p()
    domain = c_void_p()
    check(ucx.uct_md_config_read(component, None, None, byref(config)))
    status = ucx.uct_md_open(component, domain_name, config, byref(domain))
    ucx.uct_config_release(config)
    if status != libucx.OK:
        return []
    resources = ctypes.POINTER(libucx.TransportResource)()
    count = c_uint()
    try:
        check(ucx.uct_md_query_tl_resources(domain, byref(resources), byref(count)))
        found = [
            (resource.transport.decode(), resource.device.decode())
            for resource in resources[: count.value]
        ]
        ucx.uct_release_tl_resource_list(resources)
    finally:
        ucx.uct_md_close(domain)
    return found
