"""Memory, as a client offers it to the daemon."""

import importlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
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


class _HostExport:
    afterlife = 0.0

    def fence(self, job: Future[Any]) -> None:
        """There is nothing to wait for: the CPU's writes have ended before it asks for a copy."""

    def close(self) -> None:
        """The memory is its owner's to close."""


class HostExport(_HostExport):
    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory

    def describe(self) -> tuple[wire.Memory, list[int]]:
        return wire.HostMemory(self._memory.nbytes), _descriptors_of([self._memory])


class HostLayersExport(_HostExport):
    def __init__(self, layers: Sequence[SharedMemory]) -> None:
        self._layers = list(layers)
        self._memories = list(dict.fromkeys(layers))
        if len(self._memories) > wire.MAX_ALLOCATIONS:
            raise Unsupported(
                f"the list has more than {wire.MAX_ALLOCATIONS} different SharedMemory objects; "
                "let layouts share them, each at its own offset"
            )

    def describe(self) -> tuple[wire.Memory, list[int]]:
        sizes = [memory.nbytes for memory in self._memories]
        layers = [self._memories.index(layer) for layer in self._layers]
        return wire.HostLayers(sizes, layers), _descriptors_of(self._memories)


def export(memory: object) -> Export:
    if isinstance(memory, SharedMemory):
        return HostExport(memory)
    if isinstance(memory, list):
        return _export_layers(memory)
    if isinstance(memory, VmmTensors):
        _require_cuda(memory.tensors)
        from .cuda import VmmExport

        return VmmExport(memory.tensors)
    _require_cuda([memory])
    from .cuda import CudaExport

    return CudaExport(memory)


def _export_layers(layers: list[Any]) -> Export:
    if not 1 <= len(layers) <= wire.MAX_LAYERS:
        raise BadRequest(f"a list must have 1 to {wire.MAX_LAYERS} allocations, not {len(layers)}")
    on_host = [isinstance(layer, SharedMemory) for layer in layers]
    if all(on_host):
        return HostLayersExport(layers)
    if any(on_host):
        raise BadRequest("a list must have either SharedMemory objects or CUDA tensors, not both")
    _require_cuda(layers)
    from .cuda import CudaLayersExport

    return CudaLayersExport(layers)


def _descriptors_of(memories: Sequence[SharedMemory]) -> list[int]:
    if any(memory.fd < 0 for memory in memories):
        raise BadRequest("the SharedMemory is closed")
    fds: list[int] = []
    with ExitStack() as undo:
        for memory in memories:
            fds.append(os.dup(memory.fd))
            undo.callback(os.close, fds[-1])
        undo.pop_all()
    return fds


def _require_cuda(tensors: Sequence[object]) -> None:
    for tensor in tensors:
        if not (getattr(tensor, "is_cuda", False) or hasattr(tensor, "__cuda_array_interface__")):
            raise Unsupported(
                f"cannot attach this {type(tensor).__name__}; "
                "use kvd_client.SharedMemory or a CUDA tensor"
            )
    try:
        importlib.import_module(".cuda", __package__)
    except ImportError as error:
        raise Unsupported(
            f"attaching a CUDA tensor needs the package cuda-bindings ({error})"
        ) from None
