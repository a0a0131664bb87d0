"""The driver's virtual memory management. A physical allocation is a memfd."""

import ctypes
import mmap
import os
from dataclasses import dataclass

from cuda.bindings import driver as cu

from .machine import Machine, Refused, Region, require

GRANULE = 2 << 20
_BY_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_UNBACKED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@dataclass(eq=False)
class Physical:
    fd: int
    size: int
    is_exportable: bool
    is_imported: bool = False
    references: int = 1  # handles and mappings


class VirtualMemory(Machine):
    def __init__(self):
        super().__init__()
        self.reservations = {}
        self._mapped = {}  # by address

    def cuMemAddressReserve(self, size, alignment, hint, flags):
        require(size % GRANULE == 0 and flags == 0, "INVALID_VALUE", "not whole granules")
        address = _libc.mmap(None, size, 0, _UNBACKED, -1, 0)
        self.reservations[address] = size
        return cu.CUdeviceptr(address)

    def cuMemAddressFree(self, address, size):
        address = int(address)
        require(self.reservations.get(address) == size, "INVALID_VALUE", "not a whole reservation")
        require(
            not any(address <= start < address + size for start in self._mapped),
            "INVALID_VALUE",
            "still mapped",
        )
        del self.reservations[address]
        _libc.munmap(address, size)

    def cuMemCreate(self, size, properties, flags):
        require(size % GRANULE == 0, "INVALID_VALUE", "not whole granules")
        fd = os.memfd_create("kvd simulated GPU")
        os.ftruncate(fd, size)
        return self._handle(Physical(fd, size, properties.requestedHandleTypes == _BY_DESCRIPTOR))

    def cuMemRetainAllocationHandle(self, address):
        for start, physical in self._mapped.items():
            if start <= int(address) < start + physical.size:
                physical.references += 1
                return self._handle(physical)
        raise Refused("INVALID_VALUE")

    def cuMemRelease(self, handle):
        require(
            isinstance(self.objects.get(int(handle)), Physical),
            "INVALID_VALUE",
            "not a live allocation",
        )
        self._let_go(self.objects.pop(int(handle)))

    def cuMemExportToShareableHandle(self, handle, kind, flags):
        physical = self.objects[int(handle)]
        if kind != _BY_DESCRIPTOR or not physical.is_exportable:
            raise Refused("INVALID_VALUE")
        return os.dup(physical.fd)

    def cuMemImportFromShareableHandle(self, fd, kind):
        if kind != _BY_DESCRIPTOR or "simulated GPU" not in os.readlink(f"/proc/self/fd/{fd}"):
            raise Refused("INVALID_VALUE")
        return self._handle(
            Physical(os.dup(fd), os.fstat(fd).st_size, is_exportable=True, is_imported=True)
        )

    def cuMemMap(self, address, size, offset, handle, flags):
        address, physical = int(address), self.objects[int(handle)]
        if size != physical.size:
            raise Refused("NOT_SUPPORTED")
        inside = any(
            start <= address <= start + length - size for start, length in self.reservations.items()
        )
        overlaps = any(
            start < address + size and address < start + each.size
            for start, each in self._mapped.items()
        )
        require(
            inside and not overlaps and offset == flags == 0,
            "INVALID_VALUE",
            "not a free, reserved range",
        )
        _libc.mmap(
            address,
            size,
            mmap.PROT_READ | mmap.PROT_WRITE,
            mmap.MAP_SHARED | _MAP_FIXED,
            physical.fd,
            0,
        )
        physical.references += 1
        self._mapped[address] = physical

    def cuMemSetAccess(self, address, size, accesses, count):
        """Only from now on can the GPU copy to and from the range."""
        (access,) = accesses
        wanted = (access.location.type.name, access.location.id, access.flags.name, count)
        allowed = (
            "CU_MEM_LOCATION_TYPE_DEVICE",
            self.context.device,
            "CU_MEM_ACCESS_FLAGS_PROT_READWRITE",
            1,
        )
        require(wanted == allowed, "INVALID_VALUE", "not read and write access for this GPU")
        start = int(address)
        while start < int(address) + size:
            require(physical := self._mapped.get(start), "INVALID_VALUE", "not mapped")
            if all(region.start != start for region in self.regions):
                kind = "imported" if physical.is_imported else "device"
                self.regions.append(Region(kind, start, physical.size, self.context, is_vmm=True))
            start += physical.size

    def cuMemUnmap(self, address, size):
        address = int(address)
        require(
            address in self._mapped and self._mapped[address].size == size,
            "INVALID_VALUE",
            "not one mapping",
        )
        self.regions = [region for region in self.regions if region.start != address]
        _libc.mmap(address, size, 0, _UNBACKED | _MAP_FIXED, -1, 0)
        self._let_go(self._mapped.pop(address))

    def _handle(self, physical):
        return cu.CUmemGenericAllocationHandle(self._keep(physical))

    def _let_go(self, physical):
        physical.references -= 1
        if not physical.references:
            os.close(physical.fd)
