"""The simulated driver as C functions, for the native copy loop.

Structures are read through NVIDIA's own bindings, so a field that kvd's C code misplaces is caught.
"""

import ctypes
import traceback
from ctypes import c_int, c_size_t, c_uint, c_uint64, c_void_p

from cuda.bindings import driver as cu

from .machine import Violation


class _IpcHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


_ARRAY = ctypes.POINTER(c_uint64)
_SIGNATURES = {
    ("cuEventQuery", 12000): [c_uint64],
    ("cuEventRecord", 12000): [c_uint64] * 2,
    ("cuIpcOpenEventHandle", 12000): [_ARRAY, _IpcHandle],
    ("cuLaunchKernel", 12000): [c_uint64, *[c_uint] * 7, c_uint64, c_void_p, c_void_p],
    ("cuMemcpy2DAsync", 12000): [c_void_p, c_uint64],
    ("cuMemcpyAsync", 12000): [c_uint64] * 4,
    ("cuMemcpyBatchAsync", 12080): [
        *[_ARRAY] * 3,
        c_size_t,
        c_void_p,
        _ARRAY,
        c_size_t,
        _ARRAY,
        c_uint64,
    ],
    ("cuStreamSynchronize", 12000): [c_uint64],
}


def status_code(status):
    return getattr(cu.CUresult, "CUDA_SUCCESS" if status == "SUCCESS" else f"CUDA_ERROR_{status}")


class EntryPoints:
    def __init__(self, driver):
        self._driver = driver
        self._callbacks = {}

    def __call__(self, name, version):
        if version > self._driver.cuDriverGetVersion():
            self._driver.report(Violation("INVALID_VALUE", "newer than the driver"), name)
        if name not in self._callbacks:
            prototype = ctypes.CFUNCTYPE(c_int, *_SIGNATURES[name, version])
            self._callbacks[name] = prototype(lambda *arguments: self._call(name, arguments))
        return ctypes.cast(self._callbacks[name], c_void_p).value

    def _call(self, name, arguments):
        """ctypes would turn an exception into success."""
        try:
            decoded = getattr(self, f"_{name}", None)
            status = decoded(*arguments) if decoded else self._driver.invoke(name, *arguments)[0]
        except Exception:  # noqa: BLE001
            self._driver.report(Violation(traceback.format_exc()), name)
            status = "UNKNOWN"
        return status_code(status).value

    def _cuIpcOpenEventHandle(self, result, handle):
        status, event = self._driver.invoke(
            "cuIpcOpenEventHandle", cu.CUipcEventHandle(ctypes.addressof(handle))
        )
        result[0] = int(event or 0)
        return status

    def _cuMemcpy2DAsync(self, copy, stream):
        return self._driver.invoke("cuMemcpy2DAsync", cu.CUDA_MEMCPY2D(copy), stream)[0]

    def _cuMemcpyBatchAsync(
        self, destinations, sources, sizes, count, attributes, firsts, kinds, failed, stream
    ):
        assert failed and kinds == 1
        copies = destinations[:count], sources[:count], sizes[:count], count
        described = [cu.CUmemcpyAttributes(attributes)], firsts[:kinds], kinds
        return self._driver.invoke("cuMemcpyBatchAsync", *copies, *described, stream)[0]
