"""Refuses, at start and by name, what the connector cannot serve correctly."""

from typing import Any, NoReturn

from ..errors import Unsupported
from . import compat
from .compat import Retention
from .options import Options

_LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
_DRAFTERS = ("ngram", "eagle", "eagle3", "mtp")
_EXPORT_BY_FD = 'set "gpu_export": "fd" in kv_connector_extra_config'

check_internals = compat.check_release  # its released name


def check_config(config: Any) -> None:
    parallel = config.parallel_config
    for kind in ("prefill_context", "decode_context"):
        size = getattr(parallel, f"{kind}_parallel_size")
        if size > 1:
            refuse(f"{kind.replace('_', ' ')} parallelism ({kind}_parallel_size={size})")
    if parallel.distributed_executor_backend == "external_launcher":
        refuse("the external_launcher executor, whose ranks schedule apart")
    drafter = config.speculative_config
    if drafter and drafter.method not in _DRAFTERS:
        refuse(f"the drafter {drafter.method!r}", f"Use one of {', '.join(_DRAFTERS)}")
    if config.model_config.pooler_config and not config.model_config.is_prefix_caching_supported:
        refuse("pooling models that must compute their whole prompt")
    if config.model_config.is_diffusion:
        refuse("diffusion models")


def check_allocator(config: Any, options: Options) -> None:
    if config.model_config.enable_sleep_mode:
        check_sleep_mode(options)
    if config.model_config.enable_cumem_allocator and options.gpu_export != "fd":
        refuse(
            "the cumem allocator with classic CUDA IPC",
            f"Remove --enable-cumem-allocator, or {_EXPORT_BY_FD}",
        )


def check_sleep_mode(options: Options) -> None:
    if not compat.announces_sleep():
        refuse(
            "sleep mode in a vLLM that frees its KV cache without telling the connector",
            f"Remove --enable-sleep-mode, or {compat.UPGRADE}",
        )
    if options.gpu_export != "fd":
        refuse(
            "sleep mode with classic CUDA IPC", f"Remove --enable-sleep-mode, or {_EXPORT_BY_FD}"
        )


def check_cache(config: Any, cache_config: Any) -> None:
    if not cache_config.kv_cache_groups:
        refuse("a model with no KV cache")
    if cache_config.kv_cache_layout not in _LAYOUTS:
        refuse(
            f"the KV cache layout {cache_config.kv_cache_layout}",
            "Use LBHNC (VLLM_KV_CACHE_LAYOUT)",
        )
    for group in cache_config.kv_cache_groups:
        if group.host_resident or not group.enable_kv_transfer:
            refuse("a KV cache group that is kept on the host, or closed to connectors")
        _check_group(config, compat.cache_group(group))


def _check_group(config: Any, group: compat.CacheGroup) -> None:
    if group.retention is Retention.CHUNK:
        refuse(f"chunked local attention ({group.kind})", "Add --disable-hybrid-kv-cache-manager")
    if group.retention is Retention.UNKNOWN:
        what = "ring buffers" if "CircularBuffer" in group.kind else "this kind of cache group"
        refuse(f"{what} ({group.kind})")
    if group.retention is Retention.STATE and not group.is_prefix_cacheable:
        refuse("recurrent states without prefix caching", "Add --enable-prefix-caching")
    if not group.is_prefix_cacheable:
        refuse(f"cache groups that vLLM leaves out of prefix caching ({group.kind})")
    if compat.attends_both_ways(config, group.specs):
        refuse("models whose prompt attends both ways")
    for spec in group.specs:
        if not compat.has_plain_pages(spec):
            refuse(f"cache groups of {type(spec).__name__}")
        if group.retention is not Retention.STATE and spec.tokens_per_state != 1:
            refuse(f"compressed KV pages (tokens_per_state={spec.tokens_per_state})")


def refuse(what: str, fix: str = "Run this engine without KvdConnector") -> NoReturn:
    raise Unsupported(f"kvd does not support {what}. {fix}")
