"""Asks UCX which transports an endpoint uses. ucxx has no call for that, so this uses ctypes."""

import ctypes
import functools
from pathlib import Path

_UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3
_MAX_TRANSPORTS = 64
_RDMA_FAMILIES = ("rc", "dc", "srd")


class _TransportEntry(ctypes.Structure):
    """UCX's `ucp_transport_entry_t`."""

    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _EndpointAttributes(ctypes.Structure):
    """UCX's `ucp_ep_attr_t`. New releases of UCX only add fields at its end."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name_and_socket_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("entries", ctypes.POINTER(_TransportEntry)),
        ("count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
        ("user_data", ctypes.c_void_p),
    )


@functools.cache
def _libucp() -> ctypes.CDLL:
    """Return the library that ucxx has loaded, which may be the wheel's or the system's."""
    mappings = Path("/proc/self/maps").read_text().splitlines()
    mapping = next(line for line in mappings if "/libucp.so" in line)
    path = mapping.split(maxsplit=5)[5]
    return ctypes.CDLL(path)


def of_endpoint(handle: int) -> str:
    """Return an endpoint's transports, such as `tcp/eth0`, with commas between them.

    Call this on the UCX worker's thread.
    """
    entries = (_TransportEntry * _MAX_TRANSPORTS)()
    attributes = _EndpointAttributes(
        field_mask=_UCP_EP_ATTR_FIELD_TRANSPORTS,
        entries=entries,
        count=_MAX_TRANSPORTS,
        entry_size=ctypes.sizeof(_TransportEntry),
    )
    status = _libucp().ucp_ep_query(ctypes.c_void_p(handle), ctypes.byref(attributes))
    if status & 0xFF:  # A `ucs_status_t` is one byte, and 0 is success.
        return "unknown"
    names = {_name_of(entry) for entry in entries[: attributes.count]}
    return ",".join(sorted(names)) or "unknown"


def is_rdma(transport: str) -> bool:
    """Tell whether a result of `of_endpoint`, such as `rc_mlx5/mlx5_0:1`, includes RDMA."""
    return any(_family_of(name) in _RDMA_FAMILIES for name in transport.split(","))


def _name_of(entry: _TransportEntry) -> str:
    parts = [part for part in (entry.transport, entry.device) if part]
    return b"/".join(parts).decode()


def _family_of(name: str) -> str:
    transport = name.partition("/")[0]
    return transport.partition("_")[0]
