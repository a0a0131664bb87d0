"""Blocks that a peer has pinned for this daemon, as offers to the cache manager."""

import secrets
from collections.abc import Awaitable, Sequence

import numpy as np

from kvd.cache import boundary
from kvd.cache.entries import Mask
from kvd.manager.tier import Delivery, Offer, Query
from kvd_client.wire import Release, Want

from .pull import Borrowed, Puller


def new_lease() -> int:
    return secrets.randbits(63)


class Asked:
    """The blocks of a query that are lacking. Peers hear of these alone, and count within them."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self.blocks = [np.flatnonzero(lacks) for lacks in query.lacking]
        self.wants = [
            Want(want.namespace, [want.hashes[block] for block in blocks.tolist()], want.window)
            for want, blocks in zip(query.wants, self.blocks, strict=True)
        ]

    def up_to(self, tokens: int) -> list[Want]:
        """`wants` without the blocks beyond a hit of `tokens`. The positions stay the same."""
        cut = []
        for whole, want, blocks in zip(self._query.wants, self.wants, self.blocks, strict=True):
            count = np.searchsorted(blocks, boundary.needed(whole, tokens).stop)
            cut.append(Want(want.namespace, want.hashes[:count], want.window))
        return cut

    def masks(self, positions: Sequence[Sequence[int]]) -> list[Mask]:
        """Turn each group's positions in `wants` into a mask over the blocks of the query."""
        masks = [np.zeros_like(lacks) for lacks in self._query.lacking]
        for mask, blocks, its_positions in zip(masks, self.blocks, positions, strict=True):
            mask[blocks[np.array(its_positions, np.int64)]] = True
        return masks


class PeerOffer(Offer):
    def __init__(
        self, puller: Puller, loan: Borrowed, blocks: list[Mask], extra_seconds: float = 0.0
    ) -> None:
        """`extra_seconds` is how long the peer may have to wait for these blocks itself."""
        self.source = str(loan.peer.address)
        self._puller = puller
        self._loan = loan
        self._blocks = blocks
        self._extra_seconds = extra_seconds
        loan.open_offers += 1

    def blocks(self) -> list[Mask]:
        return self._blocks

    def read(self, delivery: Delivery) -> Awaitable[None]:
        loan = self._loan
        loan.open_offers -= 1
        return self._puller.pull(
            loan, delivery, is_last=not loan.open_offers, extra_seconds=self._extra_seconds
        )

    def decline(self) -> None:
        loan = self._loan
        loan.open_offers -= 1
        if not loan.open_offers:
            loan.peer.call(Release(loan.lease))
