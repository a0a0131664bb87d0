"""Allocates GPU memory for the benchmark, without a tensor library."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvd_client.driver import call, current

LEGACY_STREAM = 1


@contextmanager
def use_gpu(index: int = 0) -> Iterator[Any]:
    """Make the GPU's primary context current, and yield its device."""
    call("cuInit", 0)
    device = call("cuDeviceGet", index)
    context = call("cuDevicePrimaryCtxRetain", device)
    try:
        with current(context):
            yield device
    finally:
        call("cuDevicePrimaryCtxRelease", device)


class GpuMemory:
    """A GPU allocation, and `host`, a pinned buffer of the same size.

    Both are freed when the context is released.
    """

    def __init__(self, nbytes: int) -> None:
        self.address = int(call("cuMemAlloc", nbytes))
        self.host_address = int(call("cuMemHostAlloc", nbytes, 0))
        self.host: NDArray[np.uint8] = np.ctypeslib.as_array(
            (ctypes.c_uint8 * nbytes).from_address(self.host_address)
        )
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "stream": LEGACY_STREAM,
        }

    def upload(self) -> None:
        self._copy(self.address, self.host_address)

    def download(self) -> None:
        self._copy(self.host_address, self.address)

    def _copy(self, destination: int, source: int) -> None:
        call("cuMemcpyAsync", destination, source, len(self.host), LEGACY_STREAM)
        call("cuStreamSynchronize", LEGACY_STREAM)
