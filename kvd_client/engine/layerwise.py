"""A worker's loads that run beside the forward pass, a slice of the layers at a time.

The engine calls `wait_for` before each layer reads its KV. Not every model and kernel does, so the
worker goes by what it sees.

What must stay true:

- Until one forward pass has waited for every layer, a load ends before its pass begins.
- A load fails if its pass has not waited for every layer, or has given up waiting for one, even if
  the copy ends later in the step. The pass may have read too early.
- When `end_step` returns, each load has ended or is overdue, so this step's reports decide it.
"""

from collections.abc import Sequence
from typing import Any

from ..futures import Future
from ..wire import LayerSlice
from .attachments import Attachments, Shard
from .copies import Copies, wait_for_all
from .jobs import LoadJob, LoadRefusal

_MOST_SLICES = 8  # Each costs a message for every cache group.


class LayerwiseLoads:
    def __init__(self, shards: Sequence[Shard], copies: Copies) -> None:
        """The worker must have all the layers of the model."""
        segments = [segment.layers for shard in shards for segment in shard.segments]
        count = min(_MOST_SLICES, max(map(len, segments), default=1))
        self._has_skipped_layers = False
        self._slices = [LayerSlice(number, count) for number in range(count)]
        self._slice_numbers = {
            layers[row]: layer_slice.number
            for layers in segments
            for layer_slice in self._slices
            for row in layer_slice.among(len(layers))
        }
        self._copies = copies
        self._is_proven = False
        self._waited_for: set[str] = set()  # in this step
        self._jobs: list[LoadJob] = []
        self._futures: list[list[Future[Any]]] = []  # by slice; empty once all have been awaited
        self._deadline = 0.0

    def start(self, loads: Sequence[tuple[LoadJob, Attachments]], *, can_slice: bool) -> None:
        """Call this before each forward pass. Every load's first slice goes before any second."""
        self._waited_for.clear()
        self._jobs = [job for job, _ in loads]
        if not loads:
            return
        is_sliced = can_slice and self._is_proven
        by_job: dict[int, list[Future[Any]]] = {job.number: [] for job in self._jobs}
        for layer_slice in self._slices if is_sliced else [None]:
            self._futures.append([])
            for job, attachments in loads:
                futures = attachments.load(job, layer_slice)
                by_job[job.number] += futures
                self._futures[-1] += futures
        for job in self._jobs:
            self._copies.add_load(job, by_job[job.number])
        self._deadline = max(self._copies.deadline_of(job.number) for job in self._jobs)
        if not is_sliced:
            self._wait_for_rest()

    def wait_for(self, layer: str) -> None:
        """A layer that is not known has no KV of its own, but reads that of an earlier one."""
        self._waited_for.add(layer)
        if self._futures and layer in self._slice_numbers:
            self._wait(self._futures[self._slice_numbers[layer]])

    def end_step(self) -> None:
        """Call this after the forward pass, and before the copies are polled."""
        if self._waited_for >= self._slice_numbers.keys():
            self._is_proven = True
        elif self._jobs:
            self._has_skipped_layers = True
            if self._futures:
                self._spoil(LoadRefusal.SKIPPED_LAYER)
        self._wait_for_rest()
        self._jobs = []

    def take_skipped_layers(self) -> bool:
        """Whether a pass with a load has not waited for some layer, since the last call."""
        has_skipped_layers = self._has_skipped_layers
        self._has_skipped_layers = False
        return has_skipped_layers

    def _wait_for_rest(self) -> None:
        for futures in self._futures:
            self._wait(futures)
        self._futures = []

    def _wait(self, futures: list[Future[Any]]) -> None:
        if not wait_for_all(futures, self._deadline):
            self._spoil(LoadRefusal.LATE_LAYER)

    def _spoil(self, refusal: LoadRefusal) -> None:
        for job in self._jobs:
            self._copies.spoil(job.number, refusal)
