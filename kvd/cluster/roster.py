"""Who the peers are: the addresses behind `--peer`, and the directory's members."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from ..node import Node
from ..units import Address
from .addresses import is_literal, resolve
from .alarm import Alarm
from .peer import Peer

_BETWEEN_RESOLVES = 0.5  # when newcomers keep calling
log = logging.getLogger(__name__)


class Roster:
    """A peer that is no longer named stays connected for `grace_time`, since it may still have tickets to serve.

    With a directory it stays for as long as it is connected: the directory may only have been wiped.
    """

    def __init__(self, node: Node, own_host: str, call: Callable[[Address], Peer]) -> None:
        self.peers: dict[Address, Peer] = {}
        self.up: dict[
            int, Peer
        ] = {}  # by boot id: one a daemon, however many of its addresses are listed
        self.resolving = True  # for the first time
        self._node = node
        self._own_host = own_host
        self._call = call
        self._named: dict[Address, list[Address]] = {}
        self._unresolved: dict[Address, str] = {}
        self._listed: set[Address] = set()
        self._wanted: set[Address] = set()
        self._leaving: dict[Address, asyncio.TimerHandle] = {}
        self._boots: dict[Peer, int] = {}  # of those that are up
        self._alarm = Alarm()
        self._task = asyncio.create_task(self._follow_names())

    def refresh(self) -> None:
        self._alarm.set()

    def set_listed(self, addresses: Iterable[Address]) -> None:
        self._listed = set(addresses)
        self._reconcile()

    def changed(self, peer: Peer) -> None:
        if self.peers.get(peer.address) is not peer:  # a pull has outlived it
            return
        if peer.address not in self._wanted and not peer.worker:
            self._remove(peer.address)
        elif peer.state == "up" and peer.address not in self._leaving:
            self._boots[peer] = peer.boot
            self.up.setdefault(peer.boot, peer)
        else:
            self._stop_asking(peer)
        self._node.announce()

    def describe(self) -> list[dict[str, Any]]:
        known = [
            (
                address,
                "leaving" if address in self._leaving else peer.state,
                peer.detail,
                peer.transport,
            )
            for address, peer in self.peers.items()
        ]
        unknown = [
            (name, "down", f"its name does not resolve ({why})", "")
            for name, why in self._unresolved.items()
        ]
        return [
            {"address": str(address), "state": state, "detail": detail, "transport": transport}
            for address, state, detail, transport in known + unknown
        ]

    def close(self) -> None:
        self._task.cancel()
        for each in self._leaving.values():
            each.cancel()
        for peer in self.peers.values():
            peer.close()

    async def _follow_names(self) -> None:
        while True:
            entries = self._node.settings.peer
            self._named = {
                each: [each] if is_literal(each) else self._named.get(each, []) for each in entries
            }
            self._unresolved = {
                name: why for name, why in self._unresolved.items() if name in entries
            }
            self._reconcile()
            names = [each for each in entries if not is_literal(each)]
            await asyncio.gather(*map(self._resolve, names))
            self.resolving = False
            self._node.announce()
            await asyncio.sleep(_BETWEEN_RESOLVES * bool(names))
            await self._alarm.sleep(self._node.settings.peer_refresh if names else None)

    async def _resolve(self, name: Address) -> None:
        """A name that stops resolving keeps its addresses: DNS may be what is down."""
        try:
            self._named[name] = await resolve(name, self._own_host)
        except OSError as error:
            if name not in self._unresolved:
                log.warning("peer %s: its name does not resolve (%s)", name, error)
            self._unresolved[name] = str(error)
        else:
            self._unresolved.pop(name, None)
            self._reconcile()

    def _reconcile(self) -> None:
        wanted = dict.fromkeys(chain(*self._named.values(), self._listed))
        self._wanted, settings = set(wanted), self._node.settings
        for address in wanted:
            if address not in self.peers:
                self.peers[address] = self._call(address)
            elif timer := self._leaving.pop(address, None):
                timer.cancel()
                self.changed(self.peers[address])
        for address in self.peers.keys() - self._wanted - self._leaving.keys():
            if not settings.directory:
                loop = asyncio.get_running_loop()
                self._leaving[address] = loop.call_later(settings.grace_time, self._remove, address)
            self.changed(self.peers[address])

    def _remove(self, address: Address) -> None:
        if timer := self._leaving.pop(address, None):
            timer.cancel()
        self._stop_asking(peer := self.peers.pop(address))
        peer.close()
        log.info("peer %s: left", address)

    def _stop_asking(self, peer: Peer) -> None:
        if (boot := self._boots.pop(peer, None)) and self.up[boot] is peer:
            del self.up[boot]
            self.up.update((its, twin) for twin, its in self._boots.items() if its == boot)
