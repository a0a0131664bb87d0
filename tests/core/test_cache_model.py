"""The cache core beside a naive model that keeps a plain object for each entry and scans them all."""

import itertools
from dataclasses import dataclass

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvd.cache.core import Cache
from kvd.cache.table import State
from kvd_client.layout import Namespace, Segment
from kvd_client.wire import Want

SIZE, SLOTS, MOST_PINNED = 10, 8, 7
NAMESPACE = Namespace("model", (Segment(1, 2, SIZE // 2),), 1)
WHOLE, HALVES = 0b11, [0b01, 0b10]

prompts = st.text("ab", min_size=1, max_size=6).map(
    lambda text: [text[: n + 1].encode() for n in range(len(text))]
)


@dataclass(eq=False)
class Entry:
    key: bytes
    parent: "Entry | None"
    written: int = 0
    writing: int = 0
    arriving: bool = False
    refs: int = 0
    pins: int = 0
    used: int = 0


class Model:
    def __init__(self):
        self.entries = {}
        self.dropped = []
        self.clock = itertools.count()

    @property
    def occupants(self):
        return [*self.entries.values(), *(each for each in self.dropped if each.refs)]

    def evictable(self):
        parents = [each.parent for each in self.entries.values()]
        return [each for each in self.entries.values() if not each.refs and each not in parents]

    def reserve(self, hashes, parent):
        held = [self.entries[key] for key in [parent, *hashes] if key in self.entries]
        for each in held:
            each.refs += 1
        orphaned = parent is not None and parent not in self.entries
        new = []
        for before, key in zip([parent, *hashes], hashes, strict=False):
            if key in self.entries:
                continue
            if len(self.occupants) == SLOTS:
                if orphaned or not self.evictable():
                    break
                del self.entries[min(self.evictable(), key=lambda each: each.used).key]
            self.entries[key] = Entry(key, self.entries.get(before), refs=1)
            new.append(self.entries[key])
        return new, [self.entries[key] for key in [parent, *hashes] if key in self.entries]

    def release(self, prefix):
        for each in reversed(prefix):
            each.refs -= 1
            each.used = next(self.clock)

    def drop(self, entry):
        self.dropped.append(self.entries.pop(entry.key))

    def match(self, hashes):
        hit = []
        for key in hashes:
            each = self.entries.get(key)
            if not each or not (each.arriving or each.written == WHOLE):
                break
            if not each.pins and sum(bool(other.pins) for other in self.occupants) == MOST_PINNED:
                break
            each.pins += 1
            each.refs += 1
            hit.append(each)
        return hit


class CacheAgainstModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.cache = Cache([(0, 5 * SIZE), (5 * SIZE, SLOTS * SIZE)], "lru")
        self.model = Model()
        self.stores, self.hits, self.pulls = [], [], []

    @rule(hashes=prompts, skip=st.integers(0, 5), cells=st.sampled_from([WHOLE, *HALVES]))
    def begin_store(self, hashes, skip, cells):
        skip %= len(hashes)
        parent, hashes = hashes[skip - 1] if skip else None, hashes[skip:]
        reservation = self.cache.begin_store(NAMESPACE, hashes, parent, cells)
        _, held = self.model.reserve(hashes, parent)
        mine = [
            each
            for each in held
            if each.key != parent
            and not each.arriving
            and cells & ~each.written
            and not cells & each.writing
        ]
        for each in mine:
            each.writing |= cells
            each.written &= ~cells
        assert [hashes[position] for position in reservation.positions] == [
            each.key for each in mine
        ]
        assert reservation.dropped == sum(key not in self.model.entries for key in hashes)
        assert bool(reservation.reason) == bool(reservation.dropped)
        self.stores.append((reservation, cells, mine, held))

    @precondition(lambda self: self.stores)
    @rule(which=st.integers(0, 9), written=st.sampled_from([True, True, False]))
    def end_store(self, which, written):
        reservation, cells, mine, held = self.stores.pop(which % len(self.stores))
        ready = self.cache.end_store(reservation, cells, written=written)
        for each in mine:
            each.writing &= ~cells
            each.written |= cells * written
            if not written and not each.writing:
                self.model.drop(each)
        assert len(ready) == sum(each.written == WHOLE for each in mine)
        self.model.release(held)

    @rule(hashes=prompts, skip=st.integers(0, 5))
    def store(self, hashes, skip):
        self.begin_store(hashes, skip, WHOLE)
        self.end_store(len(self.stores) - 1, True)

    @rule(hashes=prompts)
    def lookup(self, hashes):
        match = self.cache.match([Want(NAMESPACE, hashes)], [self.cache.find(NAMESPACE, hashes)])
        hit = self.model.match(hashes)
        assert match.tokens == len(hit)
        assert match.arriving == sum(each.arriving for each in hit)
        self.hits.append((match.runs[0], hit))

    @precondition(lambda self: self.hits)
    @rule(which=st.integers(0, 9))
    def release(self, which):
        run, hit = self.hits.pop(which % len(self.hits))
        self.cache.unpin(run)
        for each in hit:
            each.pins -= 1
        self.model.release(hit)

    @rule(hashes=prompts)
    def begin_pull(self, hashes):
        reservation = self.cache.begin_pull(NAMESPACE, hashes)
        for each in [self.model.entries[key] for key in hashes if key in self.model.entries]:
            if not (each.refs or each.arriving or each.written == WHOLE):
                self.model.drop(each)
        new, held = self.model.reserve(hashes, None)
        for each in new:
            each.arriving = True
        assert [hashes[position] for position in reservation.positions] == [
            each.key for each in new
        ]
        self.pulls.append((reservation, new, held))

    @precondition(lambda self: self.pulls)
    @rule(intact=st.integers(0, 6))
    def end_pull(self, intact):
        reservation, new, held = self.pulls.pop(0)
        self.cache.arrive(reservation.entries[:intact], [0] * len(new[:intact]))
        for each in new[:intact]:
            each.arriving, each.written = False, WHOLE
        for entry, each in zip(reservation.entries[intact:].tolist(), new[intact:], strict=True):
            self.cache.drop(np.array([entry]))
            self.model.drop(each)
        self.cache.release(reservation.held)
        self.model.release(held)

    @invariant()
    def agrees(self):
        self.cache.check_integrity()
        space = self.cache.spaces.get(NAMESPACE)
        assert {
            key: self.cache.table.state[entry]
            for key, entry in (space.entries if space else {}).items()
        } == {
            key: State.ARRIVING
            if each.arriving
            else State.READY
            if each.written == WHOLE
            else State.WRITING
            for key, each in self.model.entries.items()
        }
        assert self.cache.slabs.used == SIZE * len(self.model.occupants)


TestCacheAgainstModel = CacheAgainstModel.TestCase
TestCacheAgainstModel.settings = settings(max_examples=300, stateful_step_count=60)
