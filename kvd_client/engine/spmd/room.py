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

    def longest_running_tokens(self) -> int:
        """The most that one running request needs, with its output to come. 0 if none runs."""


def is_short(room: Room, block_tokens: int) -> bool:
    """Whether a running request is about to need pages that kvd keeps locked."""
    is_full = room.free_tokens() < _FEWEST_FREE_BLOCKS * block_tokens
    return is_full and room.longest_running_tokens() > 0


def poll(copy: Future[Any], deadline: float, room: Room, block_tokens: int) -> bool:
    """Whether the copy has ended. If the engine needs its pages now, this waits for it."""
    if copy.done():
        return True
    return is_short(room, block_tokens) and copy.wait(max(0.0, deadline - time.monotonic()))
