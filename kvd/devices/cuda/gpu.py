"""One GPU that is in use: its context, its copy loop, and its copy kernel."""

import asyncio
import logging

from kvd.devices import numa
from kvd.devices.rectangles import Descriptors
from kvd_client.driver import CudaError, call, cu, current

from . import kernel, plan
from .copier import Copier
from .imports import IpcImports

log = logging.getLogger(__name__)


class Gpu:
    """Every method blocks, so none may be called on the event loop."""

    def __init__(self, name: str, device: int, event_loop: asyncio.AbstractEventLoop) -> None:
        self.name = name
        self.device = device
        self.users = 0
        self.context_bytes = 0
        self.ipc_imports = IpcImports()
        self.max_pitch: int = call(
            "cuDeviceGetAttribute", cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_PITCH, device
        )
        self._kernel = 0
        pci_address = call("cuDeviceGetPCIBusId", 32, device).partition(b"\0")[0].decode()
        cpus = numa.near(pci_address)
        self.context = call("cuDevicePrimaryCtxRetain", device)
        try:
            self.copier = Copier(name, self.context, cpus, event_loop)
        except CudaError:
            call("cuDevicePrimaryCtxRelease", device)
            raise

    def release(self) -> None:
        self.copier.stop()
        call("cuDevicePrimaryCtxRelease", self.device)

    def measure(self, free_before: int) -> None:
        """Estimate the context's size, from the GPU's free memory before it was created."""
        with current(self.context):
            free_now, _ = call("cuMemGetInfo")
        self.context_bytes = max(0, free_before - free_now)

    def kernel_for(self, setting: str, block: Descriptors, max_pitch: int) -> int:
        """Return the copy kernel, or 0 if the copy engines should move blocks of this shape."""
        if setting == "engines" or (setting == "auto" and plan.suits_engines(block, max_pitch)):
            return 0
        try:
            with current(self.context):
                if not self._kernel:
                    self._kernel = kernel.load(self.device)
        except CudaError as error:
            if setting == "kernel":
                raise
            log.warning("using copy engines for small rows, which is slow: %s", error)
        return self._kernel
