"""Compiles the gather/scatter kernel, which copies rows too small for copy engines.

A kernel from another process takes time slices from the engine's own, so this is the second choice.
"""

import functools
import os
from pathlib import Path

from kvd_client.driver import CudaError, call, cu

from ._loop import KERNEL_RECTANGLES

SOURCE = Path(__file__).with_name("copy.cu")

# On import CuPy makes a cache in the home directory, which a hardened daemon cannot write to and does not use.
os.environ.setdefault("CUPY_CACHE_IN_MEMORY", "1")
os.environ.setdefault("CUPY_CACHE_DIR", "/")


@functools.cache
def compile_for(architecture: int) -> bytes:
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
    """Loads the kernel into the current context, and gives its CUfunction. It goes with the context."""

    def attribute(name: str) -> int:
        return int(
            call(
                "cuDeviceGetAttribute",
                getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"),
                device,
            )
        )

    if not attribute("CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
        raise CudaError(
            "the copy kernel", "this GPU cannot reach pinned memory at its host address"
        )
    try:
        from cupy.cuda import driver

        image = compile_for(
            10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        )
        return int(driver.moduleGetFunction(driver.moduleLoadData(image), "copy_rectangles"))
    except (ImportError, OSError, RuntimeError) as error:
        raise CudaError("the copy kernel", f"{error}; install kvd's cu12 or cu13 extra") from None
