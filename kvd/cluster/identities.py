"""Explains why two engines that serve the same model cannot share KV blocks.

An engine's namespace is a digest of its identity: the fields that affect its KV. If two engines
have the same label or the same weights but different namespaces, that is probably a mistake in
their configuration. This module finds such pairs and names the fields that differ. It only feeds
the log and the status, and has no effect on what hits.
"""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from kvd_client.wire import Identity

MOST = 64  # The maximum number of engines to remember for one node.
_MAX_SEEN_NAMESPACES = 4096

log = logging.getLogger(__name__)


class Engine(Struct, frozen=True):
    label: str
    namespace: str
    identity: Identity


class _PeerEngines(NamedTuple):
    boot: int
    engines: list[Engine]


class _OtherEngine(NamedTuple):
    engine: Engine
    description: str  # What a message calls it, such as "an earlier engine".


class Identities:
    def __init__(self) -> None:
        self.attached: list[Engine] = []
        self.changed: Callable[[], None] = lambda: None
        # Engines that have detached but still have entries in the cache, by namespace.
        self._earlier: dict[str, Engine] = {}
        # For each attached engine's namespace, the earlier ones that had gone when it came.
        self._predecessors: dict[str, set[str]] = {}
        self._by_peer_address: dict[str, _PeerEngines] = {}
        self._seen_peer_namespaces: set[str] = set()
        self._logged: set[str] = set()

    def set_attached(self, engines: Collection[Engine], cached: Collection[str]) -> None:
        """Record the engines that are attached now. `cached` are the namespaces with entries."""
        before = self.attached
        # Engines that stay attached keep their order, so that the same set gives the same list.
        current = {
            engine.namespace: engine
            for engine in (*before, *engines)
            if engine.identity and engine in engines
        }
        known = self._earlier | {engine.namespace: engine for engine in before}
        detached = [
            engine
            for namespace, engine in known.items()
            if namespace in cached and namespace not in current
        ]
        self._earlier = {engine.namespace: engine for engine in detached[-MOST:]}
        self.attached = list(current.values())[:MOST]
        self._predecessors = {
            namespace: self._predecessors.get(namespace, set(self._earlier))
            for namespace in current
        }
        if self.attached != before:
            self._log_new_conflicts()
            self.changed()

    def set_remote(self, address: str, boot: int, engines: list[Engine]) -> None:
        """Record the engines that are attached to a peer."""
        self._by_peer_address[address] = _PeerEngines(boot, engines)
        # In a fleet most peers run the same engines, so most need no search for conflicts.
        unseen = {engine.namespace for engine in engines} - self._seen_peer_namespaces
        if not unseen:
            return
        if len(self._seen_peer_namespaces) >= _MAX_SEEN_NAMESPACES:
            self._seen_peer_namespaces.clear()
        self._seen_peer_namespaces |= unseen
        self._log_new_conflicts()

    def forget_peer(self, boot: int) -> None:
        self._by_peer_address = {
            address: peer for address, peer in self._by_peer_address.items() if peer.boot != boot
        }

    def conflicts(self) -> list[str]:
        """A message for each pair of an attached engine and a running one it cannot share with."""
        others: dict[tuple[str, str], _OtherEngine] = {}

        def add_other(engine: Engine, description: str) -> None:
            others[engine.namespace, engine.label] = _OtherEngine(engine, description)

        for address, peer in self._by_peer_address.items():
            for engine in peer.engines:
                add_other(engine, f"an engine on {address}")
        messages: list[str] = []
        for ours in self.attached:
            messages += _mismatches(ours, others.values())
            # Adding it only now reports each pair of local engines once.
            add_other(ours, "another engine here")
        return messages

    def cold_starts(self, cached: Collection[str]) -> list[str]:
        """A message for each attached engine that cannot use what its predecessor has left."""
        messages: list[str] = []
        for ours in self.attached:
            predecessors = [
                _OtherEngine(engine, "an earlier engine")
                for namespace, engine in self._earlier.items()
                if namespace in cached and namespace in self._predecessors[ours.namespace]
            ]
            messages += _mismatches(ours, predecessors)
        return messages

    def _log_new_conflicts(self) -> None:
        messages = {*self.conflicts(), *self.cold_starts(self._earlier)}
        for message in messages - self._logged:
            log.warning("%s", message)
        self._logged = messages


def _mismatches(ours: Engine, others: Iterable[_OtherEngine]) -> Iterator[str]:
    for theirs, description in others:
        if _is_same_model(ours, theirs) and ours.namespace != theirs.namespace:
            fields = "; ".join(_differences(ours.identity, theirs.identity))
            name = f"{ours.label} ({ours.namespace[:16]})"
            yield f"{name} shares nothing with {description}: {fields}"


def _is_same_model(ours: Engine, theirs: Engine) -> bool:
    """Engines of different kinds, such as vLLM and SGLang, are not expected to share."""
    if ours.identity.get("engine") != theirs.identity.get("engine"):
        return False
    if ours.label == theirs.label:
        return True
    # The defaults differ, so that two engines that both leave out their weights do not match.
    return ours.identity.get("weights", 0) == theirs.identity.get("weights")


def _differences(ours: Identity, theirs: Identity) -> Iterator[str]:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            yield f"{name} is {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')}"
