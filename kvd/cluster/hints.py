"""The keys under which the directory knows blocks, and which of them a lookup asks about."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from kvd_client.layout import Namespace
from kvd_client.wire import Want

from ..cache.table import Ints
from ..settings import Settings

_EVEN_PROBES = 12
_EARLY_PROBES = (0, 1, 3, 7)  # a peer may have little more than this node
_WINDOW_PROBES = (
    256  # recurrent states are stored at few blocks, so none can stand for its neighbours
)


def sampled(settings: Settings, namespace: Namespace, hashes: Sequence[bytes]) -> tuple[Ints, Ints]:
    """The positions that have hints, and their tags. Every node picks the same, whatever it knows of the prefix."""
    seed = xxh3_64_intdigest(msgpack.encode((settings.cache_epoch, namespace)))
    tags = np.fromiter(map(xxh3_64_intdigest, hashes, repeat(seed)), np.uint64, len(hashes)).view(
        np.int64
    )
    positions = np.flatnonzero(tags % settings.hint_every == 0)
    return positions, tags[positions]


def keys(tags: Ints) -> list[bytes]:
    return [b"kvd:h:" + each for each in tags.astype("<i8").view("V8").tolist()]


def probes(settings: Settings, lacking: Sequence[Want]) -> list[bytes]:
    """Deepest first. A holder of a block has those before it too, so a few tell how far each one reaches."""
    want = min(lacking, key=lambda each: (not each.hashes, each.window > 0))
    _, tags = sampled(settings, want.namespace, want.hashes)
    if want.window or len(tags) <= _EVEN_PROBES:
        return keys(tags[::-1][:_WINDOW_PROBES])
    even = (len(tags) * np.arange(1, _EVEN_PROBES + 1) - 1) // _EVEN_PROBES
    return keys(tags[np.union1d(even, _EARLY_PROBES)[::-1]])
