"""A worker's view of the weights in its memory."""

from typing import Any

from ..pytorch import checksums
from ..pytorch.checksums import Checksum
from . import compat
from .compat import engine
from .log import log
from .metadata import WeightsState


class LoadedWeights:
    def __init__(self, worker: Any) -> None:
        """`worker` is vLLM's, or None where there is no model to look at."""
        self.was_written = False  # since the last `examine`
        self._models = compat.models_of(worker)
        self._at_start = self._checksum()
        self._latest = self._at_start
        self._has_started = False
        self._changes = 0
        for model in self._models.values():
            engine.after_load_weights(model, self._note_write)
        if worker:
            engine.after_warm_up(worker, self._note_warm_up)

    @property
    def model(self) -> Any:
        return self._models.get("model")

    def examine(self) -> WeightsState:
        checksum = self._checksum()
        if checksum.local != self._latest.local:
            self._changes += 1
        state = WeightsState(
            checksum, checksum.local == self._at_start.local, self._changes, self.was_written
        )
        self._latest = checksum
        self._has_started = True
        self.was_written = False
        return state

    def _note_write(self) -> None:
        self.was_written = True

    def _note_warm_up(self) -> None:
        """Some kernels repack their weights when they first run."""
        if not self._has_started:
            self._at_start = self._checksum()
            self._latest = self._at_start
            self._has_started = True

    def _checksum(self) -> Checksum:
        if not self._models:
            return Checksum()
        try:
            return checksums.checksum_of(self._models)
        except Exception as error:  # noqa: BLE001  # no kind of tensor may take the engine down
            log.warning(
                "kvd cannot read this worker's weights, so it takes any RPC for an update: %r",
                error,
            )
            return Checksum()
