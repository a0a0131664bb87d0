"""Work on many salts at once grows with their number, and not with its square.

Work is counted, not timed. A line of Python is one step. So is a comparison of two namespaces'
`Space` objects, which is how numpy or a list would search through them without any line.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from kvd.cache.entries import Listener
from kvd.cache.eviction import POLICIES
from kvd.cache.keys.spaces import Space
from kvd.metrics.counters import Counters
from kvd.poolfile.restore import restore
from kvd_client.layout import Namespace, Segment

NAMESPACE = Namespace("model", (Segment(1, 1, 64),), 1)
HASHES = [b"head", b"tail"]
FEW_SALTS = 100
MANY_SALTS = 800


@dataclass
class Work:
    steps: int = 0


@contextmanager
def counting():
    work = Work()

    def trace(*_):
        work.steps += 1
        return trace

    earlier_trace = sys.gettrace()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Space, "__eq__", lambda space, other: space is other)  # so that it is traced
        sys.settrace(trace)
        try:
            yield work
        finally:
            sys.settrace(earlier_trace)


class DroppedKeys(Listener):
    """Asks for the keys of the entries that go, as KV events and the peers' hints must."""

    def __init__(self, cache):
        self.by_salt = {}
        self._cache = cache
        cache.listeners.append(self)

    def dropping(self, entries):
        for keys in self._cache.keys(entries):
            self.by_salt.setdefault(keys.namespace.salt, set()).update(keys.hashes)


def store(cache, namespace, hashes):
    ready = cache.end_store(cache.begin_store(namespace, hashes, None, 1), 1, written=True)
    cache.seal(ready, [0] * len(ready))


def open_pool(path, salts, policy):
    return restore(path, salts * len(HASHES) * NAMESPACE.entry_bytes, "0", Counters(), policy).cache


def full_pool(path, salts, policy):
    cache = open_pool(path, salts, policy)
    for salt in range(salts):
        store(cache, NAMESPACE.salted(b"%d" % salt), HASHES)
    return cache


def evict(cache, entries):
    store(cache, NAMESPACE, [b"%d" % number for number in range(entries)])


def purge(cache, _):
    for entries in cache.in_turns(NAMESPACE.name):
        cache.drop(entries)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("remove", [evict, purge])
def test_removing_a_salt_takes_the_same_work_however_many_there_are(tmp_path, policy, remove):
    def steps_per_salt(salts):
        cache = full_pool(tmp_path / str(salts), salts, policy)
        dropped = DroppedKeys(cache)
        with counting() as work:
            remove(cache, salts * len(HASHES))
        assert dropped.by_salt == {b"%d" % salt: set(HASHES) for salt in range(salts)}
        return work.steps / salts

    assert steps_per_salt(MANY_SALTS) < 1.5 * steps_per_salt(FEW_SALTS)


def test_restoring_a_salt_takes_the_same_work_however_many_there_are(tmp_path):
    def steps_per_salt(salts):
        original = tmp_path / str(salts)
        full_pool(original, salts, "lru")
        copy = tmp_path / f"copy of {salts}"
        copy.write_bytes(original.read_bytes())
        with counting() as work:
            cache = open_pool(copy, salts, "lru")
        assert len(cache.counts()) == salts
        return work.steps / salts

    assert steps_per_salt(MANY_SALTS) < 1.5 * steps_per_salt(FEW_SALTS)
