"""An engine's memory as the daemon has it, on any device."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from kvd_client.errors import TransferFailed

from .rectangles import Descriptors, Direction


class Mapping(ABC):
    device = "host"
    method: str  # how it is copied
    needs_fence = False
    cancelled = False

    @abstractmethod
    def copy(
        self, direction: Direction, descriptors: Descriptors, fence: bytes | None, urgent: bool
    ) -> asyncio.Future[None]:
        """The future is done, well or badly, only when the copy has ended.

        Stores end in the order in which their fences were seen to fire, `urgent` ones first.
        """

    @abstractmethod
    async def close(self) -> None:
        """Only when every copy has ended."""

    def cancel(self) -> None:
        """Fails every copy at its next batch."""
        self.cancelled = True

    def hold_device(self) -> Callable[[], None]:
        """Keeps the device ready for copies after `close`, until the result is called."""
        return lambda: None

    def check(self) -> None:
        if self.cancelled:
            raise TransferFailed("the memory was detached during the copy")
