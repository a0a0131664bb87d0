"""Counts the tokens that loads have spared the engines.

Only an engine's scheduler knows that every rank has loaded in time, so a shim reports its loads.
For any other client, the daemon counts each part of a hit once, when the first rank has loaded it.
"""

from collections.abc import Callable
from functools import partial

from kvd.cache.entries import Run
from kvd.manager.leases import HitLease
from kvd.metrics.counters import TIERS, Counters
from kvd_client import wire

from .session import Session


class Savings:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters

    def count_reported(self, report: wire.Loaded) -> None:
        for tier in TIERS:
            self._counters.add("loaded_tokens", report.tokens.get(tier, 0), tier, report.namespace)

    def expect(self, lease: HitLease, run: Run, blocks: range) -> Callable[[], None] | None:
        """Return what to call if these blocks are loaded, or None if it does not count."""
        engine = lease.owner.description if isinstance(lease.owner, Session) else None
        if engine and engine.reports_loads:
            return None
        # Every cache group has the same tokens, but a sliding window has only the last of them.
        if run.namespace != max(lease.runs, key=_tokens_in).namespace:
            return None
        size = run.namespace.block_tokens
        tokens = range(blocks.start * size, blocks.stop * size)
        return partial(self._count, lease, run.namespace.name, tokens)

    def _count(self, lease: HitLease, namespace: str, tokens: range) -> None:
        """The nearest tier has the start of the hit."""
        if tokens in lease.counted_loads:
            return
        lease.counted_loads.add(tokens)
        start = 0
        for tier in TIERS:
            end = start + lease.tokens_by_tier.get(tier, 0)
            overlap = range(max(start, tokens.start), min(end, tokens.stop))
            self._counters.add("loaded_tokens", len(overlap), tier, namespace)
            start = end


def _tokens_in(run: Run) -> int:
    return len(run.entries) * run.namespace.block_tokens
