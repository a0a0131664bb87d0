"""Loads UCX, and declares the part of its C interface that kvd calls.

UCX reads only those fields of a structure that its `field_mask` names, and new releases add fields
at the end. So each structure here stops at the last field that kvd uses.
"""

import ctypes
import functools
from ctypes import (
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_int,
    c_int8,
    c_size_t,
    c_ssize_t,
    c_uint,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from types import SimpleNamespace
from typing import Any

from kvd.config.errors import StartError

API_VERSION = (1, 19)
OK = 0
IN_PROGRESS = 1
CANCELED = -16

ErrorHandler = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int8)


class MessageAttributes(Structure):
    HAS_REPLY_ENDPOINT = 1 << 0
    DATA_IS_YET_TO_COME = 1 << 17
    _fields_ = (("field_mask", c_uint64), ("reply_endpoint", c_void_p))


# An argument, the header and its length, the data and its length, and the attributes.
MessageHandler = ctypes.CFUNCTYPE(
    c_int8, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t, POINTER(MessageAttributes)
)


class HandlerParameters(Structure):
    MASK = 1 << 0 | 1 << 2
    _fields_ = (
        ("field_mask", c_uint64),
        ("id", c_uint),
        ("flags", c_uint32),
        ("handler", MessageHandler),
    )


class ContextParameters(Structure):
    MASK = 1 << 0 | 1 << 5
    TAG_WAKEUP_AND_ACTIVE_MESSAGES = 1 << 0 | 1 << 4 | 1 << 6
    REMOTE_MEMORY_ACCESS = 1 << 1
    _fields_ = (
        ("field_mask", c_uint64),
        ("features", c_uint64),
        ("unused", c_uint64 * 4),
        ("mt_workers_shared", c_int),
    )


class WorkerParameters(Structure):
    MASK = 1 << 0
    ONE_THREAD_AT_A_TIME = 1
    _fields_ = (("field_mask", c_uint64), ("thread_mode", c_int))


class MemoryParameters(Structure):
    MASK = 1 << 0 | 1 << 1 | 1 << 4 | 1 << 3
    NO_REMOTE_WRITE = 1 << 0 | 1 << 1 | 1 << 8
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_void_p),
        ("length", c_size_t),
        ("flags", c_uint),
        ("protection", c_uint),
        ("memory_type", c_int),  # 0 is host memory
    )


class EndpointParameters(Structure):
    MASK = 1 << 0 | 1 << 1 | 1 << 2
    REPORT_PEER_FAILURE = 1
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_char_p),
        ("error_mode", c_int),
        ("error_handler", ErrorHandler),
        ("error_argument", c_void_p),
    )


class RequestParameters(Structure):
    HAS_FLAGS = 1 << 4
    HAS_MEMORY_TYPE = 1 << 6
    HAS_MEMORY_HANDLE = 1 << 8
    FORCE_CLOSE = 1 << 0
    WANT_REPLY_AND_COPY_HEADER = 1 << 0 | 1 << 3
    EAGER_AND_COPY_HEADER = 1 << 1 | 1 << 3
    _fields_ = (
        ("field_mask", c_uint32),
        ("flags", c_uint32),
        ("unused", c_uint64 * 5),
        ("memory_type", c_int),
        ("receive_info", c_void_p),
        ("memory_handle", c_void_p),
    )


class TransportEntry(Structure):
    _fields_ = (("transport", c_char_p), ("device", c_char_p))


class EndpointAttributes(Structure):
    MASK = 1 << 3
    _fields_ = (
        ("field_mask", c_uint64),
        ("name_and_socket_addresses", c_char * (32 + 2 * 128)),
        ("entries", POINTER(TransportEntry)),
        ("count", c_uint),
        ("entry_size", c_size_t),
    )


DomainName = c_char * 16


class ComponentAttributes(Structure):
    NAME_AND_COUNT = 1 << 0 | 1 << 1
    DOMAINS = 1 << 2
    _fields_ = (
        ("field_mask", c_uint64),
        ("name", c_char * 16),
        ("count", c_uint),
        ("domains", POINTER(DomainName)),
    )


class TransportResource(Structure):
    _fields_ = (
        ("transport", c_char * 10),
        ("device", c_char * 32),
        ("device_type", c_int),
        ("system_device", c_uint8),
    )


