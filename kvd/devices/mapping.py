"""The interface to an engine's memory that is open in the daemon, on any kind of device."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from kvd_client.errors import TransferFailed

from .rectangles import Descriptors, Direction


class Mapping(ABC):
    device = "host"
    method: str  # The copy method, as the status shows it.
    needs_fence = False
    cancelled = False
    layer_offsets: Sequence[int] = ()  # Where each layer starts, if each has its own allocation.

    @abstractmethod
    def copy(
        self, direction: Direction, descriptors: Descriptors, fence: bytes | None, urgent: bool
    ) -> asyncio.Future[None]:
        """Start a copy. The future succeeds or fails only once the copy has stopped.

        Stores finish in the order in which their fences were seen to fire, `urgent` ones first.
        """

    @abstractmethod
    async def close(self) -> None:
        """Close the memory. Call this only after every copy has finished."""

    def cancel(self) -> None:
        """Make every copy fail at its next batch."""
        self.cancelled = True

    def hold_device(self) -> Callable[[], None]:
        """Keep the device ready for copies after `close`, until the returned function is called."""
        return lambda: None

    def check(self) -> None:
        """Raise TransferFailed if the mapping has been cancelled."""
        if self.cancelled:
            raise TransferFailed("the memory was detached during the copy")
