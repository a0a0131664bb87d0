"""Compiles the gather/scatter kernel, which copies rows too small for copy engines.

A kernel from another process takes time slices away from the engine's kernels, so the daemon
prefers the copy engines wherever they are fast enough.
"""

import functools
import os
from pathlib import Path

from kvd_client.driver import CudaError, call, cu

from ._loop import KERNEL_RECTANGLES

SOURCE = Path(__file__).with_name("copy.cu")

# Importing CuPy creates a cache in the home directory. The daemon does not use that cache, and a
# hardened daemon cannot write there.
os.environ.setdefault("CUPY_CACHE_IN_MEMORY", "1")
os.environ.setdefault("CUPY_CACHE_DIR", "/")


@functools.cache
def compile_for(architecture: int) -> bytes:
    """Compile the kernel for a compute capability, such as 90 for 9.0, and return the cubin."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(SOURCE.read_text(), SOURCE.name, [], [])
    try:
        nvrtc.compileProgram(
            program, [f"--gpu-architecture=sm_{architecture}", f"-DBATCH={KERNEL_RECTANGLES}"]
        )
        return bytes(nvrtc.getCUBIN(program))
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)


def load(device: int) -> int:
    """Load the kernel into the current context, and return its CUfunction.

    Releasing the context unloads it.
    """
    if not _attribute(device, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
        raise CudaError(
            "the copy kernel", "this GPU cannot reach pinned memory at its host address"
        )
    try:
        from cupy.cuda import driver

        major = _attribute(device, "COMPUTE_CAPABILITY_MAJOR")
        minor = _attribute(device, "COMPUTE_CAPABILITY_MINOR")
        module = driver.moduleLoadData(compile_for(10 * major + minor))
        return int(driver.moduleGetFunction(module, "copy_rectangles"))
    except (ImportError, OSError, RuntimeError) as error:
        raise CudaError("the copy kernel", f"{error}; install kvd's cu12 or cu13 extra") from None


def _attribute(device: int, name: str) -> int:
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, device))
