"""Moves a CPU tensor's memory to where the daemon can map it."""

import weakref
from typing import Any

import torch

from ..memory import SharedMemory

_moved: weakref.WeakKeyDictionary[Any, SharedMemory] = weakref.WeakKeyDictionary()


def move_to_shared_memory(view: Any) -> SharedMemory:
    """Moves the whole storage behind `view`, once. Every view of it follows."""
    storage = view.untyped_storage()
    if storage not in _moved:
        _moved[storage] = SharedMemory(storage.nbytes())
        shared = torch.frombuffer(_moved[storage].buffer, dtype=torch.uint8).untyped_storage()
        shared.copy_(storage)
        storage._swap_data_ptr_(shared)  # No public call of torch's makes the views follow.
    return _moved[storage]
