"""Tells why two engines of one model cannot share: the fields in which their namespaces differ."""

import logging
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct

from kvd_client.wire import Identity

MOST = 64  # engines remembered of one node
_MOST_MET = 4096
log = logging.getLogger(__name__)


class Engine(Struct, frozen=True):
    label: str
    namespace: str
    identity: Identity


class Identities:
    def __init__(self) -> None:
        self.attached: list[Engine] = []
        self.changed: Callable[[], None] = lambda: None
        self._earlier: dict[str, Engine] = {}  # gone, but their entries are still here
        self._remote: dict[str, tuple[int, list[Engine]]] = {}  # by address, with its boot id
        self._logged: set[str] = set()
        self._met: set[str] = set()  # namespaces of peers

    def set_attached(self, engines: Collection[Engine], cached: Collection[str]) -> None:
        """`cached` are the namespaces that have entries."""
        known = self._earlier | {each.namespace: each for each in self.attached}
        in_order = [
            each for each in (*self.attached, *engines) if each.identity and each in engines
        ]
        now = {each.namespace: each for each in in_order}
        self._earlier = dict(
            [item for item in known.items() if item[0] in cached and item[0] not in now][-MOST:]
        )
        before, self.attached = self.attached, list(now.values())[:MOST]
        if self.attached != before:
            self._log_new()
            self.changed()

    def set_remote(self, address: str, boot: int, engines: list[Engine]) -> None:
        self._remote[address] = boot, engines
        if (
            new := {each.namespace for each in engines} - self._met
        ):  # in a fleet, most bring nothing new
            self._met = new | (self._met if len(self._met) < _MOST_MET else set())
            self._log_new()

    def forget_peer(self, boot: int) -> None:
        self._remote = {address: each for address, each in self._remote.items() if each[0] != boot}

    def conflicts(self) -> list[str]:
        places = {
            (each.namespace, each.label): (each, "an earlier engine")
            for each in self._earlier.values()
        }
        for address, (_, engines) in self._remote.items():
            places |= {
                (each.namespace, each.label): (each, f"an engine on {address}") for each in engines
            }
        lines = []
        for ours in self.attached:
            for theirs, place in places.values():
                one_model = ours.label == theirs.label or ours.identity.get(
                    "weights", 0
                ) == theirs.identity.get("weights")
                if one_model and ours.namespace != theirs.namespace:
                    fields = "; ".join(_differences(ours.identity, theirs.identity))
                    lines.append(
                        f"{ours.label} ({ours.namespace[:16]}) shares nothing with {place}: {fields}"
                    )
            places[ours.namespace, ours.label] = ours, "another engine here"
        return lines

    def _log_new(self) -> None:
        lines = set(self.conflicts())
        for line in lines - self._logged:
            log.warning("%s", line)
        self._logged = lines


def _differences(ours: Identity, theirs: Identity) -> Iterator[str]:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            yield f"{name} is {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')}"
