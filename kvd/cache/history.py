"""Learns how soon a key comes back, given how often it has come back before and how long ago.

The clock counts lookups. Each key, cached or evicted, has one word in a table of fixed size, and a
newer key overwrites it. The rate of return at an age is the returns seen at that age over the time
that keys have spent there, which is measured on a sample of the table. Overwriting shortens both alike.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .table import Ints

Floats = NDArray[np.float64]

KINDS = 4  # earlier returns: none, one, two, or more
_EDGES = np.unique(np.floor(2 ** np.arange(-1, 26, 0.5))).astype(np.int64)  # of the age buckets
_WIDTHS = np.diff(_EDGES, append=2 * _EDGES[-1])
_SHAPE = KINDS, len(_EDGES)
_WORDS_AN_ENTRY = 8  # so that the table sees as far as a pool of eight times the size
_FEWEST_WORDS, _MOST_WORDS = 1 << 14, 1 << 25
_FEWEST_ENTRIES = 512  # or a tiny pool would forget each request at once
_SAMPLE = 1 << 14
_UPDATE_EVERY = 32  # lookups
_MEMORY = 8  # evidence fades to 1/e in as many pools' worth of accesses
_TIME_BITS = 36
_TIME_MASK = (1 << _TIME_BITS) - 1


class History:
    def __init__(self) -> None:
        self.now = 0
        self._words = np.zeros(_FEWEST_WORDS, np.int64)  # fingerprint, time, kind
        self._returns, self._exposure = np.zeros(_SHAPE), np.zeros(_SHAPE)
        self._arrivals = np.zeros(KINDS)
        self._lookups = 0.0
        self._entries = _FEWEST_ENTRIES
        self._recent = 0  # accesses since the last update
        self._worth = np.zeros(_SHAPE)

    def make_room(self, entries: int) -> None:
        """For a pool of that many. Growing forgets the keys, and keeps what they have taught."""
        self._entries = max(_FEWEST_ENTRIES, entries)
        if len(self._words) < min(_MOST_WORDS, _WORDS_AN_ENTRY * entries):
            self._words = np.zeros(
                min(_MOST_WORDS, 1 << (_WORDS_AN_ENTRY * entries - 1).bit_length()), np.int64
            )

    def tick(self) -> None:
        self.now += 1
        if not self.now % _UPDATE_EVERY:
            self._update()

    def access(self, tags: Ints, if_forgotten: NDArray[np.int8] | int) -> Ints:
        """Notes that these keys are wanted now, and returns their kinds. A tag is 63 bits of a key's hash."""
        places, fingerprints = tags & (len(self._words) - 1), tags >> 39 | 1
        words = self._words[places]
        known, ages, before = (
            words >> (_TIME_BITS + 2) == fingerprints,
            self._ages(words),
            words & 3,
        )
        self._returns += _count(before, ages, known & (ages > 0))
        kinds: Ints = np.minimum(np.where(known, before + (ages > 0), if_forgotten), KINDS - 1)
        self._words[places] = (
            fingerprints << (_TIME_BITS + 2) | (self.now & _TIME_MASK) << 2 | kinds
        )
        self._arrivals += np.bincount(kinds, minlength=KINDS)
        self._recent += len(tags)
        return kinds

    def worth(self, kind: int, used_at: Ints) -> Floats:
        """The most hits for each lookup's time in the pool that keeping such entries can still bring."""
        worth: Floats = self._worth[kind, _EDGES.searchsorted(self.now - used_at, "right") - 1]
        return worth

    def hit_rates(self, capacities: Sequence[float], *, by_age: bool) -> list[float] | None:
        """In the steady state, with room for that many entries, evicting by worth or by age alone."""
        if not self._lookups or not self._arrivals.any():
            return None
        hits, room = (each * self._arrivals[:, None] / self._lookups for each in self._yield())
        ages = np.broadcast_to(_EDGES, _SHAPE).ravel()
        order = (
            np.argsort(ages, kind="stable") if by_age else np.lexsort((ages, -self._worth.ravel()))
        )
        rates = np.interp(
            capacities, [0, *room.ravel()[order].cumsum()], [0, *hits.ravel()[order].cumsum()]
        )
        return [float(each) for each in rates * self._lookups / self._arrivals.sum()]

    def _ages(self, words: Ints) -> Ints:
        return (self.now - (words >> 2)) & _TIME_MASK

    def _update(self) -> None:
        sample = self._words[:_SAMPLE]
        self._exposure += _count(sample & 3, self._ages(sample), sample != 0) * (
            _UPDATE_EVERY * len(self._words) / len(sample)
        )
        fade = np.exp(-self._recent / (_MEMORY * self._entries))
        for evidence in (self._returns, self._exposure, self._arrivals):
            evidence *= fade
        self._lookups, self._recent = (self._lookups + _UPDATE_EVERY) * fade, 0
        hits, room = (
            np.concatenate([np.zeros((KINDS, 1)), each.cumsum(axis=1)], axis=1)
            for each in self._yield()
        )
        gain, cost = hits[:, None, 1:] - hits[:, :-1, None], room[:, None, 1:] - room[:, :-1, None]
        best = np.where(cost > 1e-9, gain / np.maximum(cost, 1e-9), 0).max(axis=2)
        # Within a kind the oldest goes first, so an entry is worth as much as any that is older.
        self._worth = np.maximum.accumulate(best[:, ::-1], axis=1)[:, ::-1]

    def _yield(self) -> tuple[Floats, Floats]:
        """For one key of each kind, in each bucket: the chance that it returns there, and the time spent there."""
        # Keys return a request at a time, so that is the unit of evidence. With little of it, a kind is taken
        # to be like the others, and each of its buckets like the kind as a whole.
        doubt = max(1.0, self._arrivals.sum() / max(self._lookups, 1))
        rates = self._returns.sum(axis=0) / np.maximum(self._exposure.sum(axis=0), 1)
        rates = (
            rates
            * ((self._returns.sum(axis=1) + doubt) / (self._exposure @ rates + doubt))[:, None]
        )
        rates = rates * (self._returns + doubt) / (rates * self._exposure + doubt)
        expected = rates * _WIDTHS
        waiting = np.exp(expected - expected.cumsum(axis=1))
        hits = waiting * -np.expm1(-expected)
        return hits, np.where(rates > 0, hits / np.maximum(rates, 1e-300), waiting * _WIDTHS)


def _count(kinds: Ints, ages: Ints, chosen: NDArray[np.bool_]) -> Ints:
    cells = kinds[chosen] * len(_EDGES) + _EDGES.searchsorted(ages[chosen], "right") - 1
    return np.bincount(cells, minlength=KINDS * len(_EDGES)).reshape(_SHAPE)
