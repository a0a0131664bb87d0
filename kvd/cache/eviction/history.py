"""Learns how soon a key comes back, given how often it has come back before and how long ago.

The clock counts lookups. A key's *kind* is the number of its earlier returns, and its *age* is the
time since it was last wanted. Ages are sorted into buckets that grow by a factor of 1.4.

Each key, cached or evicted, has one word in a table of fixed size, until a newer key overwrites
it. The word holds the time of the key's last access and its kind, and has a fingerprint beside it.

For each kind and bucket, the rate of return is the returns seen there divided by the *exposure*:
the time that keys have spent there, which is measured on a sample of the table. Overwriting
shortens both alike. The rates give the *hit density*: the expected hits per unit of time in the
cache, as in LHD.

What must stay true: within a kind, the hit density never rises with age.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..entries import Ints, Mask

Floats = NDArray[np.float64]

KINDS = 4  # earlier returns: none, one, two, or more
_EDGES = np.unique(np.floor(2 ** np.arange(-1, 26, 0.5))).astype(np.int64)  # of the age buckets
_WIDTHS = np.diff(_EDGES, append=2 * _EDGES[-1])
_SHAPE = (KINDS, len(_EDGES))

_WORDS_PER_ENTRY = 8  # so that the table sees as far as a pool of eight times the size
_FEWEST_WORDS = 1 << 14
_MOST_WORDS = 1 << 25
_FEWEST_ENTRIES = 512  # or a tiny pool would forget each request at once
_SAMPLE_WORDS = 1 << 14
_UPDATE_EVERY = 32  # lookups
_MEMORY = 8  # evidence fades to 1/e in this many pools' worth of accesses
_ALIKE = 1.4  # densities that differ by a smaller factor are taken to differ by chance

# A word, from its lowest bit: the kind and the time.
_KIND_BITS = 2
_KIND_MASK = (1 << _KIND_BITS) - 1
_TIME_BITS = 30
_TIME_MASK = (1 << _TIME_BITS) - 1
_TAG_SHIFT = 47  # leaves the highest 16 bits of a tag as its fingerprint


class _Outlook(NamedTuple):
    """What awaits one new key, by kind and bucket."""

    hits: Floats  # the chance that it returns there
    time: Floats  # the time that it is expected to spend there


class History:
    def __init__(self) -> None:
        self.now = 0
        self._words = np.zeros(_FEWEST_WORDS, np.uint32)
        self._fingerprints = np.zeros(_FEWEST_WORDS, np.uint16)  # 0 beside an empty word
        self._pool_entries = _FEWEST_ENTRIES
        self._recent_accesses = 0  # since the last update
        self._density = np.zeros(_SHAPE)
        # The evidence, which fades
        self._returns = np.zeros(_SHAPE)
        self._exposure = np.zeros(_SHAPE)
        self._arrivals = np.zeros(KINDS)
        self._lookups = 0.0

    def make_room(self, entries: int) -> None:
        """Prepare for a pool of that many. Growing forgets the keys, but not what they taught."""
        self._pool_entries = max(_FEWEST_ENTRIES, entries)
        wanted_words = min(_MOST_WORDS, _WORDS_PER_ENTRY * entries)
        if len(self._words) < wanted_words:
            power_of_two = 1 << (wanted_words - 1).bit_length()
            self._words = np.zeros(power_of_two, np.uint32)
            self._fingerprints = np.zeros(power_of_two, np.uint16)

    def tick(self) -> None:
        self.now += 1
        if self.now % _UPDATE_EVERY == 0:
            self._update_evidence()
            self._update_density()

    def access(self, tags: Ints, if_forgotten: NDArray[np.int8] | int) -> Ints:
        """Record that these keys are wanted now, and return their kinds.

        A tag is 63 bits of a key's hash. A key that has no word gets the kind `if_forgotten`.
        """
        positions = tags & (len(self._words) - 1)
        fingerprints = (tags >> _TAG_SHIFT) | 1  # never that of an empty word
        words = self._words[positions].astype(np.int64)
        is_known = self._fingerprints[positions] == fingerprints
        ages = self._ages(words)
        old_kinds = words & _KIND_MASK
        is_later_lookup = ages > 0
        self._returns += _count(old_kinds, ages, is_known & is_later_lookup)

        returns = np.where(is_known, old_kinds + is_later_lookup, if_forgotten)
        kinds: Ints = np.minimum(returns, KINDS - 1)
        time_bits = (self.now & _TIME_MASK) << _KIND_BITS
        self._words[positions] = time_bits | kinds
        self._fingerprints[positions] = fingerprints
        self._arrivals += np.bincount(kinds, minlength=KINDS)
        self._recent_accesses += len(tags)
        return kinds

    def density(self, kind: int, used_at: Ints) -> Floats:
        """The hit density of entries of this kind that were last used at these times."""
        density: Floats = self._density[kind, _bucket(self.now - used_at)]
        return density

    def hit_rates(self, capacities: Sequence[float], *, by_age: bool) -> list[float] | None:
        """The steady state with room for that many entries, evicting by density or by age alone."""
        if not self._lookups or not self._arrivals.any():
            return None
        outlook = _outlook_at(self._rates_of_return())
        hits = outlook.hits * self._arrivals[:, None] / self._lookups
        room = outlook.time * self._arrivals[:, None] / self._lookups
        ages = np.broadcast_to(_EDGES, _SHAPE).ravel()
        if by_age:
            kept_first = np.argsort(ages, kind="stable")
        else:
            kept_first = np.lexsort((ages, -self._density.ravel()))
        total_room = [0, *room.ravel()[kept_first].cumsum()]
        total_hits = [0, *hits.ravel()[kept_first].cumsum()]
        hits_per_lookup = np.interp(capacities, total_room, total_hits)
        return [float(rate) for rate in hits_per_lookup * self._lookups / self._arrivals.sum()]

    def _ages(self, words: Ints) -> Ints:
        return (self.now - (words >> _KIND_BITS)) & _TIME_MASK

    def _update_evidence(self) -> None:
        sample = self._words[:_SAMPLE_WORDS].astype(np.int64)
        is_used = self._fingerprints[:_SAMPLE_WORDS] != 0
        sampled_keys = _count(sample & _KIND_MASK, self._ages(sample), is_used)
        self._exposure += sampled_keys * (_UPDATE_EVERY * len(self._words) / len(sample))
        fade = np.exp(-self._recent_accesses / (_MEMORY * self._pool_entries))
        self._returns *= fade
        self._exposure *= fade
        self._arrivals *= fade
        self._lookups = (self._lookups + _UPDATE_EVERY) * fade
        self._recent_accesses = 0

    def _update_density(self) -> None:
        """A kind that is about like all kinds together gets their density, so that age decides."""
        own = _density_at(self._rates_of_return())
        common = _density_at(np.broadcast_to(self._common_rates(), _SHAPE))
        is_alike = (own <= common * _ALIKE) & (common <= own * _ALIKE)
        self._density = _never_rising(np.where(is_alike, common, own))

    def _common_rates(self) -> Floats:
        """The rate of return by bucket, of all kinds together."""
        rates: Floats = self._returns.sum(axis=0) / np.maximum(self._exposure.sum(axis=0), 1)
        return rates

    def _rates_of_return(self) -> Floats:
        """With little evidence, a kind is assumed to be like all, and a bucket like its kind."""
        # Keys return a request at a time, so one request's blocks are the unit of evidence.
        prior = max(1.0, self._arrivals.sum() / max(self._lookups, 1))
        by_bucket = self._common_rates()
        kind_factors = (self._returns.sum(axis=1) + prior) / (self._exposure @ by_bucket + prior)
        assumed = by_bucket * kind_factors[:, None]
        rates: Floats = assumed * (self._returns + prior) / (assumed * self._exposure + prior)
        return rates


def _outlook_at(rates: Floats) -> _Outlook:
    expected_returns = rates * _WIDTHS
    still_waiting = np.exp(expected_returns - expected_returns.cumsum(axis=1))
    hits = still_waiting * -np.expm1(-expected_returns)
    time = np.where(rates > 0, hits / np.maximum(rates, 1e-300), still_waiting * _WIDTHS)
    return _Outlook(hits, time)


def _density_at(rates: Floats) -> Floats:
    """An entry's density is that of the best age up to which it could be kept."""
    outlook = _outlook_at(rates)
    hits = _sums_of_ranges(outlook.hits)
    time = _sums_of_ranges(outlook.time)
    return _never_rising(np.where(time > 1e-9, hits / np.maximum(time, 1e-9), 0).max(axis=2))


def _never_rising(density: Floats) -> Floats:
    """Within a kind the oldest goes first, so an entry is worth as much as any that is older."""
    result: Floats = np.maximum.accumulate(density[:, ::-1], axis=1)[:, ::-1]
    return result


def _bucket(ages: Ints) -> Ints:
    return _EDGES.searchsorted(ages, "right") - 1


def _count(kinds: Ints, ages: Ints, chosen: Mask) -> Ints:
    """The number of chosen keys, by kind and bucket."""
    cells = kinds[chosen] * len(_EDGES) + _bucket(ages[chosen])
    return np.bincount(cells, minlength=KINDS * len(_EDGES)).reshape(_SHAPE)


def _sums_of_ranges(values: Floats) -> Floats:
    """`result[kind, first, last]` is the sum over those buckets, or at most 0 if last < first."""
    running = np.concatenate([np.zeros((KINDS, 1)), values.cumsum(axis=1)], axis=1)
    sums: Floats = running[:, None, 1:] - running[:, :-1, None]
    return sums
