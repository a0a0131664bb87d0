"""vLLM's real extensible KV cache (from 0.34), on the simulated GPU."""

from copy import copy
from types import SimpleNamespace

import torch
from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache

from kvd_client.driver import call, cu

from . import vmm_memory
from .simulated_gpu import tensor_at


def install(set_attribute):
    """Gives vLLM the simulated driver in place of its own bindings."""
    driver = SimpleNamespace(
        ensure_context=lambda device: None,
        granularity=lambda *_: vmm_memory.GRANULE,
        reserve=lambda size: int(call("cuMemAddressReserve", size, 0, 0, 0)),
        free_reserved=lambda address, size: call("cuMemAddressFree", address, size),
        create=lambda size, device, kinds: vmm_memory.create(
            size, cu.CUmemAllocationHandleType(kinds)
        ),
        map=lambda address, size, handle: call("cuMemMap", address, size, 0, handle, 0),
        set_access=lambda address, size, device: vmm_memory.grant_access(address, size),
        unmap=lambda address, size: call("cuMemUnmap", address, size),
        release=lambda handle: call("cuMemRelease", handle),
    )
    set_attribute(extensible_tensor, "get_vmm_driver", lambda: driver)
    set_attribute(
        extensible_tensor,
        "uint8_tensor_from_ptr",
        lambda address, size, device: tensor_at(address, size),
    )
    set_attribute(torch.accelerator, "synchronize", lambda *_: None)


class ExtensibleCache:
    """Made as vLLM's worker makes it: far more blocks are reserved than are backed in the end."""

    def __init__(self, reserved_config, blocks, layout):
        reserved = extensible_kv_cache.pad_kv_cache_segments(
            reserved_config, layout, vmm_memory.GRANULE
        )
        handle_types = vmm_memory.BY_DESCRIPTOR.value
        self.memory = extensible_kv_cache.ExtensibleKVCache(
            reserved, torch.device("cuda", 0), layout, handle_types
        )
        self.memory.commit(blocks, defragment=True, shrink=True)
        committed = copy(reserved)
        committed.num_blocks = blocks
        self.views = self.memory.committed_views(committed, layout)
        self.config = copy(committed)
        self.config.kv_cache_tensors = self.memory.committed_kv_cache_tensors(
            committed, layout, blocks
        )
