"""How much of the engine's KV memory is left for its requests."""

import time
from typing import Any, Protocol

from ...futures import Future

# An engine that cannot find a page for its last running request fails that request.
_FEWEST_FREE_BLOCKS = 2


class Room(Protocol):
    """A shim implements this."""

    def free_tokens(self) -> int:
        """Those that the engine could allocate now, after evicting what nobody has locked."""

    def is_computing(self) -> bool:
        """Whether any request is running, and will free its memory in time."""


def poll(copy: Future[Any], deadline: float, room: Room, block_tokens: int) -> bool:
    """Whether the copy has ended. If the engine needs its pages now, this waits for it."""
    if copy.done():
        return True
    is_short = room.free_tokens() < _FEWEST_FREE_BLOCKS * block_tokens and room.is_computing()
    return is_short and copy.wait(max(0.0, deadline - time.monotonic()))
