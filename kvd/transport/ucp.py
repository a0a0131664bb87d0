"""UCX's objects as Python classes: a context, its workers, and their endpoints and requests.

A worker, with its endpoints and requests, may be used by only one thread at a time.
"""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any, NamedTuple, NewType

from . import libucx
from .libucx import RequestParameters, check

_WHOLE_TAG = (1 << 64) - 1
_MAX_LANES = 64
_AnyBytes = ctypes.c_char * (1 << 40)  # ctypes would make a new type for each length

Request = NewType("Request", int)
"""A pointer if it is positive, and otherwise the status of an operation that ended at once."""


class Registration(NamedTuple):
    parameters: RequestParameters  # for each call on this memory
    key: bytes  # with which a peer can read it


UNREGISTERED = RequestParameters(RequestParameters.HAS_MEMORY_TYPE)
"""With these parameters, UCX registers the memory of the call by itself."""


class Context:
    """It lasts as long as the process, and so does what it has registered."""

    def __init__(self, *, has_rdma: bool) -> None:
        self.has_rdma = has_rdma
        self._ucx = libucx.functions()
        self.handle = c_void_p()
        features = libucx.ContextParameters.TAG_WAKEUP_AND_ACTIVE_MESSAGES
        if has_rdma:
            features |= libucx.ContextParameters.REMOTE_MEMORY_ACCESS
        parameters = libucx.ContextParameters(
            field_mask=libucx.ContextParameters.MASK,
            features=features,
            mt_workers_shared=True,
        )
        major, minor = libucx.API_VERSION
        check(self._ucx.ucp_init_version(major, minor, byref(parameters), None, byref(self.handle)))

    def register(self, address: int, nbytes: int) -> Registration:
        handle = c_void_p()
        parameters = libucx.MemoryParameters(
            field_mask=libucx.MemoryParameters.MASK,
            address=address,
            length=nbytes,
            protection=libucx.MemoryParameters.NO_REMOTE_WRITE,
        )
        check(self._ucx.ucp_mem_map(self.handle, byref(parameters), byref(handle)))
        packed = c_void_p()
        length = c_size_t()
        check(self._ucx.ucp_rkey_pack(self.handle, handle, byref(packed), byref(length)))
        key = ctypes.string_at(packed, length.value)
        self._ucx.ucp_rkey_buffer_release(packed)
        fields = RequestParameters.HAS_MEMORY_TYPE | RequestParameters.HAS_MEMORY_HANDLE
        return Registration(RequestParameters(fields, memory_handle=handle), key)


class Asker:
    """The endpoint that an active message came from. It is good only within the handler."""

    def __init__(self, handle: int) -> None:
        self._ucx = libucx.functions()
        self._handle = handle

    def send(
        self, kind: int, header: bytes, address: int, nbytes: int, memory: RequestParameters
    ) -> bool:
        """Return whether the endpoint still works. Nothing tells when the message has gone."""
        parameters = RequestParameters(
            memory.field_mask | RequestParameters.HAS_FLAGS,
            RequestParameters.EAGER_AND_COPY_HEADER,
            memory_handle=memory.memory_handle,
        )
        request = self._ucx.ucp_am_send_nbx(
            self._handle, kind, header, len(header), address, nbytes, byref(parameters)
        )
        if request > 0:
            self._ucx.ucp_request_free(request)
        return bool(request >= 0)


class Worker:
    def __init__(self, context: Context) -> None:
        self.failed: list[bytes] = []  # the addresses of peers whose endpoints have just failed
        self._ucx = libucx.functions()
        self.handle = c_void_p()
        parameters = libucx.WorkerParameters(
            libucx.WorkerParameters.MASK, libucx.WorkerParameters.ONE_THREAD_AT_A_TIME
        )
        check(self._ucx.ucp_worker_create(context.handle, byref(parameters), byref(self.handle)))
        descriptor = c_int()
        check(self._ucx.ucp_worker_get_efd(self.handle, byref(descriptor)))
        self.descriptor = descriptor.value
        self.address = self._read_address()

    def on_message(
        self, kind: int, take: Callable[[bytes, memoryview, Asker | None], None]
    ) -> None:
        """`take` gets each active message, within `progress`. A worker takes only one kind."""

        def handler(
            _argument: int, header: int, length: int, data: int, nbytes: int, pointer: Any
        ) -> int:
            attributes = pointer.contents
            if attributes.field_mask & libucx.MessageAttributes.DATA_IS_YET_TO_COME:
                return libucx.OK
            has_asker = attributes.field_mask & libucx.MessageAttributes.HAS_REPLY_ENDPOINT
            asker = Asker(attributes.reply_endpoint) if has_asker else None
            take(ctypes.string_at(header, length), _view(data, nbytes), asker)
            return libucx.OK

        self._handler = libucx.MessageHandler(handler)
        mask = libucx.HandlerParameters.MASK
        parameters = libucx.HandlerParameters(mask, id=kind, handler=self._handler)
        check(self._ucx.ucp_worker_set_am_recv_handler(self.handle, byref(parameters)))

    def progress(self) -> bool:
        """Return whether anything happened."""
        return bool(self._ucx.ucp_worker_progress(self.handle))

    def arm(self) -> bool:
        """Return whether it is safe to sleep until the descriptor is readable."""
        return bool(self._ucx.ucp_worker_arm(self.handle) == libucx.OK)

    def receive(
        self, address: int, nbytes: int, tag: int, parameters: RequestParameters
    ) -> Request:
        receive = self._ucx.ucp_tag_recv_nbx
        return Request(receive(self.handle, address, nbytes, tag, _WHOLE_TAG, byref(parameters)))

    def is_done(self, request: Request) -> bool:
        return request <= 0 or self._ucx.ucp_request_check_status(request) != libucx.IN_PROGRESS

    def cancel(self, request: Request) -> None:
        """This ends only a receive that no message has matched yet."""
        if request > 0:
            self._ucx.ucp_request_cancel(self.handle, request)

    def free(self, request: Request) -> int:
        """Return its status. UCX keeps a request that is not done until it is."""
        if request <= 0:
            return request
        status: int = self._ucx.ucp_request_check_status(request)
        self._ucx.ucp_request_free(request)
        return status

    def destroy(self) -> None:
        self._ucx.ucp_worker_destroy(self.handle)

    def _read_address(self) -> bytes:
        pointer = c_void_p()
        length = c_size_t()
        check(self._ucx.ucp_worker_get_address(self.handle, byref(pointer), byref(length)))
        address = ctypes.string_at(pointer, length.value)
        self._ucx.ucp_worker_release_address(self.handle, pointer)
        return address


