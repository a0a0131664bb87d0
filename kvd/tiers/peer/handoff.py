"""Presents a ticket to the peer that issued it."""

import asyncio

import numpy as np

from kvd.cluster import messages
from kvd.cluster.peer import Peer
from kvd.config.settings import Settings
from kvd.manager.tickets import binding
from kvd.manager.tier import Offer, Query, Redemption
from kvd.metrics.reasons import HandoffOutcome
from kvd_client.wire import Release

from .offers import Asked, PeerOffer, new_lease
from .pull import Borrowed, Puller

_HOLDERS_REFUSALS = (
    HandoffOutcome.UNKNOWN_TICKET,
    HandoffOutcome.WRONG_PROMPT,
    HandoffOutcome.EVICTED,
    HandoffOutcome.NO_ROOM,
    HandoffOutcome.PAUSED,
)


async def redeem(
    peer: Peer, ticket: str, query: Query, puller: Puller, settings: Settings
) -> Redemption:
    asked = Asked(query)
    lease = new_lease()
    call = peer.call(messages.Redeem(lease, asked.wants, ticket, binding(query.wants)))
    await asyncio.wait([call], timeout=settings.peer_lookup_timeout)
    answer = call.result() if call.done() else None
    if answer is None:
        peer.missed_deadline()
        refusal = HandoffOutcome.PEER_TIMEOUT
    elif not isinstance(answer, messages.Offer) or not peer.worker:
        refusal = HandoffOutcome.UNKNOWN_PEER
    elif [len(holding.offsets) for holding in answer.groups] != list(map(len, asked.blocks)):
        is_known = answer.refusal in _HOLDERS_REFUSALS
        refusal = HandoffOutcome(answer.refusal) if is_known else HandoffOutcome.FAILED
    else:
        offsets = [np.array(holding.offsets, np.int64) for holding in answer.groups]
        loan = Borrowed(peer, lease, asked.blocks, offsets)
        return Redemption(_offers(loan, asked, answer, puller, settings.handoff_timeout))
    peer.call(Release(lease))
    return Redemption(refusal=refusal)


def _offers(
    loan: Borrowed, asked: Asked, answer: messages.Offer, puller: Puller, handoff_timeout: float
) -> list[Offer]:
    """What the holder has already need not wait for what it is still storing."""
    written = []
    unwritten = []
    for holding in answer.groups:
        positions = range(len(holding.offsets))
        cut = len(positions) if holding.unwritten_from is None else holding.unwritten_from
        written.append(positions[:cut])
        unwritten.append(positions[cut:])
    return [
        PeerOffer(puller, loan, asked.masks(written)),
        PeerOffer(puller, loan, asked.masks(unwritten), extra_seconds=handoff_timeout),
    ]
