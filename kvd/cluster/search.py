"""Asks the peers for what a lookup lacks, and starts a pull from the one that helps most."""

import asyncio
import random
import secrets
from collections.abc import Sequence

import numpy as np

from kvd_client.wire import Release, Want

from ..cache import boundary
from ..cache.table import Ints
from ..node import Node
from . import messages
from .peer import Peer
from .pull import Pull


class Search:
    def __init__(self, node: Node, wants: Sequence[Want]) -> None:
        self.reason = ""  # why peers may have had more to give
        self._node = node
        self._wants = wants
        self._lease = secrets.randbits(63)
        self._asked = [np.flatnonzero(node.cache.missing(entries)) for entries in self._find()]
        self.lacking = [
            Want(want.namespace, [want.hashes[number] for number in asked.tolist()], want.window)
            for want, asked in zip(wants, self._asked, strict=True)
        ]
        self._calls: dict[asyncio.Future[messages.Reply], Peer] = {}
        self._offers: dict[Peer, messages.Offer] = {}

    async def ask(self, peers: list[Peer]) -> None:
        """Until all have answered, an idle one has everything, or the deadline."""
        random.shuffle(peers)  # or the first would serve all that it has
        self._calls = {peer.call(messages.Find(self._lease, self.lacking)): peer for peer in peers}
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._node.settings.peer_lookup_timeout
        while self._calls:
            done, _ = await asyncio.wait(
                self._calls, timeout=deadline - loop.time(), return_when="FIRST_COMPLETED"
            )
            if not done:
                self.reason = "peer_timeout"
                for peer in self._calls.values():
                    peer.missed_deadline()
                return
            for call in done:
                peer, offer = self._calls.pop(call), call.result()
                if isinstance(offer, messages.Offer) and self._is_of_use(offer):
                    self._offers[peer] = offer
                    if self._is_complete(offer) and not offer.busy:
                        return

    def choose(self) -> Pull | None:
        """Reserves slots for the best offer, if any makes the hit longer. The caller runs the pull."""
        found = self._find() if self._offers else []
        reach = {
            peer: self._reach(found, offer)
            for peer, offer in self._offers.items()
            if peer.state == "up"
        }
        if not reach:
            return None
        peer = max(reach, key=lambda each: (reach[each], -self._offers[each].busy, random.random()))
        pull = Pull(self._node, peer, self._lease)
        for group, (want, holding) in enumerate(
            zip(self._wants, self._offers[peer].groups, strict=True)
        ):
            pull.reserve(
                group,
                want,
                boundary.needed(want, reach[peer]),
                self._asked[group][holding.positions],
                holding,
            )
        if pull.short_of_room:
            self.reason = "no_room"
        elif self._is_complete(self._offers[peer]) and reach[peer] < boundary.whole(self._wants):
            self.reason = "pin_limit"
        if not pull.pieces:
            pull.release()
            return None
        del self._offers[peer]
        return pull

    def decline(self) -> None:
        """Releases the offers that were not chosen, and those that may still come."""
        for peer in (*self._offers, *self._calls.values()):
            peer.call(Release(self._lease))

    def _find(self) -> list[Ints]:
        return [self._node.cache.find(want.namespace, want.hashes) for want in self._wants]

    def _is_of_use(self, offer: messages.Offer) -> bool:
        if len(offer.groups) != len(self._asked):
            return False
        return any(holding.positions for holding in offer.groups) and all(
            len(holding.positions) == len(holding.offsets)
            and (np.diff([*holding.positions, len(asked)]) > 0).all()
            for holding, asked in zip(offer.groups, self._asked, strict=True)
        )

    def _is_complete(self, offer: messages.Offer) -> bool:
        return all(
            len(each.positions) == len(asked)
            for each, asked in zip(offer.groups, self._asked, strict=True)
        )

    def _reach(self, found: list[Ints], offer: messages.Offer) -> int:
        cache = self._node.cache
        lacking = [cache.missing(entries) for entries in found]
        for lacks, asked, holding in zip(lacking, self._asked, offer.groups, strict=True):
            lacks[asked[holding.positions]] = False
        return cache.affordable(self._wants, found, lacking)
