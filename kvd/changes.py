"""Which keys have come to or gone from the pool and the disk.

Commits and evictions only note their keys. The reader looks each up as it stands, a batch at a
time, so their order does not matter and a store never waits.
"""

from collections import deque
from collections.abc import Callable, Iterable

from kvd_client.layout import Namespace

from .cache.index import Witness
from .cache.table import Ints
from .node import Node

_BATCH = 512


class Changes(Witness):
    def __init__(
        self, node: Node, wanted: Callable[[Namespace], bool], wake: Callable[[], None]
    ) -> None:
        self.queued: deque[tuple[Namespace, list[bytes]]] = deque()
        self.noted: dict[Namespace, dict[bytes, None]] = {}  # since the queue was last empty
        self._node = node
        self._wanted = wanted
        self._wake = wake

    def __bool__(self) -> bool:
        return bool(self.queued or self.noted)

    def start(self) -> None:
        self._node.cache.witnesses.append(self)
        if self._node.disk:
            self._node.disk.catalog.listeners.append(self._note)

    def stop(self) -> None:
        self._node.cache.witnesses.remove(self)
        if self._node.disk:
            self._node.disk.catalog.listeners.remove(self._note)
        self.queued.clear()
        self.noted.clear()

    def queue_all(self, name: str | None = None) -> None:
        """Everything that is held, or that of one namespace."""
        disk = self._node.disk
        held = [(each, space.entries) for each, space in self._node.cache.spaces.items()]
        for namespace, hashes in [*(disk.catalog.places.items() if disk else ()), *held]:
            if name in (None, namespace.name) and self._wanted(namespace):
                self._queue(namespace, list(hashes))
        self._wake()

    def take(self) -> tuple[Namespace, list[bytes]]:
        if not self.queued:
            for namespace, hashes in self.noted.items():
                self._queue(namespace, list(hashes))
            self.noted.clear()
        return self.queued.popleft()

    def visible(self, entries: Ints) -> None:
        table = self._node.cache.table
        for space in set(spaces := table.space[entries]):  # one, except in a pull
            self._note(space.namespace, table.hash[entries[spaces == space]].tolist())

    dropping = visible

    def _note(self, namespace: Namespace, hashes: Iterable[bytes]) -> None:
        if self._wanted(namespace) and (keys := dict.fromkeys(hashes)):
            self.noted.setdefault(namespace, {}).update(keys)
            self._wake()

    def _queue(self, namespace: Namespace, hashes: list[bytes]) -> None:
        self.queued.extend(
            (namespace, hashes[start : start + _BATCH]) for start in range(0, len(hashes), _BATCH)
        )
