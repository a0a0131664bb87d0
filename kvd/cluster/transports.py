"""Asks UCX which transports an endpoint uses, which ucxx has no call for."""

import ctypes
import functools
from pathlib import Path

_FIELD_TRANSPORTS = 1 << 3
_MOST = 64
_RDMA = ("rc", "dc", "srd")


class _Entry(ctypes.Structure):
    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _Attributes(ctypes.Structure):
    """`ucp_ep_attr_t`, which UCX only ever extends."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name_and_socket_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("entries", ctypes.POINTER(_Entry)),
        ("count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
        ("user_data", ctypes.c_void_p),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """The one that ucxx has loaded: the wheel's or the system's."""
    maps = Path("/proc/self/maps").read_text().splitlines()
    return ctypes.CDLL(next(line.split(maxsplit=5)[5] for line in maps if "/libucp.so" in line))


def of_endpoint(handle: int) -> str:
    """Such as `tcp/eth0`, or several with commas. Call it on the worker's thread."""
    entries = (_Entry * _MOST)()
    attributes = _Attributes(_FIELD_TRANSPORTS, b"", entries, _MOST, ctypes.sizeof(_Entry))
    if _library().ucp_ep_query(ctypes.c_void_p(handle), ctypes.byref(attributes)) & 0xFF:
        return "unknown"
    names = {
        b"/".join(filter(None, (each.transport, each.device))).decode()
        for each in entries[: attributes.count]
    }
    return ",".join(sorted(names)) or "unknown"


def is_rdma(transport: str) -> bool:
    return any(each.partition("/")[0].partition("_")[0] in _RDMA for each in transport.split(","))
