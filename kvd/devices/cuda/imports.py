"""Opens an engine's GPU memory in the daemon, from a CUDA IPC handle or from file descriptors.

Everything here blocks, and needs the GPU's context to be current.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from kvd_client import wire
from kvd_client.driver import CudaError, call, cu, handle_from
from kvd_client.errors import BadRequest
from kvd_client.layout import Layout


class OpenMemory(NamedTuple):
    address: int
    close: Callable[[], None]
    layer_offsets: Sequence[int] = ()  # from `address`


@dataclass
class _IpcAllocation:
    address: int
    nbytes: int
    users: int = 0


class IpcImports:
    """A context can open a handle only once, so the attachments of one allocation share it."""

    def __init__(self) -> None:
        self._allocations: dict[bytes, _IpcAllocation] = {}
        self._lock = threading.Lock()

    def open(self, memory: wire.CudaMemory | wire.CudaRegion) -> OpenMemory:
        with self._lock:
            if memory.handle not in self._allocations:
                self._allocations[memory.handle] = _open_handle(memory.handle)
            allocation = self._allocations[memory.handle]
            allocation.users += 1
        end = memory.offset + memory.nbytes
        if end > allocation.nbytes:
            self._close(memory.handle)
            raise BadRequest(f"the allocation has {allocation.nbytes} bytes, not {end}")
        return OpenMemory(allocation.address + memory.offset, lambda: self._close(memory.handle))

    def open_layers(self, memory: wire.CudaLayers) -> OpenMemory:
        """The driver chooses where each allocation goes, so the layers' offsets are arbitrary."""
        addresses = []
        with ExitStack() as undo:
            for region in memory.layers:
                layer = self.open(region)
                undo.callback(layer.close)
                addresses.append(layer.address)
            lowest = min(addresses)
            offsets = [address - lowest for address in addresses]
            return OpenMemory(lowest, undo.pop_all().close, offsets)

    def _close(self, handle: bytes) -> None:
        with self._lock:
            allocation = self._allocations[handle]
            allocation.users -= 1
            if not allocation.users:
                del self._allocations[handle]
                call("cuIpcCloseMemHandle", allocation.address)


def _open_handle(handle: bytes) -> _IpcAllocation:
    # The driver accepts no other value.
    flags = cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
    address = int(call("cuIpcOpenMemHandle", handle_from(cu.CUipcMemHandle, handle), flags))
    try:
        _, nbytes = call("cuMemGetAddressRange", address)
    except CudaError:
        call("cuIpcCloseMemHandle", address)
        raise
    return _IpcAllocation(address, nbytes)


def open_vmm(memory: wire.VmmMemory, fds: Sequence[int], device: int) -> OpenMemory:
    """Map the allocations at the same distances as in the engine, so that its strides apply."""
    access = cu.CUmemAccessDesc()
    access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.location.id = device
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    by_descriptor = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    span = memory.allocations[-1].end
    with ExitStack() as undo:
        base = int(call("cuMemAddressReserve", span, 0, 0, 0))
        undo.callback(call, "cuMemAddressFree", base, span)
        for allocation, fd in zip(memory.allocations, fds, strict=True):
            address = base + allocation.start
            handle = call("cuMemImportFromShareableHandle", fd, by_descriptor)
            try:
                call("cuMemMap", address, allocation.nbytes, 0, handle, 0)
                undo.callback(call, "cuMemUnmap", address, allocation.nbytes)
            finally:
                call("cuMemRelease", handle)  # The mapping keeps the memory alive.
            call("cuMemSetAccess", address, allocation.nbytes, [access], 1)
        return OpenMemory(base + memory.offset, undo.pop_all().close)


def require_mapped(memory: wire.VmmMemory, layouts: Sequence[Layout]) -> None:
    """Refuse a layout in which a layer touches a gap between the allocations.

    A copy into a gap would break the CUDA context, and with it every engine's copies on this GPU.
    """
    mapped = _mapped_ranges(memory)
    for layout in layouts:
        layer_bytes = layout.layer_bytes - layout.offset
        for layer in range(layout.layers):
            first = memory.offset + layout.offset + layer * layout.layer_stride
            last = first + layer_bytes - 1
            if not any(first in offsets and last in offsets for offsets in mapped):
                raise BadRequest(
                    f"layer {layer} of the layout reaches outside the memory's tensors"
                )


def _mapped_ranges(memory: wire.VmmMemory) -> list[range]:
    """Return the offsets that the allocations cover, with adjacent ones merged."""
    ranges: list[range] = []
    for allocation in memory.allocations:
        start = allocation.start
        if ranges and start < ranges[-1].stop:
            raise BadRequest("the allocations overlap or are out of order")
        if ranges and start == ranges[-1].stop:
            start = ranges.pop().start
        ranges.append(range(start, allocation.end))
    return ranges
