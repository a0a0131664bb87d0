"""Memory from the driver's virtual memory management, on the simulated GPU or a real one."""

import ctypes
from types import SimpleNamespace

import numpy as np

from kvd.bench.gpu_memory import LEGACY_STREAM
from kvd_client import Client, Layout, VmmTensors
from kvd_client.driver import call, cu

from .ranks import Rank, pages

GRANULE = 2 << 20
# As in vLLM's extensible cache, each layer has an allocation of its own, with a gap after it.
GAPPED = Layout(
    layers=4, blocks=64, heads=2, head_bytes=16384, block_tokens=16, layer_stride=2 * GRANULE
)
BY_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _on_this_gpu(location):
    location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    location.id = int(call("cuCtxGetDevice"))


def create(nbytes, handle_type=BY_DESCRIPTOR):
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = handle_type
    _on_this_gpu(properties.location)
    return call("cuMemCreate", nbytes, properties, 0)


def grant_access(address, nbytes):
    access = cu.CUmemAccessDesc()
    access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    _on_this_gpu(access.location)
    call("cuMemSetAccess", address, nbytes, [access], 1)


class VmmMemory:
    """Allocations at the offsets `extents`, with a pinned twin of the whole range in `host`."""

    def __init__(self, extents, handle_type=BY_DESCRIPTOR):
        self._extents = extents
        self._handle_type = handle_type
        span = extents[-1].stop
        self.address = int(call("cuMemAddressReserve", span, 0, 0, 0))
        self._host_address = int(call("cuMemHostAlloc", span, 0))
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * span).from_address(self._host_address))
        self.is_mapped = False
        self.map()

    def tensors(self, extents=None):
        def tensor(extent):
            array = {
                "shape": (len(extent),),
                "typestr": "|u1",
                "data": (self.address + extent.start, False),
            }
            return SimpleNamespace(
                __cuda_array_interface__=array | {"version": 3, "stream": LEGACY_STREAM}
            )

        return VmmTensors(map(tensor, extents or self._extents))

    def map(self):
        for extent in self._extents:
            handle = create(len(extent), self._handle_type)
            call("cuMemMap", self.address + extent.start, len(extent), 0, handle, 0)
            call("cuMemRelease", handle)
            grant_access(self.address + extent.start, len(extent))
        self.is_mapped = True

    def unmap(self):
        for extent in self._extents:
            call("cuMemUnmap", self.address + extent.start, len(extent))
        self.is_mapped = False

    def upload(self):
        self._copy(self.address, self._host_address)

    def download(self):
        self._copy(self._host_address, self.address)

    def _copy(self, destination, source):
        for extent in self._extents:
            call(
                "cuMemcpyAsync",
                destination + extent.start,
                source + extent.start,
                len(extent),
                LEGACY_STREAM,
            )
        call("cuStreamSynchronize", LEGACY_STREAM)


def layer_extents(layout):
    starts = range(0, layout.layers * layout.layer_stride, layout.layer_stride)
    return [range(start, start + GRANULE) for start in starts]


class VmmRank(Rank):
    def __init__(self, daemon, layout=GAPPED, extents=None, tensors=None, **keywords):
        self.layout = layout
        self.client = Client(daemon.run_dir, **keywords)
        self.memory = VmmMemory(extents or layer_extents(layout))
        self.bytes = self.memory.host
        self.pages = pages(self.bytes[tensors[0].start if tensors else 0 :], layout)
        self._random = np.random.default_rng(0)
        self.cache = self.client.attach(self.memory.tensors(tensors), layout, "model")

    def __exit__(self, *_):
        self.client.close()
        if self.memory.is_mapped:
            self.memory.unmap()

    def flush(self):
        self.memory.upload()

    def refresh(self):
        self.memory.download()
