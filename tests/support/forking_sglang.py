"""A program for `forked.daemon`. It imports SGLang once, and each server forks its processes.

It also gets round what SGLang needs a GPU or AMX kernels for. None of that concerns the KV cache.
"""

import functools
import gc
import importlib
import multiprocessing
import runpy
import sys

import sgl_kernel
import torch

from support import forked

# Qwen's image processor and its linear attention name these as they are imported.
UNUSED_OPERATORS = [
    "fused_gdn_gating",
    "fused_sigmoid_gating_delta_rule_update",
    "fused_sigmoid_mul",
    "fused_qk_gemma_rmsnorm",
    "fused_qk_gemma_rmsnorm_with_gate",
    "fused_qkvzba_split_reshape_cat_contiguous",
]


def do_without_pinned_memory():
    """LoRA asks for it, even on a CPU."""

    def unpinned(make, *arguments, pin_memory=False, **keywords):
        return make(*arguments, **keywords)

    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))


def let_idle_ranks_step():
    """With data-parallel attention, a rank that has no request asks its backend for this."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1


def compute_mla_prefills_as_decodes():
    """The backend for any CPU fails on the other way to compute them."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    method = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: method)


sys.modules["sgl_kernel.mamba"] = sgl_kernel  # enough to start such a model, but not to run it
for operator in UNUSED_OPERATORS:
    torch.library.define(f"sgl_kernel::{operator}_cpu", "(Tensor input) -> Tensor")
for module in ("entrypoints.http_server", "managers.scheduler", "models.registry"):
    importlib.import_module(f"sglang.srt.{module}")
do_without_pinned_memory()
let_idle_ranks_step()
compute_mla_prefills_as_decodes()
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *_, **__: None
gc.freeze()
forked.serve()
runpy.run_module("sglang.launch_server", run_name="__main__")
