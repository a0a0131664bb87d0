"""How the pool is used at one moment."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from kvd.cache.core import BlockCache

_FACTORS = (0.5, 1, 2, 4, 8)


@dataclass(frozen=True)
class PoolUsage:
    capacity_bytes: int
    used_bytes: int
    pinned_bytes: int
    entries: Counter[str]  # by namespace name
    unsealed: int
    unverified: int
    evictions: int
    hits: int
    hit_rates: dict[float, float]  # estimated, by multiple of the pool's size

    @classmethod
    def of(cls, cache: BlockCache, unsealed: int, hits: int) -> Self:
        entries: Counter[str] = Counter()
        for namespace, count in cache.counts().items():
            entries[namespace.name] += count
        return cls(
            capacity_bytes=cache.slabs.capacity,
            used_bytes=cache.slabs.used,
            pinned_bytes=cache.pinned_bytes,
            entries=entries,
            unsealed=unsealed,
            unverified=len(cache.all_unverified()),
            evictions=cache.evictions,
            hits=hits,
            hit_rates=dict(zip(_FACTORS, cache.hit_rates(_FACTORS) or (), strict=False)),
        )
