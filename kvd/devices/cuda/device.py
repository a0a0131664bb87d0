"""Takes a GPU when its first engine attaches, and leaves it with the last."""

import asyncio
import logging
import os
from collections.abc import Sequence
from typing import Any

from kvd_client.driver import CudaError, call, gpu_name
from kvd_client.errors import AttachFailed, KvdError
from kvd_client.layout import Layout
from kvd_client.wire import CudaMemory, GpuMemory

from ...errors import die
from ...settings import Settings
from ...units import format_size
from ..pool import Pool
from ..rectangles import Share
from . import imports
from .gpu import Gpu
from .mapping import CudaMapping
from .pinning import Pinning

log = logging.getLogger(__name__)


class CudaDevice:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # the indices of nvidia-smi
        self._pool = pool
        self._event_loop = asyncio.get_running_loop()
        self._settings = settings
        self._pinning = Pinning(pool)
        self._gpus: dict[str, Gpu] = {}
        self._changing = asyncio.Lock()  # contexts and the pinning
        self._leaving: set[asyncio.Task[None]] = set()

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"uuid": name, "context_bytes": gpu.context_bytes} for name, gpu in self._gpus.items()
        ]

    async def map(
        self, memory: GpuMemory, fds: Sequence[int], layouts: Sequence[Layout], share: Share
    ) -> CudaMapping:
        if not isinstance(memory, CudaMemory):
            await asyncio.to_thread(imports.require_mapped, memory, layouts)
        async with self._changing:
            is_new = memory.gpu not in self._gpus
            if is_new:
                self._gpus[memory.gpu] = await asyncio.to_thread(self._take, memory.gpu)
            gpu = self._gpus[memory.gpu]
            gpu.users += 1
            try:
                return await asyncio.to_thread(self._open, gpu, memory, fds, share, is_new)
            except KvdError:
                self._leave(gpu)
                raise

    def _take(self, name: str) -> Gpu:
        try:
            call("cuInit", 0)
            devices = [call("cuDeviceGet", index) for index in range(call("cuDeviceGetCount"))]
            names = [gpu_name(device) for device in devices]
        except CudaError as error:
            names, seen = [], f"none ({error})"
        else:
            seen = ", ".join(names)
        if name not in names:
            raise AttachFailed(
                f"{name} is not visible to the daemon, which sees {seen}. Give the daemon all of the node's GPUs: "
                "unset its CUDA_VISIBLE_DEVICES, and in a container set NVIDIA_VISIBLE_DEVICES=all"
            )
        index = names.index(name)
        if {name, str(index)} & set(self._settings.exclude_gpu):
            raise AttachFailed(f"GPU {index} ({name}) is in the daemon's exclude_gpu setting")
        try:
            return Gpu(name, devices[index], self._event_loop)
        except CudaError as error:
            raise AttachFailed(
                f"cannot make a context on {name} ({error}). Leave 1 GiB of it free (--gpu-memory-utilization), "
                "and keep it out of exclusive compute mode"
            ) from None

    def _open(
        self, gpu: Gpu, memory: GpuMemory, fds: Sequence[int], share: Share, is_new: bool
    ) -> CudaMapping:
        try:
            if self._pinning.context is None:
                self._pinning.pin(gpu.context)
        except CudaError as error:
            raise AttachFailed(
                f"cannot pin the pool ({error}). Lower --pool-size, raise the daemon's memlock limit, "
                "or leave more GPU memory free for its page tables"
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
                share,
                self._pool.address,
                self._settings,
                lambda: self._leave(gpu),
            )
        except CudaError as error:
            raise AttachFailed(f"cannot use {gpu.name} ({error})") from None

    def _leave(self, gpu: Gpu) -> None:
        """In the background, since unpinning is slow and the engine's memory is already closed."""
        gpu.users -= 1
        self._leaving.add(task := asyncio.create_task(self._release_if_unused(gpu)))
        task.add_done_callback(self._leaving.discard)

    async def _release_if_unused(self, gpu: Gpu) -> None:
        async with self._changing:
            if not gpu.users and self._gpus.get(gpu.name) is gpu:
                heir = next((other for other in self._gpus.values() if other.users), None)
                await asyncio.to_thread(self._release, gpu, heir)
                del self._gpus[gpu.name]
                log.info("released %s", gpu.name)

    def _hand_over_pinning(self, heir: Gpu | None) -> None:
        if heir:
            self._pinning.move_to(heir.context, [gpu.copier for gpu in self._gpus.values()])
        else:
            self._pinning.unpin()

    def _release(self, gpu: Gpu, heir: Gpu | None) -> None:
        try:
            if self._pinning.context is gpu.context:
                self._hand_over_pinning(heir)
            gpu.release()
        except CudaError as error:
            die(f"releasing {gpu.name} failed ({error})")
