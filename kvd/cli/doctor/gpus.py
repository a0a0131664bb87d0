"""The driver, the GPUs and CuPy, as this process sees them. It makes no context."""

import os
from collections.abc import Iterator
from pathlib import Path

from .findings import FAIL, OK, WARN, Finding

_EXTRA = "install kvd's cu12 or cu13 extra, to suit the driver"


def check() -> Iterator[Finding]:
    is_expected = (
        Path("/proc/driver/nvidia").exists() or os.environ.get("NVIDIA_VISIBLE_DEVICES") == "all"
    )
    none = Finding(WARN, "gpu", "none found, so only engines on a CPU can attach")
    try:
        from kvd_client.driver import CudaError, call
    except ImportError as error:
        yield (
            Finding(FAIL, "gpu", f"there is no CUDA support ({error})", _EXTRA)
            if is_expected
            else none
        )
        return
    try:
        call("cuInit", 0)
        driver = call("cuDriverGetVersion")
        devices = [call("cuDeviceGet", index) for index in range(call("cuDeviceGetCount"))]
        yield Finding(OK, "driver", f"for CUDA {driver // 1000}.{driver % 1000 // 10}")
        yield from map(_gpu, devices)
        yield _cupy(driver)
    except CudaError as error:
        fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES; a container needs NVIDIA's runtime"
        yield (
            Finding(FAIL, "gpu", f"the driver gives no GPU ({error})", fix) if is_expected else none
        )


def _gpu(device: object) -> Finding:
    from kvd_client.driver import call, cu, gpu_name

    name = call("cuDeviceGetName", 64, device).partition(b"\0")[0].decode()
    if call("cuDeviceGetAttribute", cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device):
        fix = f"nvidia-smi --id={gpu_name(device)} --compute-mode=DEFAULT"
        return Finding(FAIL, "gpu", f"{name} admits no second process", fix)
    return Finding(OK, "gpu", f"{name}, {gpu_name(device)}")


def _cupy(driver: int) -> Finding:
    try:
        from ...devices.cuda.kernel import compile_for
    except ImportError as error:
        fix = "install a C compiler and Python's headers, and then kvd again"
        return Finding(FAIL, "gpu", f"kvd was built without its copy loop ({error})", fix)
    try:
        import cupy

        major = cupy.cuda.nvrtc.getVersion()[0]
        compile_for(80)
    except (ImportError, OSError, RuntimeError) as error:
        return Finding(FAIL, "cupy", f"cannot compile the copy kernel ({error})", _EXTRA)
    if major > driver // 1000:
        return Finding(
            FAIL, "cupy", f"it is for CUDA {major}, which is newer than the driver", _EXTRA
        )
    return Finding(OK, "cupy", f"{cupy.__version__} for CUDA {major} compiles the copy kernel")
