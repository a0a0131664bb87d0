"""The way into the CUDA driver, for client and daemon. Imported only when a GPU is in use.

cuda.bindings releases the GIL in every call, and CUDA builds of torch already require it.
"""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from .wire import IPC_HANDLE_BYTES

__all__ = [
    "CudaError",
    "call",
    "cu",
    "current",
    "entry_point",
    "gpu_name",
    "handle_bytes",
    "handle_from",
    "status_name",
]


class CudaError(Exception):
    def __init__(self, function: str, status: str) -> None:
        super().__init__(f"{function}: {status}")
        self.status = status


def call(function: str, *arguments: object) -> Any:
    """Returns the function's one result, or a list of them."""
    try:
        status, *results = getattr(cu, function)(*arguments)
    except RuntimeError as error:  # no driver, or one without this function
        raise CudaError(function, str(error)) from None
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(function, status.name)
    return results[0] if len(results) == 1 else results


def entry_point(function: str, cuda_version: int) -> int:
    """The function's address for native code, with the signature that it had in `cuda_version`."""
    address = ctypes.c_void_p()
    look_up = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
    status = look_up(
        function.encode(), ctypes.byref(address), cuda_version, ctypes.c_uint64(0), None
    )
    if status or not address.value:
        raise CudaError(function, "the driver lacks this function")
    return address.value


def status_name(status: int) -> str:
    """A newer driver has errors that the bindings cannot name."""
    try:
        return str(cu.CUresult(status).name)
    except ValueError:
        return f"error {status}"


@contextmanager
def current(context: object) -> Iterator[None]:
    """Each thread has its own current context, and the caller's is put back."""
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


def gpu_name(device: object) -> str:
    """The UUID, as nvidia-smi writes it. Unlike an index, it is the same in every container."""
    # Before CUDA 13, only the second version tells MIG instances apart.
    function = "cuDeviceGetUuid_v2" if hasattr(cu, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    found = call(function, device)  # must outlive its pointer
    return f"GPU-{uuid.UUID(bytes=ctypes.string_at(found.getPtr(), 16))}"


def handle_bytes(handle: Any) -> bytes:
    """By address, because not every version of the bindings shows a handle's `reserved` field."""
    return ctypes.string_at(handle.getPtr(), IPC_HANDLE_BYTES)


def handle_from(kind: Any, data: bytes) -> Any:
    handle = kind()
    ctypes.memmove(handle.getPtr(), data.ljust(IPC_HANDLE_BYTES, b"\0"), IPC_HANDLE_BYTES)
    return handle
