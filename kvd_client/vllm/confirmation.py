"""Holds a step's stores back until vLLM has accepted the step's output.

A forward pass can run to its end with wrong KV: after a layerwise load has failed, or when
fault-tolerant expert parallelism has lost a peer. That shows only in the step's output.
"""

from collections import deque
from typing import Any, NamedTuple

from ..engine.jobs import StoreJob
from ..engine.outbox import Outbox
from ..engine.request import TrackedRequest
from .metadata import JobNote


class PlannedStore(NamedTuple):
    request: TrackedRequest
    job: StoreJob
    note: JobNote


class UnconfirmedStores:
    def __init__(self, outbox: Outbox[JobNote]) -> None:
        self._outbox = outbox
        self._planned: list[PlannedStore] = []  # for the next step
        self._steps: deque[tuple[Any, list[PlannedStore]]] = deque()

    def put(self, request: TrackedRequest, job: StoreJob, note: JobNote) -> None:
        self._planned.append(PlannedStore(request, job, note))

    def end_step(self, step: Any) -> None:
        self._steps.append((step, self._planned))
        self._planned = []

    def confirm(self, succeeded: Any) -> None:
        """Passes the step's stores on. Outputs come in order, so earlier steps have failed."""
        if not any(step is succeeded for step, _ in self._steps):
            return  # It has been discarded, or vLLM's recovery has made it up.
        while True:
            step, stores = self._steps.popleft()
            if step is succeeded:
                break
            self._drop(stores)
        for store in stores:
            self._outbox.put(*store)

    def discard_all(self) -> None:
        self.end_step(None)
        while self._steps:
            _, stores = self._steps.popleft()
            self._drop(stores)

    def _drop(self, stores: list[PlannedStore]) -> None:
        for store in stores:
            self._outbox.drop(store.request, store.job)