_STATUS = c_int8
_REQUEST = c_ssize_t  # a pointer, or a status if the operation has ended at once
_POINTER = c_void_p

# The result's type and then the arguments'. These calls release the GIL.
_LONG_CALLS: dict[str, tuple[Any, ...]] = {
    "ucs_status_string": (c_char_p, _STATUS),
    "uct_query_components": (_STATUS, _POINTER, _POINTER),
    "uct_release_component_list": (None, _POINTER),
    "uct_component_query": (_STATUS, _POINTER, _POINTER),
    "uct_md_config_read": (_STATUS, _POINTER, _POINTER, _POINTER, _POINTER),
    "uct_config_release": (None, _POINTER),
    "uct_md_open": (_STATUS, _POINTER, c_char_p, _POINTER, _POINTER),
    "uct_md_close": (None, _POINTER),
    "uct_md_query_tl_resources": (_STATUS, _POINTER, _POINTER, _POINTER),
    "uct_release_tl_resource_list": (None, _POINTER),
    "ucp_init_version": (_STATUS, c_uint, c_uint, _POINTER, _POINTER, _POINTER),
    "ucp_mem_map": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_rkey_pack": (_STATUS, _POINTER, _POINTER, _POINTER, _POINTER),
    "ucp_rkey_buffer_release": (None, _POINTER),
    "ucp_worker_create": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_worker_destroy": (None, _POINTER),
    "ucp_worker_get_address": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_worker_release_address": (None, _POINTER, _POINTER),
    "ucp_worker_get_efd": (_STATUS, _POINTER, _POINTER),
    "ucp_worker_set_am_recv_handler": (_STATUS, _POINTER, _POINTER),
    "ucp_worker_progress": (c_uint, _POINTER),
    "ucp_ep_create": (_STATUS, _POINTER, _POINTER, _POINTER),
    "ucp_ep_query": (_STATUS, _POINTER, _POINTER),
    "ucp_am_send_nbx": (
        _REQUEST,
        _POINTER,
        c_uint,
        c_char_p,
        c_size_t,
        _POINTER,
        c_size_t,
        _POINTER,
    ),
    "ucp_ep_close_nbx": (_REQUEST, _POINTER, _POINTER),
    "ucp_ep_rkey_unpack": (_STATUS, _POINTER, c_char_p, _POINTER),
}
# These keep the GIL, since they take less time than winning it back does.
_SHORT_CALLS: dict[str, tuple[Any, ...]] = {
    "ucp_worker_arm": (_STATUS, _POINTER),
    "ucp_get_nbx": (_REQUEST, _POINTER, _POINTER, c_size_t, c_uint64, _POINTER, _POINTER),
    "ucp_tag_send_nbx": (_REQUEST, _POINTER, _POINTER, c_size_t, c_uint64, _POINTER),
    "ucp_tag_recv_nbx": (_REQUEST, _POINTER, _POINTER, c_size_t, c_uint64, c_uint64, _POINTER),
    "ucp_rkey_destroy": (None, _POINTER),
    "ucp_request_check_status": (_STATUS, _POINTER),
    "ucp_request_cancel": (None, _POINTER, _POINTER),
    "ucp_request_free": (None, _POINTER),
}


class UcxError(Exception):
    """The message is UCX's own text for the status."""


@functools.cache
def functions() -> SimpleNamespace:
    """UCX reads some of its variables when it is loaded, so set those before the first call."""
    try:
        import libucx

        # This is the wheel's UCX, or the system's under RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY.
        path = libucx.load_library()[-1]._name
    except (ImportError, OSError) as error:
        raise StartError(
            f"--listen needs UCX, which did not load ({error}); install kvd with its `ucx` extra"
        ) from None
    declared = SimpleNamespace()
    for library, calls in [(ctypes.CDLL(path), _LONG_CALLS), (ctypes.PyDLL(path), _SHORT_CALLS)]:
        for name, (result, *arguments) in calls.items():
            function = library[name]
            function.restype = result
            function.argtypes = arguments
            setattr(declared, name, function)
    return declared


def describe(status: int) -> str:
    text: bytes = functions().ucs_status_string(status)
    return text.decode()


def check(status: int) -> None:
    if status != OK:
        raise UcxError(describe(status))
