"""Holds a step's stores back until vLLM has accepted the step's output.

With fault-tolerant expert parallelism, a forward pass that has lost a peer runs to its end with
wrong KV. vLLM finds out only when it reads the output, and then recovers without applying it.
"""

from collections import deque
from typing import Any

from ..engine.holds import Holds
from .metadata import Store


class UnconfirmedStores:
    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self._steps: deque[tuple[Any, list[Store]]] = deque()

    def hold_back(self, step: Any, stores: list[Store]) -> None:
        self._steps.append((step, stores))

    def confirm(self, succeeded: Any) -> list[Store]:
        """Returns the step's stores. Outputs come in order, so the steps before it have failed."""
        if not any(step is succeeded for step, _ in self._steps):
            return []  # vLLM's recovery has made this step up, to pass on finished copies.
        while True:
            step, stores = self._steps.popleft()
            if step is succeeded:
                return stores
            for store in stores:
                self._holds.give_back(store.job.number)
