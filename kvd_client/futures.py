"""Futures that need no thread: whoever waits reads the replies."""

import math
import time
from collections.abc import Callable
from copy import copy
from typing import Any, Generic, TypeVar

from .errors import KvdError, Timeout

T = TypeVar("T")

Pump = Callable[[Callable[[], bool], float], None]
"""Reads replies until the condition holds or the monotonic clock reaches the deadline."""


class Future(Generic[T]):
    def __init__(self, convert: Callable[[Any, int], T]) -> None:
        self._convert = convert  # from the reply's body and boot id
        self._pump: Pump | None = None  # set exactly while the reply is awaited
        self._error: KvdError | None = None
        self._value: T

    def done(self) -> bool:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the request has ended, well or badly, within `timeout` seconds."""
        pump = self._pump  # Another thread may deliver the reply, and clear the attribute.
        if pump:
            deadline = math.inf if timeout is None else time.monotonic() + timeout
            pump(self._ended, deadline)
        return self._ended()

    def exception(self, timeout: float | None = None) -> KvdError | None:
        if not self.wait(timeout):
            raise Timeout(
                f"kvd did not answer within {timeout:g} s; `kvd status` shows whether it is running"
            )
        return self._error

    def result(self, timeout: float | None = None) -> T:
        error = self.exception(timeout)
        if error:
            raise copy(error)
        return self._value

    def _ended(self) -> bool:
        return self._pump is None

    def _resolve(self, body: object, boot: int) -> None:
        self._value = self._convert(body, boot)
        self._pump = None

    def _fail(self, error: KvdError) -> None:
        # The copy has no traceback, which would keep the callers' frames and their buffers alive.
        self._error = copy(error)
        self._pump = None


def ignore(_body: object, _boot: int) -> None:
    pass
