"""This daemon as a member of its cluster."""

import asyncio
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kvd_client.errors import BadRequest
from kvd_client.wire import Done, Ping, Report, Want

from ..answers import Answer
from ..node import Node
from ..units import Address, parse_address
from . import messages
from .addresses import own_addresses, resolve
from .directory import Directory
from .gauge import Gauge
from .holder import Holder
from .listener import Listener
from .peer import Caller, Peer
from .pull import Pull
from .redemption import redeem
from .roster import Roster
from .search import Search
from .secret import Secret
from .store import Store
from .tuning import rdma_devices, tune
from .ucx import Ucx

_FIRST_CONTACT = 1.0
log = logging.getLogger(__name__)


class Member:
    roster: Roster  # from `join` on

    def __init__(self, node: Node, listen: Address, host: str, secrets: list[Secret]) -> None:
        settings = node.settings
        self.directory: Directory | None = None
        self._node = node
        self._pulling = 0
        self._store = Store(settings, settings.directory, node.boot) if settings.directory else None
        self._listener = Listener(node, listen, self._handle)
        self.address = Address(host, self._listener.address.port)
        tuning = tune(host)
        self._ucx = Ucx(settings.peer_timeout, require_rdma=settings.require_rdma)
        if settings.require_rdma and not rdma_devices():
            log.error(
                "require_rdma is set, but UCX has no RDMA device, so no peer will be used; see `kvd doctor`"
            )
        self._holder = Holder(node, self._ucx, tuning)
        self._gauge = Gauge(node, self._ucx)
        self._caller = Caller(node, self._ucx, tuning, secrets, self._on_change, self._introduce)

    @classmethod
    async def listen(cls, node: Node, address: Address, secrets: list[Secret]) -> "Member":
        return cls(node, *await own_addresses(node.settings, address), secrets)

    @property
    def transfers(self) -> int:
        return self._pulling + self._holder.sending

    @property
    def is_serving(self) -> bool:
        return bool(self._holder.sending or len(self._holder.offers))

    @property
    def quarantined_bytes(self) -> int:
        return self._ucx.quarantined_bytes

    async def join(self) -> None:
        """Gives the peers that are running a moment to answer, so that the first lookup can use them."""
        node, secrets = self._node, self._caller.secrets
        self.roster = Roster(node, self.address.host, lambda address: Peer(self._caller, address))
        if self._store:
            self.directory = Directory(node, self._store, self.roster, self.address, secrets)
        self._listener.open(secrets[0])
        node.identities.changed = self._introduce_to_all
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_CONTACT):
                while self._is_connecting():
                    await node.news()

    def reload(self, secrets: list[Secret], *, new_epoch: bool) -> None:
        """The node has its new settings already."""
        before, self._caller.secrets[:] = self._caller.secrets[0], secrets
        if new_epoch or before != secrets[0]:
            self._listener.open(secrets[0])
        for peer in list(self.roster.peers.values()):
            if new_epoch or peer.secret not in secrets:
                peer.reconnect()
            peer.redial()
        self.roster.refresh()
        if self.directory:
            self.directory.read_members_again()

    async def fetch(
        self, wants: Sequence[Want], still_wanted: Callable[[], bool]
    ) -> tuple[str, str]:
        """Starts pulling what peers can add to the hit. Returns why they may have had more, and the peer chosen."""
        search = Search(self._node, wants)
        peers = (
            await self.directory.whom_to_ask(search.lacking)
            if self.directory
            else self.roster.up.values()
        )
        await search.ask(list(peers))
        pull = search.choose() if still_wanted() else None
        if pull:
            self._start(pull)
        search.decline()
        return search.reason, str(pull.peer.address) if pull else ""

    def connected(self, boot: int) -> Peer | None:
        """A ticket names its holder by boot id, so it can lead only to a member that is connected already."""
        others = (peer for peer in self.roster.peers.values() if peer.boot == boot and peer.worker)
        return self.roster.up.get(boot) or next(others, None)

    async def redeem(
        self, peer: Peer, ticket: str, wants: Sequence[Want], still_wanted: Callable[[], bool]
    ) -> str:
        """Starts pulling what the ticket covers and this pool lacks. Returns why not, or ""."""
        refusal, pulls = await redeem(self._node, peer, ticket, wants, still_wanted)
        for pull in pulls:
            self._start(pull)
        return refusal

    async def measure(self, name: str, nbytes: int) -> Report:
        try:
            addresses = await resolve(parse_address(name), self.address.host)
        except (OSError, ValueError) as error:
            raise BadRequest(f"cannot find {name}: {error}") from None
        peer = next(filter(None, map(self.roster.peers.get, addresses)), None)
        if not (peer and peer.state == "up"):
            state = peer.state if peer else "not a peer of this daemon"
            raise BadRequest(f"{name} is {state}; give a peer that `kvd status` shows as up")
        return Report(await self._gauge.measure(peer, nbytes))

    def describe(self) -> dict[str, Any]:
        return {
            "peers": self.roster.describe(),
            "directory": self.directory and self.directory.describe(),
            "ucx_devices": os.environ.get("UCX_NET_DEVICES", "all"),
            "require_rdma": self._node.settings.require_rdma,
        }

    async def close(self) -> None:
        if self.directory:
            await self.directory.close()
        if hasattr(self, "roster"):
            self.roster.close()
        self._listener.close()
        self._ucx.stop()

    def _is_connecting(self) -> bool:
        parts = [self.directory, *self.roster.peers.values()]
        return self.roster.resolving or any(each and each.state == "connecting" for each in parts)

    def _start(self, pull: Pull) -> None:
        self._pulling += 1
        self._node.spawn(self._run(pull))

    async def _run(self, pull: Pull) -> None:
        await pull.run(self._ucx)
        self._pulling -= 1

    def _on_change(self, peer: Peer) -> None:
        self.roster.changed(peer)

    def _introduce(self, peer: Peer) -> None:
        peer.call(self._engines()).add_done_callback(lambda call: self._meet(call.result()))

    def _introduce_to_all(self) -> None:
        for peer in self.roster.up.values():
            self._introduce(peer)

    def _engines(self) -> messages.Engines:
        return messages.Engines(str(self.address), self._node.boot, self._node.identities.attached)

    def _meet(self, theirs: messages.Reply) -> None:
        if isinstance(theirs, messages.Engines):
            self._node.identities.set_remote(theirs.address, theirs.boot, theirs.engines)

    def _look_for_newcomer(self) -> None:
        for peer in self.roster.peers.values():
            peer.redial()
        self.roster.refresh()
        if self.directory:
            self.directory.refresh()

    def _handle(self, request: messages.Request) -> Answer:
        match request:
            case Ping():
                return Done()
            case messages.Engines():
                self._meet(request)
                return self._engines()
            case messages.Sample():
                return self._gauge.send(request)
            case messages.Hello() if request.boot not in self.roster.up:
                self._look_for_newcomer()
        return self._holder.handle(request)
