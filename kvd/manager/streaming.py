"""Moves a hand-off's finished blocks to its decoder's node while the prefill is still running.

The prefiller's daemon only *announces* how far it has got. The decoder's daemon then fetches what
it lacks, as it would for a lookup, and leaves it in its pool as ordinary entries. The hand-off does
not depend on any of this: redeeming the ticket pulls whatever is missing by then.

A group with a window hands over only its last blocks, so it has nothing to send early.
"""

import asyncio
from collections.abc import Awaitable, Sequence

import numpy as np

from kvd.cache.core import BlockCache
from kvd.cache.entries import Ints, State
from kvd_client.wire import Want

from .arrivals import Arrivals
from .fetch import Choice, Fetcher
from .leases import Ticket
from .purges import Purges
from .tier import Announce, ProbeResult, Query, Tier


class Streaming:
    def __init__(
        self, cache: BlockCache, arrivals: Arrivals, fetcher: Fetcher, purges: Purges
    ) -> None:
        self._cache = cache
        self._arrivals = arrivals
        self._fetcher = fetcher
        self._purges = purges

    async def announce(self, ticket: Ticket, wants: Sequence[Want], announce: Announce) -> None:
        """Follow the ticket's stores for as long as it pins its blocks.

        One announcement is under way at a time, so a slow decoder gets fewer and longer ones.
        """
        groups = [group for group, want in enumerate(wants) if not want.window]
        announced = dict.fromkeys(groups, 0)
        while ticket.pins:
            entries = {group: ticket.runs[group].entries for group in groups}
            finished = {group: self._count_finished(entries[group]) for group in groups}
            grown = [
                Want(wants[group].namespace, wants[group].hashes[:count])
                for group, count in finished.items()
                if count > announced[group]
            ]
            awaited = [
                entries[group].item(count)
                for group, count in finished.items()
                if count < len(entries[group])
            ]
            if grown:
                announced = finished
                await announce(grown)
            elif awaited and (self._cache.states(np.array(awaited)) != State.DROPPED).all():
                await asyncio.shield(self._arrivals.of(awaited[0]))
            else:
                return

    async def fetch(self, want: Want, holder: int, tiers: Sequence[Tier]) -> None:
        """Start fetching a prefix that the daemon with this boot id has announced."""
        query = self._query(want)
        if query.reach() >= query.most_tokens:
            return
        for tier in tiers:
            pending = tier.probe_holder(holder, query)
            if pending:
                await self._take_offer(tier, pending, want)
                return

    async def _take_offer(self, tier: Tier, pending: Awaitable[ProbeResult], want: Want) -> None:
        offer = (await pending).offer
        if not offer:
            return
        query = self._query(want)  # The pool may have changed meanwhile.
        tokens = min(query.reach(offer.blocks()), query.most_tokens)
        if self._purges.cover([want]):
            offer.decline()
        else:
            needed = np.arange(tokens // want.namespace.block_tokens)
            self._fetcher.start([want], [needed], [Choice.of(tier, offer)])

    def _query(self, want: Want) -> Query:
        entries = self._cache.find(want.namespace, want.hashes)
        lacking = self._cache.missing(entries)
        most_tokens = self._cache.affordable([want], [entries], [np.zeros_like(lacking)])
        return Query([want], [lacking], most_tokens)

    def _count_finished(self, entries: Ints) -> int:
        return int(np.logical_and.accumulate(self._cache.ready(entries)).sum())
