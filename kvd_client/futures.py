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
        if pump := self._pump:
            pump(self._ended, math.inf if timeout is None else time.monotonic() + timeout)
        return self._ended()

    def exception(self, timeout: float | None = None) -> KvdError | None:
        if not self.wait(timeout):
            raise Timeout(
                f"kvd did not answer within {timeout:g} s; `kvd status` shows whether it is running"
            )
        return self._error

    def result(self, timeout: float | None = None) -> T:
        if error := self.exception(timeout):
            raise copy(error)
        return self._value

    def _ended(self) -> bool:
        return self._pump is None

    def _resolve(self, body: object, boot: int) -> None:
        self._value = self._convert(body, boot)
        self._pump = None

    def _fail(self, error: KvdError) -> None:
        self._error = copy(
            error
        )  # a traceback kept here would keep the callers' frames, and their buffers
        self._pump = None


def ignore(_body: object, _boot: int) -> None:
    pass
