"""Names blocks in the directory, and chooses which of them a lookup asks about.

A hint says that a daemon holds a block. Its key contains the block's tag, a 64-bit hash of the
cache epoch, the namespace and the block hash. Only blocks whose tag is a multiple of `hint_every`
get a hint. That choice must depend on the block alone, so that every node picks the same blocks
however much of the prefix it has.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from msgspec import msgpack
from xxhash import xxh3_64_intdigest

from kvd.cache.entries import Ints
from kvd.config.settings import Settings
from kvd_client.layout import Namespace
from kvd_client.wire import AnyHashes, Want

_KEY_PREFIX = b"kvd:h:"

# The number of probes that are spread evenly over the missing blocks.
_EVEN_PROBES = 12
# These are probed as well, because a peer may have only a few blocks more than this node.
_EARLY_PROBES = (0, 1, 3, 7)
# Recurrent states are stored at few blocks, so a probe says nothing about its neighbours. In a
# group with a window, every block is probed up to this limit.
_MAX_WINDOW_PROBES = 256


class Sample(NamedTuple):
    """The blocks that get hints."""

    positions: Ints  # Indices into the hashes that were sampled.
    tags: Ints


def sampled(settings: Settings, namespace: Namespace, hashes: AnyHashes) -> Sample:
    seed = xxh3_64_intdigest(msgpack.encode((settings.cache_epoch, namespace)))
    digests = map(xxh3_64_intdigest, hashes, repeat(seed))
    tags = np.fromiter(digests, np.uint64, len(hashes)).view(np.int64)
    positions = np.flatnonzero(tags % settings.hint_every == 0)
    return Sample(positions, tags[positions])


def keys(tags: Ints) -> list[bytes]:
    """Return the directory key of each tag: a prefix and the tag's eight little-endian bytes."""
    return [_KEY_PREFIX + tag for tag in tags.astype("<i8").view("V8").tolist()]


def probes(settings: Settings, lacking: Sequence[Want]) -> list[bytes]:
    """Return the keys to ask the directory about, with the deepest block of the prompt first.

    A daemon that holds a block also holds those before it, so a few probes are enough to show how
    much of the prefix each daemon has.
    """
    # Probe one cache group: one that lacks blocks, and preferably one with full attention.
    want = min(lacking, key=lambda want: (not want.hashes, want.window > 0))
    tags = sampled(settings, want.namespace, want.hashes).tags
    if want.window or len(tags) <= _EVEN_PROBES:
        return keys(np.flip(tags)[:_MAX_WINDOW_PROBES])
    evenly_spread = (len(tags) * np.arange(1, _EVEN_PROBES + 1) - 1) // _EVEN_PROBES
    positions = np.union1d(evenly_spread, _EARLY_PROBES)
    return keys(tags[np.flip(positions)])