class Endpoint:
    """Each operation first raises UcxError if the endpoint has failed, since UCX might crash."""

    def __init__(self, worker: Worker, address: bytes) -> None:
        self.status = libucx.OK  # until UCX finds that the peer has failed
        self._ucx = libucx.functions()
        self._worker = worker
        self._address = address
        self._handle = c_void_p()
        self._keys: dict[bytes, c_void_p] = {}
        self._error_handler = libucx.ErrorHandler(self._on_error)
        parameters = libucx.EndpointParameters(
            field_mask=libucx.EndpointParameters.MASK,
            address=address,
            error_mode=libucx.EndpointParameters.REPORT_PEER_FAILURE,
            error_handler=self._error_handler,
        )
        check(self._ucx.ucp_ep_create(worker.handle, byref(parameters), byref(self._handle)))

    def lanes(self) -> list[str]:
        """The transports and devices that UCX has chosen, such as `rc_mlx5/mlx5_0:1`."""
        entries = (libucx.TransportEntry * _MAX_LANES)()
        attributes = libucx.EndpointAttributes(
            field_mask=libucx.EndpointAttributes.MASK,
            entries=entries,
            count=_MAX_LANES,
            entry_size=ctypes.sizeof(libucx.TransportEntry),
        )
        check(self._ucx.ucp_ep_query(self._handle, byref(attributes)))
        used = entries[: attributes.count]
        return sorted({f"{entry.transport.decode()}/{entry.device.decode()}" for entry in used})

    def ask(self, kind: int, question: bytes) -> None:
        """Send an active message that is only a header."""
        check(self.status)
        parameters = RequestParameters(
            RequestParameters.HAS_FLAGS, RequestParameters.WANT_REPLY_AND_COPY_HEADER
        )
        send = self._ucx.ucp_am_send_nbx
        request = send(self._handle, kind, question, len(question), None, 0, byref(parameters))
        if request > 0:
            self._ucx.ucp_request_free(request)
        else:
            check(request)

    def read(
        self, address: int, nbytes: int, source: int, key: bytes, parameters: RequestParameters
    ) -> Request:
        check(self.status)
        unpacked = self._keys.get(key) or self._unpack(key)
        get = self._ucx.ucp_get_nbx
        return Request(get(self._handle, address, nbytes, source, unpacked, byref(parameters)))

    def send(self, address: int, nbytes: int, tag: int, parameters: RequestParameters) -> Request:
        check(self.status)
        send = self._ucx.ucp_tag_send_nbx
        return Request(send(self._handle, address, nbytes, tag, byref(parameters)))

    def close(self, *, force: bool) -> Request:
        """Without `force`, this waits for unsent data. Keep this object until it has ended."""
        flags = RequestParameters.FORCE_CLOSE if force else 0
        parameters = RequestParameters(RequestParameters.HAS_FLAGS, flags)
        return Request(self._ucx.ucp_ep_close_nbx(self._handle, byref(parameters)))

    def free_keys(self) -> None:
        """Call this when all reads have ended."""
        while self._keys:
            _, unpacked = self._keys.popitem()
            self._ucx.ucp_rkey_destroy(unpacked)

    def _unpack(self, key: bytes) -> c_void_p:
        unpacked = c_void_p()
        check(self._ucx.ucp_ep_rkey_unpack(self._handle, key, byref(unpacked)))
        self._keys[key] = unpacked
        return unpacked

    def _on_error(self, _argument: object, _endpoint: object, status: int) -> None:
        self.status = status
        self._worker.failed.append(self._address)


def _view(address: int, nbytes: int) -> memoryview:
    if not nbytes:
        return memoryview(b"")
    return memoryview(_AnyBytes.from_address(address)).cast("B")[:nbytes]
