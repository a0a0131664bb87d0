"""Opens engines' GPU memory, and holds a CUDA context on each GPU only while it is needed.

A context takes GPU memory, so the daemon creates one when the first engine on a GPU attaches, and
releases it when the last user has gone. `Gpu.users` counts the open mappings and the holds of
`Mapping.hold_device`. The first context also pins the pool.

What must stay true:
- Contexts and the pinning change only under one lock, and the blocking calls run on other threads.
- `Gpu.users` changes only on the event loop.
- Before the context that has pinned the pool is released, the pinning moves to a GPU that is still
  in use, if there is one.
"""

import asyncio
import logging
import os
from collections.abc import Sequence

from kvd.config.errors import die
from kvd.config.settings import Settings
from kvd.config.units import format_size
from kvd.devices.pool import Pool
from kvd.devices.rectangles import Shard
from kvd.metrics.status import GpuStatus
from kvd.rpc.tasks import spawn
from kvd_client.driver import CudaError, call, gpu_name
from kvd_client.errors import AttachFailed, KvdError
from kvd_client.layout import Layout
from kvd_client.wire import GpuMemory, VmmMemory

from . import imports
from .gpu import Gpu
from .mapping import CudaMapping
from .pinning import Pinning

log = logging.getLogger(__name__)


class CudaDevice:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        # Number the GPUs as nvidia-smi does, since `exclude_gpu` uses those indices.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        self._pool = pool
        self._event_loop = asyncio.get_running_loop()
        self._settings = settings
        self._pinning = Pinning(pool)
        self._gpus: dict[str, Gpu] = {}
        self._lock = asyncio.Lock()

    def describe(self) -> list[GpuStatus]:
        return [GpuStatus(uuid, gpu.context_bytes) for uuid, gpu in self._gpus.items()]

    async def map(
        self, memory: GpuMemory, fds: Sequence[int], layouts: Sequence[Layout], shard: Shard
    ) -> CudaMapping:
        """Open an engine's memory, creating a context on its GPU if there is none yet."""
        if isinstance(memory, VmmMemory):
            await asyncio.to_thread(imports.require_mapped, memory, layouts)
        async with self._lock:
            is_new = memory.gpu not in self._gpus
            if is_new:
                self._gpus[memory.gpu] = await asyncio.to_thread(self._open_gpu, memory.gpu)
            gpu = self._gpus[memory.gpu]
            gpu.users += 1
            try:
                return await asyncio.to_thread(self._open_mapping, gpu, memory, fds, shard, is_new)
            except KvdError:
                self._remove_user(gpu)
                raise

    def _open_gpu(self, name: str) -> Gpu:
        try:
            call("cuInit", 0)
            devices = [call("cuDeviceGet", index) for index in range(call("cuDeviceGetCount"))]
            names = [gpu_name(device) for device in devices]
        except CudaError as error:
            raise _not_visible(name, visible=f"none ({error})") from None
        if name not in names:
            raise _not_visible(name, visible=", ".join(names))
        index = names.index(name)
        excluded = self._settings.exclude_gpu
        if name in excluded or str(index) in excluded:
            raise AttachFailed(f"GPU {index} ({name}) is in the daemon's exclude_gpu setting")
        try:
            return Gpu(name, devices[index], self._event_loop)
        except CudaError as error:
            raise AttachFailed(
                f"cannot make a context on {name} ({error}). Leave 1 GiB of it free "
                "(--gpu-memory-utilization), and keep it out of exclusive compute mode"
            ) from None

    def _open_mapping(
        self, gpu: Gpu, memory: GpuMemory, fds: Sequence[int], shard: Shard, is_new: bool
    ) -> CudaMapping:
        try:
            if self._pinning.context is None:
                self._pinning.pin(gpu.context)
        except CudaError as error:
            raise AttachFailed(
                f"cannot pin the pool ({error}). Lower --pool-size, raise the daemon's "
                "memlock limit, or leave more GPU memory free for its page tables"
            ) from None
        try:
            if is_new:
                gpu.measure(memory.free_bytes)
                log.info(
                    "using %s; the context takes about %s of it",
                    gpu.name,
                    format_size(gpu.context_bytes),
                )
            return CudaMapping(
                gpu,
                memory,
                fds,
                shard,
                self._pool.address,
                self._settings,
                lambda: self._remove_user(gpu),
            )
        except CudaError as error:
            raise AttachFailed(f"cannot use {gpu.name} ({error})") from None

    def _remove_user(self, gpu: Gpu) -> None:
        """Count one user less, and release the GPU if that was the last.

        The release runs in the background, because unpinning is slow and no engine waits for it.
        """
        gpu.users -= 1
        spawn("releasing a GPU", self._release_if_unused(gpu))

    async def _release_if_unused(self, gpu: Gpu) -> None:
        async with self._lock:
            already_released = self._gpus.get(gpu.name) is not gpu
            if gpu.users or already_released:
                return
            successor = next((other for other in self._gpus.values() if other.users), None)
            await asyncio.to_thread(self._release, gpu, successor)
            del self._gpus[gpu.name]
            log.info("released %s", gpu.name)

    def _hand_over_pinning(self, successor: Gpu | None) -> None:
        if successor:
            self._pinning.move_to(successor.context, [gpu.copier for gpu in self._gpus.values()])
        else:
            self._pinning.unpin()

    def _release(self, gpu: Gpu, successor: Gpu | None) -> None:
        try:
            if self._pinning.context is gpu.context:
                self._hand_over_pinning(successor)
            gpu.release()
        except CudaError as error:
            die(f"releasing {gpu.name} failed ({error})")


def _not_visible(name: str, visible: str) -> AttachFailed:
    return AttachFailed(
        f"{name} is not visible to the daemon, which sees {visible}. "
        "Give the daemon all of the node's GPUs: unset its CUDA_VISIBLE_DEVICES, "
        "and in a container set NVIDIA_VISIBLE_DEVICES=all"
    )
