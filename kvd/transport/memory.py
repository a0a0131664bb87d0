"""Memory that transfers use. It is registered once, in large regions.

Nothing tells when UCX has stopped reading memory for a peer that has frozen. So memory that was
ever registered stays mapped for as long as the daemon runs.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Sequence

from msgspec import Struct

from . import ucp
from .libucx import RequestParameters

# Some adapters limit the size of a region. Registering one also holds up others in the kernel.
REGION_BYTES = 2 << 30

Span = tuple[int, int]
"""A start and an end in some memory."""


class Region(Struct, frozen=True, array_like=True):
    """Registered memory, as a peer needs to know it."""

    address: int
    nbytes: int
    key: bytes

    @property
    def end(self) -> int:
        return self.address + self.nbytes


class Memory:
    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        self._regions: list[Region] = []
        self._parameters: list[RequestParameters] = []

    def register(self, context: ucp.Context) -> None:
        """With RDMA this pins every page, so call it on a thread. It may raise UcxError."""
        for start in range(len(self._regions) * REGION_BYTES, len(self.view), REGION_BYTES):
            nbytes = min(REGION_BYTES, len(self.view) - start)
            registration = context.register(self.address + start, nbytes)
            self._regions.append(Region(self.address + start, nbytes, registration.key))
            self._parameters.append(registration.parameters)

    def regions_of(self, spans: Sequence[Span]) -> list[Region]:
        numbers: set[int] = set()
        for start, end in spans:
            numbers.update(range(start // REGION_BYTES, (end - 1) // REGION_BYTES + 1))
        return [self._regions[number] for number in sorted(numbers)]

    def parameters(self, start: int, end: int) -> RequestParameters:
        """For a call on this span. Without its region's handle, UCX would register it again."""
        number = start // REGION_BYTES
        if end > end_of_region(start):
            return ucp.UNREGISTERED
        return self._parameters[number]


def end_of_region(offset: int) -> int:
    return (offset // REGION_BYTES + 1) * REGION_BYTES


def region_at(regions: Sequence[Region], address: int) -> Region | None:
    """`regions` are sorted by address."""
    number = bisect_right(regions, address, key=lambda region: region.address) - 1
    if number < 0 or address >= regions[number].end:
        return None
    return regions[number]
