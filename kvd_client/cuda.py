"""Exports CUDA memory, and fences its copies with interprocess events.

Memory from cudaMalloc travels as a raw IPC handle. torch's own `_share_cuda_` is no use for that:
it leaks a counter unless another torch opens the handle. Memory from the driver's virtual memory
management (VMM) has no such handle, and travels as a file descriptor for each allocation.

The daemon copies on a stream of its own. So before each copy the client records an event, the
fence, on the engine's stream, and the daemon waits for that event.

What must stay true:

- A fence is recorded again only when the daemon has answered the job that it last fenced.
- Exported tensors stay referenced, since freeing memory that the daemon has open is undefined.
- No VMM handle or descriptor is kept between attaches, since it would keep freed memory allocated.
"""

import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import wire
from .driver import CudaError, call, cu, current, gpu_name, handle_bytes
from .errors import BadRequest, TransferFailed, Unsupported
from .futures import Future
from .paths import shm_device

_FIRST_FENCES = 32  # more are made only if that many jobs are under way
_OR_DESCRIPTORS = (
    ', or add --enable-cumem-allocator and set the connector\'s option "gpu_export" to "fd"'
)


@dataclass
class _Fence:
    event: object
    handle: bytes
    job: Future[Any] | None = None

    @property
    def is_free(self) -> bool:
        return self.job is None or self.job._ended()


class _Place(NamedTuple):
    address: int
    nbytes: int
    stream: Callable[[], int]  # on which the tensor's library now queues work


class _GpuExport:
    # The grace period after a crash, in seconds. The daemon queues about 128 MiB in each direction
    # on a GPU, and those take only milliseconds.
    afterlife = 2.0

    def __init__(self, context: object, stream: Callable[[], int]) -> None:
        self._context = context
        self._stream = stream
        try:
            with current(context):
                self._gpu = gpu_name(call("cuCtxGetDevice"))
                self._fences = [_new_fence() for _ in range(_FIRST_FENCES)]
        except CudaError as error:
            raise Unsupported(
                f"cannot make an interprocess event ({error}); is /dev/shm missing or full?"
            ) from None

    def fence(self, job: Future[Any]) -> bytes:
        """Records an event for the job on the current stream, and returns its handle."""
        try:
            with current(self._context):
                fence = self._free_fence()
                call("cuEventRecord", fence.event, self._stream())
        except CudaError as error:
            raise TransferFailed(f"cannot record a fence ({error})") from None
        fence.job = job
        return fence.handle

    def close(self) -> None:
        with suppress(CudaError), current(self._context):
            while self._fences:
                call("cuEventDestroy", self._fences.pop().event)

    def _free_fence(self) -> _Fence:
        for fence in self._fences:
            if fence.is_free:
                return fence
        self._fences.append(_new_fence())
        return self._fences[-1]

    def _about_engine(self) -> dict[str, Any]:
        """The fields that the messages for both kinds of memory have."""
        free = 0
        with suppress(CudaError), current(self._context):
            free, _ = call("cuMemGetInfo")
        return {
            "gpu": self._gpu,
            "probe": self._fences[0].handle,
            "pid": os.getpid(),
            "shm_device": shm_device(),
            "free_bytes": free,
            "uid": os.getuid(),
        }


class CudaExport(_GpuExport):
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor  # This reference keeps the memory allocated.
        place = _locate(tensor)
        context, (self._region,) = _ipc_regions([place], _OR_DESCRIPTORS)
        super().__init__(context, place.stream)

    def describe(self) -> tuple[wire.Memory, list[int]]:
        region = self._region
        memory = wire.CudaMemory(
            handle=region.handle, offset=region.offset, nbytes=region.nbytes, **self._about_engine()
        )
        return memory, []


class CudaLayersExport(_GpuExport):
    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors = list(tensors)
        places = [_locate(tensor) for tensor in tensors]
        context, self._regions = _ipc_regions(places)
        super().__init__(context, places[0].stream)

    def describe(self) -> tuple[wire.Memory, list[int]]:
        return wire.CudaLayers(layers=self._regions, **self._about_engine()), []


