"""Redeems a ticket at the peer that issued it."""

import asyncio
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from kvd_client.wire import Release, Want

from ..cache.core import Run
from ..cache.table import Ints
from ..node import Node
from ..tickets import binding
from . import messages
from .peer import Peer
from .pull import Pull

_REFUSALS = ("unknown_ticket", "wrong_prompt", "evicted", "no_room", "paused")


async def redeem(
    node: Node, peer: Peer, ticket: str, wants: Sequence[Want], still_wanted: Callable[[], bool]
) -> tuple[str, list[Pull]]:
    """Why it failed or "", and the pulls for the caller to run."""
    cache, lease = node.cache, secrets.randbits(63)
    runs = cache.find_handed_off(wants)
    vacant = [cache.vacant(run.entries) for run in runs]
    asked = [run.first + np.flatnonzero(each) for run, each in zip(runs, vacant, strict=True)]
    held = [run.entries[~each] for run, each in zip(runs, vacant, strict=True)]
    for entries in held:
        cache.hold(entries)
    groups = [
        Want(want.namespace, [want.hashes[number] for number in numbers.tolist()])
        for want, numbers in zip(wants, asked, strict=True)
    ]
    call = peer.call(messages.Redeem(lease, groups, ticket, binding(wants)))
    await asyncio.wait([call], timeout=node.settings.peer_lookup_timeout)
    refusal, pulls = "", []
    if not call.done():
        peer.missed_deadline()
        refusal = "peer_timeout"
    elif not isinstance(offer := call.result(), messages.Offer) or not peer.worker:
        refusal = "unknown_peer"
    elif [len(holding.offsets) for holding in offer.groups] != [len(numbers) for numbers in asked]:
        refusal = offer.refusal if offer.refusal in _REFUSALS else "failed"
    elif not cache.can_pin(runs := cache.find_handed_off(wants)):
        refusal = "no_room"
    elif still_wanted():
        pulls = _reserve(
            node, peer, lease, list(zip(wants, runs, asked, offer.groups, strict=True))
        )
    if not pulls:
        peer.call(Release(lease))
    for entries in held:
        cache.release(entries)
    return refusal, pulls


def _reserve(
    node: Node, peer: Peer, lease: int, groups: list[tuple[Want, Run, Ints, messages.Holding]]
) -> list[Pull]:
    """One pull for what the holder has, which need not wait, and one for what it is still storing."""
    now, later = Pull(node, peer, lease), Pull(node, peer, lease)
    later.patience += node.settings.handoff_timeout
    for group, (want, run, asked, holding) in enumerate(groups):
        end = len(want.hashes)
        unwritten = (
            asked[holding.unwritten_from :] if holding.unwritten_from is not None else asked[:0]
        )
        now.reserve(
            group, want, slice(run.first, min(unwritten.tolist(), default=end)), asked, holding
        )
        if len(unwritten):
            later.reserve(group, want, slice(run.first, end), asked, holding)
    now.last = not later.pieces
    for pull in (now, later):
        if not pull.pieces:
            pull.release()
    return [pull for pull in (now, later) if pull.pieces]
