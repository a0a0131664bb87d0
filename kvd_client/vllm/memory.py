"""Makes vLLM's KV allocation fit to attach. On a CPU that means moving it into shared memory."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..memory import VmmTensors
from ..pytorch.memory import move_to_shared_memory
from .support import refuse


def share(views: Collection[Any], gpu_export: str = "ipc") -> object:
    """Returns all the memory behind the layers' `views`, from the lowest address on.

    If the memory has to move, every view follows it.
    """
    view = next(iter(views))
    if view.is_cuda and not torch.version.hip:
        if gpu_export == "fd":
            return VmmTensors(_whole_storage(layer) for layer in views)
        return _whole_storage(view)
    if view.device.type != "cpu":
        refuse(f"a KV cache on this {view.device.type} device: it needs an NVIDIA GPU or the CPU")
    return move_to_shared_memory(view)


def _whole_storage(view: Any) -> Any:
    return view.new_empty(0, dtype=torch.uint8).set_(view.untyped_storage())


class ShareAtOnce(torch.overrides.TorchFunctionMode):
    """Moves the allocation as it is made, before another connector can note its address."""

    def __init__(self, nbytes: int) -> None:
        super().__init__()
        self._nbytes = nbytes

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        arguments: Sequence[Any] = (),
        keywords: Any = None,
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        if function is torch.zeros and result.nbytes == self._nbytes:
            share([result])
        return result
