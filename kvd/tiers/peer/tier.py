"""The other daemons of the cluster as a tier."""

from collections.abc import Awaitable

from kvd.cluster.cluster import Cluster
from kvd.cluster.peer import Peer
from kvd.config.settings import Settings
from kvd.manager.tier import ProbeResult, Query, Redemption, Tier
from kvd.metrics.counters import Counters
from kvd_client.tickets import holder_of
from kvd_client.wire import Decline

from . import handoff
from .pull import Puller
from .search import Search


class PeerTier(Tier):
    name = "peer"

    def __init__(self, cluster: Cluster, settings: Settings, counters: Counters) -> None:
        self._cluster = cluster
        self._settings = settings
        self._puller = Puller(cluster.receiver, cluster.pool, counters)

    @property
    def transfers(self) -> int:
        return self._puller.running

    def probe(self, query: Query) -> ProbeResult | Awaitable[ProbeResult]:
        if not self._cluster.has_peers:
            return ProbeResult()
        return self._search(query)

    def redeem(self, ticket: str, query: Query) -> Awaitable[Redemption] | None:
        peer = self._holder_of(ticket)
        if not peer:
            return None
        return handoff.redeem(peer, ticket, query, self._puller, self._settings)

    def decline_ticket(self, ticket: str) -> None:
        peer = self._holder_of(ticket)
        if peer:
            peer.call(Decline(ticket))

    async def _search(self, query: Query) -> ProbeResult:
        search = Search(query, self._puller, self._settings.peer_lookup_timeout)
        return await search.run(await self._cluster.whom_to_ask(search.asked.wants))

    def _holder_of(self, ticket: str) -> Peer | None:
        boot = holder_of(ticket)
        return self._cluster.connected(boot) if boot else None
