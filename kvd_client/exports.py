"""Memory, as a client offers it to the daemon."""

import os
from typing import Any, Protocol

from . import wire
from .errors import BadRequest, Unsupported
from .futures import Future
from .memory import SharedMemory, VmmTensors


class Export(Protocol):
    afterlife: float
    """The grace period after a crash: for how many seconds a killed daemon's copies may go on."""

    def describe(self) -> tuple[wire.Memory, list[int]]:
        """The memory's description, and descriptors to send with it. The caller closes those."""

    def fence(self, job: Future[Any]) -> bytes | None:
        """Marks the work queued on the memory so far, which the copy of `job` must wait for."""

    def close(self) -> None:
        """Call this only when no daemon has the memory any more."""


class HostExport:
    afterlife = 0.0

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory

    def describe(self) -> tuple[wire.Memory, list[int]]:
        if self._memory.fd < 0:
            raise BadRequest("the SharedMemory is closed")
        return wire.HostMemory(self._memory.nbytes), [os.dup(self._memory.fd)]

    def fence(self, job: Future[Any]) -> None:
        """There is nothing to wait for: the CPU's writes have ended before it asks for a copy."""

    def close(self) -> None:
        """The memory is its owner's to close."""


def export(memory: object) -> Export:
    if isinstance(memory, SharedMemory):
        return HostExport(memory)
    tensors = memory.tensors if isinstance(memory, VmmTensors) else [memory]
    for tensor in tensors:
        if not (getattr(tensor, "is_cuda", False) or hasattr(tensor, "__cuda_array_interface__")):
            raise Unsupported(
                f"cannot attach this {type(tensor).__name__}; "
                "use kvd_client.SharedMemory or a CUDA tensor"
            )
    try:
        from .cuda import CudaExport, VmmExport
    except ImportError as error:
        raise Unsupported(
            f"attaching a CUDA tensor needs the package cuda-bindings ({error})"
        ) from None
    return VmmExport(tensors) if isinstance(memory, VmmTensors) else CudaExport(memory)
