"""Everything that kvd uses of SGLang beyond the interface of its linkers.

That interface gives a linker hashes and pages, but not the model, the request or the prefix before
those pages. kvd needs them to name the KV and to group pages into blocks, and finds them among the
variables of SGLang's functions that have called the linker.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.prefill_admission import CLIP_MAX_NEW_TOKENS
from sglang.srt.runtime_context import get_parallel

from ..errors import Unsupported

T = TypeVar("T")


def _in_a_caller(variable: str, kind: type) -> Any:
    frame = inspect.currentframe()
    while frame:
        if variable in frame.f_code.co_varnames:
            value = frame.f_locals.get(variable)
            if isinstance(value, kind):
                return value
        frame = frame.f_back
    return None


def present_request() -> Any:
    """The request that SGLang is queuing or caching, or None."""
    return _in_a_caller("req", Req)


def offloaded_node() -> int | None:
    node: int | None = _in_a_caller("node_id", int)
    return node


def cache_salt_of(request: Any) -> str | None:
    """As its sender gave it. SGLang mixes the request's media into `cache_salt`."""
    salt: str | None = request._user_cache_salt
    return salt


def output_allowance(request: Any) -> int:
    """The output tokens that SGLang wants room for as it admits the request."""
    to_come = (request.sampling_params.max_new_tokens or 0) - len(request.output_ids)
    return int(min(max(0, to_come), CLIP_MAX_NEW_TOKENS))


def waiting_check(request: Any) -> Callable[[], bool]:
    reference = weakref.ref(request)

    def is_waiting() -> bool:
        alive = reference()
        return alive is not None and not alive.kv.holds_kv and not alive.finished()

    return is_waiting


def gather(value: T, group: Any) -> list[T]:
    values: list[Any] = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group=group)
    return values


def attention_ranks() -> Any:
    """The process group of the ranks that run the same requests."""
    return get_parallel().attn_tp_group.cpu_group


def model_ranks() -> Any:
    """The process group of the ranks that hold the weights between them."""
    return get_parallel().tp_group.cpu_group


class Engine:
    """The scheduler that is making its first linker, and has no prefix cache yet."""

    def __init__(self) -> None:
        self.on_pause: Callable[[], None] = lambda: None
        self.scheduler = _in_a_caller("self", Scheduler)
        if self.scheduler is None:
            raise Unsupported("only SGLang's scheduler can make a KvdLinker")
        self.runner = self.scheduler.tp_worker.model_runner
        self.longest_request_tokens: int = self.scheduler.max_req_len
        self._watch_pauses()

    @property
    def is_paused(self) -> bool:
        return bool(self.scheduler.pause_state.paused)

    @property
    def is_receiving_weights(self) -> bool:
        """A trainer may write to the weights directly while its session is open."""
        return self.scheduler.weight_updater._session is not None

    def holds_kv(self) -> bool:
        allocator = self.scheduler.token_to_kv_pool_allocator
        return bool(allocator.size - allocator.available_size() >= allocator.page_size)

    def free_tokens(self) -> int:
        free = self.scheduler.token_to_kv_pool_allocator.available_size()
        return int(free + self.scheduler.tree_cache.evictable_size())

    def longest_running_tokens(self) -> int:
        batches = (self.scheduler.running_batch, self.scheduler.last_batch)
        requests = [request for batch in batches if batch is not None for request in batch.reqs]
        if self.scheduler.chunked_req is not None:
            requests.append(self.scheduler.chunked_req)
        lengths = (
            len(request.origin_input_ids) + len(request.output_ids) + output_allowance(request)
            for request in requests
            if not request.finished()
        )
        return max(lengths, default=0)

    def tokens_to(self, node: int) -> int:
        """The length of the prefix that ends with this node."""
        (path,) = self.scheduler.tree_cache.tree_core.collect_path_info([node])
        return int(path[-1].path_end)

    def hashes_to(self, node: int) -> list[str]:
        """The hash of each page from the start of the prefix to the end of this node."""
        tree = self.scheduler.tree_cache.tree_core
        return [*tree.get_prefix_hash_values(node), *tree.get_hash_values(node)]

    def slots_to(self, node: int) -> Any:
        """Where each token of that prefix is in the pool."""
        return self.scheduler.tree_cache.path_device_indices(node)

    def is_of(self, node: int, request: Any) -> bool:
        """Whether the node has the request's adapter and salt."""
        keys = self.scheduler.tree_cache.tree_core.prefetch_anchor_info(node)
        return tuple(keys) == (request.extra_key, request.cache_salt)

    def set_prefetch_timeout(self, seconds: float) -> None:
        """Sets how long a request waits, before the time that SGLang adds for its length."""
        self.scheduler.tree_cache.prefetch_timeout_base = seconds

    def cancel_prefetches(self) -> None:
        wrapper = self.scheduler.tree_cache.linker
        for request in list(wrapper.prefetches):
            wrapper.release_request(request)

    def collect_copies(self) -> None:
        """Unlocks the pages of the copies that have ended. Every rank must call this at once."""
        self.scheduler.tree_cache.check_hicache_events()

    def before_weights_change(self, callback: Callable[[], None]) -> None:
        """Every way to load weights enters one scope. The weight checker can overwrite them too."""
        updater = self.runner.weight_updater
        scope = updater.weight_scope
        check_weights = self.runner.check_weights

        def watched_scope() -> Any:
            callback()
            return scope()

        def watched_check(action: str, **arguments: Any) -> Any:
            if action == "reset_tensors":
                callback()
            return check_weights(action, **arguments)

        object.__setattr__(updater, "weight_scope", watched_scope)  # The class is frozen.
        self.runner.check_weights = watched_check

    def _watch_pauses(self) -> None:
        pause = self.scheduler.pause_generation

        def watched_pause(request: Any) -> None:
            pause(request)
            self.on_pause()

        self.scheduler.pause_generation = watched_pause
