"""Who the peers are: the addresses behind `--peer`, and the directory's members.

A peer that is no longer named stays connected for `grace_time`, since it may still have tickets to
serve. With a directory it stays for as long as it is connected, since the directory may only have
been wiped.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from itertools import chain

from kvd.config.live import LiveSettings
from kvd.config.units import Address, parse_address
from kvd.metrics.status import PeerStatus
from kvd.rpc.tasks import spawn
from kvd.rpc.waiting import Alarm
from kvd.transport.addresses import is_literal, resolve

from .peer import Peer, PeerState

_BETWEEN_RESOLVES = 0.5  # when newcomers keep calling
log = logging.getLogger(__name__)


class Membership:
    def __init__(
        self, settings: LiveSettings, own_host: str, dial: Callable[[Address], Peer]
    ) -> None:
        self.peers: dict[Address, Peer] = {}
        self.up: dict[int, Peer] = {}  # by boot id, so a daemon with two addresses is asked once
        self.has_resolved = False
        self._settings = settings
        self._own_host = own_host
        self._dial = dial
        self._named: dict[Address, list[Address]] = {}
        self._unresolved: dict[Address, str] = {}  # with the reason
        self._listed: set[Address] = set()
        self._wanted: set[Address] = set()
        self._leaving: dict[Address, asyncio.TimerHandle] = {}
        self._boots: dict[Peer, int] = {}  # of the peers that are up
        self._alarm = Alarm()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = spawn("resolving peers", self._follow_names())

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
        elif peer.state is PeerState.UP and peer.address not in self._leaving:
            self._boots[peer] = peer.boot
            self.up.setdefault(peer.boot, peer)
        else:
            self._stop_asking(peer)

    def named(self, name: str) -> Peer | None:
        """The one peer with this address, or this name in `--peer`. Nothing is resolved for it."""
        try:
            address = parse_address(name)
        except ValueError:
            return None
        addresses = self._named.get(address, [address])
        return self.peers.get(addresses[0]) if len(addresses) == 1 else None

    def describe(self) -> list[PeerStatus]:
        known = [
            PeerStatus(
                address=str(address),
                state="leaving" if address in self._leaving else peer.state.value,
                detail=peer.detail,
                transport=peer.transport,
            )
            for address, peer in self.peers.items()
        ]
        unknown = [
            PeerStatus(
                address=str(name),
                state=PeerState.DOWN.value,
                detail=f"its name does not resolve ({why})",
                transport="",
            )
            for name, why in self._unresolved.items()
        ]
        return known + unknown

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        for timer in self._leaving.values():
            timer.cancel()
        for peer in self.peers.values():
            peer.close()

    async def _follow_names(self) -> None:
        while True:
            configured = self._settings.current.peer
            self._named = {
                address: [address] if is_literal(address) else self._named.get(address, [])
                for address in configured
            }
            self._unresolved = {
                name: why for name, why in self._unresolved.items() if name in configured
            }
            self._reconcile()
            names = [address for address in configured if not is_literal(address)]
            await asyncio.gather(*map(self._resolve, names))
            self.has_resolved = True
            if names:
                await asyncio.sleep(_BETWEEN_RESOLVES)
            await self._alarm.sleep(self._settings.current.peer_refresh if names else None)

    async def _resolve(self, name: Address) -> None:
        """A name that stops resolving keeps its addresses, since DNS may be what is down."""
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
        settings = self._settings.current
        in_order = dict.fromkeys(chain(*self._named.values(), self._listed))
        self._wanted = set(in_order)
        for address in in_order:
            if address not in self.peers:
                self.peers[address] = self._dial(address)
            elif address in self._leaving:
                self._leaving.pop(address).cancel()
                self.changed(self.peers[address])
        for address in self.peers.keys() - self._wanted - self._leaving.keys():
            if not settings.directory:
                loop = asyncio.get_running_loop()
                self._leaving[address] = loop.call_later(settings.grace_time, self._remove, address)
            self.changed(self.peers[address])

    def _remove(self, address: Address) -> None:
        if address in self._leaving:
            self._leaving.pop(address).cancel()
        peer = self.peers.pop(address)
        self._stop_asking(peer)
        peer.close()
        log.info("peer %s: left", address)

    def _stop_asking(self, peer: Peer) -> None:
        """Another address of the same daemon takes its place, if one is up."""
        boot = self._boots.pop(peer, None)
        if boot and self.up[boot] is peer:
            del self.up[boot]
            for twin, its_boot in self._boots.items():
                if its_boot == boot:
                    self.up[boot] = twin
