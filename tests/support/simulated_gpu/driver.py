"""The functions of the CUDA driver that kvd calls."""

import ctypes
import functools
import json
import mmap
import os
import subprocess
import time

import numpy as np
from cuda.bindings import driver as cu

from .machine import Context, Event, Refused, Region, Stream, require
from .vmm import VirtualMemory

MAX_PITCH = 1 << 20  # a real GPU's is 2 GiB
TOTAL_BYTES, CONTEXT_BYTES = 8 << 30, 300 << 20
_ATTRIBUTES = {
    "MAX_PITCH": MAX_PITCH,
    "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": 1,
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "COMPUTE_MODE": int(os.environ.get("SIMULATED_COMPUTE_MODE", 0)),
}
_KERNEL_ON_CPU = """
struct alignas(16) uint4 { unsigned x, y, z, w; };
static thread_local struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;
#define __device__
#define __global__
#define __grid_constant__
#include "%s"
extern "C" void launch(unsigned x, unsigned y, unsigned threads, Batch *batch) {
    gridDim = {x, y}; blockDim = {threads, 1};
    for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++)
        for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) copy_rectangles(*batch);
}
"""


class Driver(VirtualMemory):
    # Devices and contexts

    def cuInit(self, flags):
        require(flags == 0, "INVALID_VALUE", "flags must be 0")
        if not self.devices:
            raise Refused("NO_DEVICE")
        self.initialized = True

    def cuDriverGetVersion(self):
        return int(os.environ.get("SIMULATED_DRIVER", 12090))

    def cuDeviceGetCount(self):
        return len(self.devices)

    def cuDeviceGet(self, index):
        return cu.CUdevice(self.devices[index])

    def cuDeviceGetUuid(self, device):
        ctypes.memset((uuid := cu.CUuuid()).getPtr(), 0xA0 + int(device), 16)
        return uuid

    cuDeviceGetUuid_v2 = cuDeviceGetUuid

    def cuDeviceGetName(self, length, device):
        return b"Simulated GPU\0".ljust(length)

    def cuDeviceGetPCIBusId(self, length, device):
        return b"0000:C%d:00.0\0".ljust(length + 1) % int(device)

    def cuDeviceGetAttribute(self, attribute, device):
        return _ATTRIBUTES[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        with self.lock:
            if int(device) not in self.primary:
                self.primary[int(device)] = self._keep(Context(int(device)))
            self.objects[self.primary[int(device)]].retains += 1
            return cu.CUcontext(self.primary[int(device)])

    def cuDevicePrimaryCtxRelease(self, device):
        with self.lock:
            require(int(device) in self.primary, "INVALID_CONTEXT", "not retained")
            context = self.objects[self.primary[int(device)]]
            context.retains -= 1
            if not context.retains:
                context.alive = False
                for stream in context.streams:
                    stream.work.join()
                del self.primary[int(device)]
                self.regions = [each for each in self.regions if each.context is not context]

    def cuCtxPushCurrent(self, handle):
        if not int(handle):
            raise Refused("INVALID_VALUE")
        require(self.objects[int(handle)].alive, "CONTEXT_IS_DESTROYED", "a released context")
        self.stack.append(self.objects[int(handle)])

    def cuCtxPopCurrent(self):
        self.stack.pop()
        return cu.CUcontext(0)

    def cuCtxGetDevice(self):
        return cu.CUdevice(self.context.device)

    # Memory

    def cuMemGetInfo(self):
        states = [json.loads(path.read_text()) for path in self.directory.glob("state-*")]
        return TOTAL_BYTES - CONTEXT_BYTES * sum(
            self.context.device in each["contexts"] for each in states
        ), TOTAL_BYTES

    def cuMemAlloc(self, size):
        name = self._new_name("memory")
        return cu.CUdeviceptr(self._add("device", self._file(name, size), name=name))

    def cuMemHostAlloc(self, size, flags):
        return self._add("pinned", mmap.mmap(-1, size))

    def cuMemHostRegister(self, address, size, flags):
        require(address % 4096 == size % 4096 == 0, "INVALID_VALUE", "not whole pages")
        overlaps = any(
            each.start < address + size and address < each.start + each.size
            for each in self.regions
        )
        require(not overlaps, "HOST_MEMORY_ALREADY_REGISTERED", "registered twice")
        self._publish()
        while (self.directory / "stall-pinning").exists():
            time.sleep(0.005)
        self.regions.append(Region("pinned", address, size, self.context, portable=bool(flags & 1)))

    def cuMemHostUnregister(self, address):
        self._remove(address, "pinned")

    def cuPointerGetAttribute(self, attribute, address):
        for each in self.regions:
            if each.start <= int(address) < each.start + each.size:
                return {
                    "CU_POINTER_ATTRIBUTE_CONTEXT": cu.CUcontext(
                        0 if each.is_vmm else self.primary[each.context.device]
                    ),
                    "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL": self.devices.index(each.context.device),
                }[attribute.name]
        raise Refused("INVALID_VALUE")

    def cuMemGetAddressRange(self, address):
        region = self._region(int(address), 1, self.context)
        return cu.CUdeviceptr(region.start), region.size

    def cuIpcGetMemHandle(self, address):
        region = self._region(int(address), 1, self.context)
        require(
            (region.start, region.kind) == (int(address), "device"),
            "INVALID_VALUE",
            "not an allocation's base",
        )
        return self._export(cu.CUipcMemHandle, region.name)

    def cuIpcOpenMemHandle(self, handle, flags):
        require(flags == 1, "INVALID_VALUE", "flags must be LAZY_ENABLE_PEER_ACCESS")
        name, backing = self._import(handle, "memory")
        require(all(each.name != name for each in self.regions), "ALREADY_MAPPED", "opened twice")
        return cu.CUdeviceptr(self._add("imported", backing, name=name))

    def cuIpcCloseMemHandle(self, address):
        self._remove(address, "imported")

    # Streams and events

    def cuStreamCreate(self, flags):
        return cu.CUstream(self._keep(Stream(self, self.context)))

    def cuStreamSynchronize(self, stream):
        self._stream(stream).work.join()
        assert self.context

    def cuStreamWaitValue32(self, stream, address, value, flags):
        stream, word = self._stream(stream), ctypes.c_uint32.from_address(int(address))

        def wait():
            while stream.context.alive and word.value < value:
                time.sleep(0.001)

        stream.work.put(wait)

    def cuEventCreate(self, flags):
        require(
            flags & 2 or not flags & 4,
            "INVALID_VALUE",
            "an interprocess event needs DISABLE_TIMING",
        )
        name = self._new_name("event") if flags & 4 else ""
        counts = np.frombuffer(self._file(name, 16) if name else bytearray(16), np.int64)
        return cu.CUevent(self._keep(Event(self.context, counts, name)))

    def cuEventDestroy(self, event):
        self._own(event, Event)
        del self.objects[int(event)]

    def cuEventRecord(self, event, stream):
        counts, stream = self._own(event, Event).counts, self._stream(stream)
        counts[0] += 1
        stream.work.put(functools.partial(counts.__setitem__, 1, counts[0]))

    def cuEventQuery(self, event):
        recorded, fired = self._own(event, Event).counts
        if fired < recorded:
            raise Refused("NOT_READY")

    def cuIpcGetEventHandle(self, event):
        require(name := self._own(event, Event).name, "INVALID_HANDLE", "not an interprocess event")
        return self._export(cu.CUipcEventHandle, name)

    def cuIpcOpenEventHandle(self, handle):
        return cu.CUevent(
            self._keep(
                Event(self.context, np.frombuffer(self._import(handle, "event")[1], np.int64))
            )
        )

    # Copies

    def cuMemcpyAsync(self, destination, source, size, stream):
        self._copy(stream, [(int(source), int(destination), size, 1, size, size)])

    def cuMemcpyBatchAsync(
        self, destinations, sources, sizes, count, attributes, firsts, attribute_count, stream
    ):
        require(
            self.cuDriverGetVersion() >= 12080, "NOT_SUPPORTED", "this driver has no batch copy"
        )
        require(int(stream) > 1, "INVALID_VALUE", "a batch cannot use the legacy stream")
        require(
            len(destinations) == len(sources) == len(sizes) == count,
            "INVALID_VALUE",
            "lengths differ",
        )
        require(
            firsts[0] == 0 and attribute_count == len(attributes) <= count,
            "INVALID_VALUE",
            "bad attributes",
        )
        require(
            all(int(each.srcAccessOrder) for each in attributes),
            "INVALID_VALUE",
            "no srcAccessOrder",
        )
        require(not any(each.flags for each in attributes), "INVALID_VALUE", "unknown flags")
        ends = zip(map(int, sources), map(int, destinations), sizes, strict=True)
        self._copy(
            stream,
            [(source, destination, size, 1, size, size) for source, destination, size in ends],
        )
        return 0

    def cuMemcpy2DAsync(self, copy, stream):
        ends, pitches = [], (copy.srcPitch, copy.dstPitch)
        for side in ("src", "dst"):
            on_host = getattr(copy, f"{side}MemoryType") == cu.CUmemorytype.CU_MEMORYTYPE_HOST
            ends.append(int(getattr(copy, side + ("Host" if on_host else "Device"))))
            require(
                (self._region(ends[-1], 1, self.context).kind == "pinned") == on_host,
                "INVALID_VALUE",
                "wrong type",
            )
        require(
            not (copy.srcXInBytes or copy.srcY or copy.dstXInBytes or copy.dstY),
            "NOT_SUPPORTED",
            "not simulated",
        )
        require(
            all(copy.WidthInBytes <= pitch <= MAX_PITCH for pitch in pitches),
            "INVALID_VALUE",
            "a bad pitch",
        )
        self._copy(stream, [(*ends, copy.WidthInBytes, copy.Height, *pitches)])

    def cuModuleLoadData(self, image):
        require(image.startswith(b"\x7fELF"), "INVALID_IMAGE", "not a cubin")
        return self._keep((self.context, image))

    def cuModuleGetFunction(self, module, name):
        require(name.encode() in self.objects[module][1], "NOT_FOUND", "no such kernel")
        return self._keep((self.context, _kernel_on_cpu(self.directory)))

    def cuLaunchKernel(
        self, function, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra
    ):
        from kvd.devices.cuda.kernel import KERNEL_RECTANGLES as BATCH

        context, library = self.objects[function]
        require(context is self.context, "INVALID_HANDLE", "a kernel of another context")
        shape_fits = (
            0 < x <= BATCH
            and 0 < y < 65536
            and threads <= 1024
            and z == threads_y == threads_z == 1
        )
        require(shape_fits and BATCH * 48 <= 4096, "INVALID_VALUE", "a bad launch")
        batch = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, BATCH * 48)
        rectangles = np.frombuffer(batch, np.int64).reshape(-1, 6)[:x].tolist()
        if (
            self.reservations
        ):  # unlike a 2D copy, a kernel touches only the rows, and so may step over gaps
            rectangles = [
                (
                    source + row * source_pitch,
                    destination + row * destination_pitch,
                    width,
                    1,
                    width,
                    width,
                )
                for source, destination, width, rows, source_pitch, destination_pitch in rectangles
                for row in range(rows)
            ]
        self._enqueue(stream, rectangles, lambda: library.launch(x, y, threads, batch))


@functools.cache
def _kernel_on_cpu(directory):
    from kvd.devices.cuda.kernel import KERNEL_RECTANGLES, SOURCE

    library = directory / f"kernel-{os.getpid()}.so"
    flags = [
        "-O1",
        "-fsanitize=alignment",
        "-fsanitize-undefined-trap-on-error",
        "-shared",
        "-fPIC",
        f"-DBATCH={KERNEL_RECTANGLES}",
    ]
    subprocess.run(
        ["g++", *flags, "-xc++", "-", "-o", library],
        input=_KERNEL_ON_CPU % SOURCE,
        text=True,
        check=True,
    )
    return ctypes.CDLL(str(library))
