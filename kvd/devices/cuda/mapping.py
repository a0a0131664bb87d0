"""One engine's GPU memory and fences, open in the daemon.

A fence is a CUDA IPC event that the engine records after its own work on some blocks. A copy of
those blocks waits for the fence. The engine sends one event, the probe, when it attaches, so that
the attach fails at once if the daemon cannot open its events.
"""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from kvd.config.errors import die
from kvd.config.settings import Settings
from kvd.devices import pool
from kvd.devices.mapping import Mapping
from kvd.devices.rectangles import Descriptors, Direction, Shard
from kvd_client.driver import CudaError, call, cu, current, handle_from
from kvd_client.errors import AttachFailed
from kvd_client.paths import shm_device
from kvd_client.wire import CudaLayers, CudaMemory, GpuMemory, VmmMemory

from . import _loop, imports
from .gpu import Gpu


class CudaMapping(Mapping):
    needs_fence = True

    def __init__(
        self,
        gpu: Gpu,
        memory: GpuMemory,
        fds: Sequence[int],
        shard: Shard,
        pool_address: int,
        settings: Settings,
        leave: Callable[[], None],
    ) -> None:
        """Open the memory. This blocks, so do not call it on the event loop.

        The mapping counts as one user of the GPU until it is closed. `leave` removes one user.
        """
        self.device = gpu.name
        self._gpu = gpu
        self._fence_timeout = settings.fence_timeout
        self._leave = leave
        # CUDA does not promise that a 2D copy can step over the gaps between allocations.
        max_pitch = 0 if _has_gaps(memory) else gpu.max_pitch
        with current(gpu.context), ExitStack() as undo:
            self._memory = _open_memory(gpu, memory, fds)
            undo.callback(self._memory.close)
            self.layer_offsets = self._memory.layer_offsets
            block = shard.placed(self.layer_offsets).block
            kernel = gpu.kernel_for(settings.cuda_copy, block, max_pitch)
            self.method = "kernel" if kernel else "engines"
            probe = _open_probe(memory)
            undo.pop_all()
        self._native = _loop.new_mapping(
            self._memory.address,
            pool_address,
            pool.CHUNK_BYTES,
            max_pitch,
            kernel,
            memory.probe,
            probe,
        )

    def copy(
        self, direction: Direction, descriptors: Descriptors, fence: bytes | None, urgent: bool
    ) -> asyncio.Future[None]:
        assert fence
        return self._gpu.copier.submit(
            self, self._native, direction, descriptors, fence, self._fence_timeout, urgent
        )

    def cancel(self) -> None:
        super().cancel()
        self._gpu.copier.cancel(self._native)

    def hold_device(self) -> Callable[[], None]:
        self._gpu.users += 1
        return self._leave

    async def close(self) -> None:
        await asyncio.to_thread(self._close)
        self._leave()

    def _close(self) -> None:
        try:
            with current(self._gpu.context):
                for event in _loop.fences(self._native):
                    with suppress(CudaError):  # The engine that owns the event may be dead.
                        call("cuEventDestroy", cu.CUevent(event))
                self._memory.close()
        except CudaError as error:
            die(
                f"an engine's memory on {self.device} cannot be closed, "
                f"so it stays allocated ({error})"
            )


def _has_gaps(memory: GpuMemory) -> bool:
    if isinstance(memory, VmmMemory):
        return len(memory.allocations) > 1
    return isinstance(memory, CudaLayers)


def _open_memory(gpu: Gpu, memory: GpuMemory, fds: Sequence[int]) -> imports.OpenMemory:
    try:
        if isinstance(memory, CudaMemory):
            return gpu.ipc_imports.open(memory)
        if isinstance(memory, CudaLayers):
            return gpu.ipc_imports.open_layers(memory)
        return imports.open_vmm(memory, fds, int(gpu.device))
    except CudaError as error:
        raise AttachFailed(
            f"cannot open the engine's GPU memory ({error}). {_likely_cause(memory)}"
        ) from None


def _open_probe(memory: GpuMemory) -> int:
    try:
        return int(call("cuIpcOpenEventHandle", handle_from(cu.CUipcEventHandle, memory.probe)))
    except CudaError as error:
        raise AttachFailed(
            f"cannot open the engine's fence ({error}). {_likely_cause(memory)}"
        ) from None


def _likely_cause(memory: GpuMemory) -> str:
    """Explain a failure of CUDA IPC, whose own errors do not name the cause."""
    causes = []
    if memory.pid == os.getpid():
        causes.append(
            f"Engine and daemon both have PID {memory.pid}, which CUDA forbids even across "
            "containers: run the daemon as PID 1 and the engine under an init process, "
            "or share their PID namespace."
        )
    if memory.shm_device != shm_device():
        causes.append("Engine and daemon do not share /dev/shm: mount the same one in both.")
    if memory.uid not in (None, os.getuid()):
        causes.append(
            f"The engine has the user id {memory.uid} and the daemon {os.getuid()}: "
            "run both as one user."
        )
    if not causes:
        return "Did the engine exit, or does it run on another machine or GPU driver?"
    return " ".join(causes)