class VmmExport(_GpuExport):
    def __init__(self, tensors: Sequence[Any]) -> None:
        self._tensors = tensors
        self._places = sorted(map(_locate, tensors), key=lambda place: place.address)
        first = self._places[0]
        try:
            # Such memory belongs to a device, not to a context.
            ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
            self._device = call(
                "cuDeviceGet", call("cuPointerGetAttribute", ordinal, first.address)
            )
            context = call("cuDevicePrimaryCtxRetain", self._device)
        except CudaError as error:
            raise _not_exportable(error) from None
        with ExitStack() as undo:
            undo.callback(self._release_context)
            super().__init__(context, first.stream)
            undo.callback(super().close)
            # Export it once, so that unfit memory is refused even while there is no daemon.
            _, fds = self.describe()
            for fd in fds:
                os.close(fd)
            undo.pop_all()

    def describe(self) -> tuple[wire.Memory, list[int]]:
        """Finds the allocations anew each time: after a sleep, others lie at the same addresses."""
        fds: list[int] = []
        try:
            with current(self._context), ExitStack() as undo:
                extents = self._allocations()
                for extent in extents:
                    fds.append(_descriptor_of(extent.start))
                    undo.callback(os.close, fds[-1])
                undo.pop_all()
        except CudaError as error:
            raise _not_exportable(error) from None
        base = extents[0].start
        start = self._places[0].address
        end = max(place.address + place.nbytes for place in self._places)
        allocations = [wire.Allocation(extent.start - base, len(extent)) for extent in extents]
        memory = wire.VmmMemory(
            allocations=allocations, offset=start - base, nbytes=end - start, **self._about_engine()
        )
        return memory, fds

    def close(self) -> None:
        super().close()
        self._release_context()

    def _release_context(self) -> None:
        if self._device is not None:
            with suppress(CudaError):
                call("cuDevicePrimaryCtxRelease", self._device)
            self._device = None

    def _allocations(self) -> list[range]:
        """The addresses of every allocation that a tensor touches, in order."""
        extents: list[range] = []
        for place in self._places:
            address = max(place.address, extents[-1].stop) if extents else place.address
            while address < place.address + place.nbytes:
                if len(extents) == wire.MAX_ALLOCATIONS:
                    raise Unsupported(
                        f"the tensors lie in more than {wire.MAX_ALLOCATIONS} allocations"
                    )
                base, size = call("cuMemGetAddressRange", address)
                address = int(base) + size
                extents.append(range(int(base), address))
        return extents


def _ipc_regions(
    places: Sequence[_Place], other_fix: str = ""
) -> tuple[object, list[wire.CudaRegion]]:
    """The context that owns the tensors, and where each of them is in its allocation."""
    owner = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    handles: dict[int, bytes] = {}
    regions = []
    try:
        contexts = [call("cuPointerGetAttribute", owner, place.address) for place in places]
        if len({int(context) for context in contexts}) > 1:
            raise BadRequest("the tensors are on several GPUs; attach those of each GPU apart")
        with current(contexts[0]):
            for place in places:
                base, size = call("cuMemGetAddressRange", place.address)
                if int(base) not in handles:
                    handles[int(base)] = handle_bytes(call("cuIpcGetMemHandle", base))
                offset = place.address - int(base)
                if offset + place.nbytes > size:
                    raise BadRequest(
                        "the tensor spans several allocations, which cannot be exported together"
                    )
                regions.append(wire.CudaRegion(handles[int(base)], offset, place.nbytes))
    except CudaError as error:
        raise Unsupported(
            f"this GPU memory cannot be exported ({error}). CUDA IPC takes only memory from "
            "cudaMalloc: remove expandable_segments and backend:cudaMallocAsync from "
            f"PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF{other_fix}"
        ) from None
    return contexts[0], regions


def _descriptor_of(address: int) -> int:
    by_descriptor = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    handle = call("cuMemRetainAllocationHandle", address)
    try:
        return int(call("cuMemExportToShareableHandle", handle, by_descriptor, 0))
    finally:
        call("cuMemRelease", handle)


def _not_exportable(error: CudaError) -> Unsupported:
    return Unsupported(
        f"this GPU memory cannot be exported as file descriptors ({error}). It must come from "
        "cuMemCreate with that handle type, as vLLM's does from 0.34. Upgrade vLLM, or remove the "
        'connector\'s option "gpu_export"'
    )


def _new_fence() -> _Fence:
    flags = (
        cu.CUevent_flags.CU_EVENT_INTERPROCESS.value
        | cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
    )
    event = call("cuEventCreate", flags)
    return _Fence(event, handle_bytes(call("cuIpcGetEventHandle", event)))


def _locate(tensor: Any) -> _Place:
    if hasattr(tensor, "is_cuda"):  # torch's array interface lacks streams, bfloat16 and fp8
        streams = sys.modules["torch"].cuda
        contiguous = tensor.is_contiguous()
        address = tensor.data_ptr()
        nbytes = tensor.nbytes

        def stream() -> int:
            return int(streams.current_stream(tensor.device).cuda_stream)
    else:
        array = tensor.__cuda_array_interface__
        contiguous = not array.get("strides")
        address = array["data"][0]
        nbytes = math.prod(array["shape"]) * int(array["typestr"][2:])

        def stream() -> int:
            return tensor.__cuda_array_interface__.get("stream") or 0

    if not contiguous or not nbytes:
        raise BadRequest(
            "the tensor must be contiguous and not empty; "
            "describe its pages with the Layout's strides"
        )
    return _Place(address, nbytes, stream)
