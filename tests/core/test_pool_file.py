"""The pool file under random use, resizing and damage. A copy of the file stands for a kill."""

import gc
import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from kvd.config.errors import StartError
from kvd.devices import pool
from kvd.manager.sealer import checksums
from kvd.metrics.counters import Counters
from kvd.poolfile import records
from kvd.poolfile.file import BLOCKS_AT
from kvd.poolfile.restore import restore
from kvd_client.layout import Namespace, Segment
from kvd_client.wire import Want

POOL = 8192
SPACES = [
    Namespace(name, (Segment(1, 1, size),), 1)
    for name, size in [("a", 256), ("b" * 300, 256), ("c", 100)]
]

prompts = st.tuples(st.sampled_from(SPACES), st.text("xy", min_size=1, max_size=8))
histories = st.lists(
    st.tuples(st.sampled_from(["store", "store", "use", "unsealed", "drop"]), prompts), max_size=40
)


def hashes_of(text):
    """The long ones need several units."""
    return [text[: n + 1].encode() * 20 for n in range(len(text))]


def content(namespace, key):
    return np.random.default_rng([len(namespace.name), *key]).bytes(namespace.entry_bytes)


class Opened:
    def __init__(self, path, size=POOL):
        self.path = path
        self.counters = Counters()
        self.pool, self.cache, _ = restore(path, size, "0", self.counters)
        self.cache.check_integrity()

    def play(self, history):
        cache = self.cache
        for action, (namespace, text) in history:
            hashes = hashes_of(text)
            entries = cache.find(namespace, hashes)
            if action == "use":
                match = cache.match([Want(namespace, hashes)], [entries])
                match.pins[0].release()
            elif action == "drop":
                if entries[-1]:
                    cache.drop(entries[-1:])
            else:
                self.store(namespace, hashes, seal=action == "store")
        cache.check_integrity()

    def store(self, namespace, hashes, *, seal):
        size = namespace.entry_bytes
        reservation = self.cache.begin_store(namespace, hashes, None, 1)
        offsets = self.cache.offsets(reservation.entries).tolist()
        for position, offset in zip(reservation.positions, offsets, strict=True):
            self.pool.view[offset : offset + size] = content(namespace, hashes[position])
        ready = self.cache.end_store(reservation, 1, written=True)
        if seal:
            self.cache.seal(ready, checksums(self.pool.view, offsets, [size] * len(ready)))

    def after_a_kill(self, size=POOL, damage=lambda data: data):
        copy = self.path.with_name(self.path.name + "+")
        copy.write_bytes(damage(self.path.read_bytes()))
        return Opened(copy, size)

    def sealed(self):
        """The keys in order of use, each with its parent's if that is sealed too."""
        cache = self.cache
        entries = cache.all_entries()
        entries = entries[cache.sealed(entries)]
        entries = entries[np.argsort(cache.last_uses(entries))]
        hashes = cache.hashes(entries)
        by_generation = dict(zip(cache.generations(entries), hashes, strict=True))
        parents = [by_generation.get(parent) for parent in cache.parent_generations(entries)]
        return list(zip(cache.namespaces(entries), hashes, parents, strict=True))

    def verified(self):
        """The keys that pass their checksum. All of them must have the right bytes."""
        cache = self.cache
        keys = set()
        for namespace, key, _ in self.sealed():
            entry = cache.find(namespace, [key])
            data = self.pool.view[cache.offsets(entry).item() :][: cache.sizes(entry).item()]
            if xxh3_64_intdigest(data) == cache.checksums(entry).item():
                assert data == content(namespace, key)
                keys.add((namespace, key))
        return keys


@contextmanager
def new_file():
    with tempfile.TemporaryDirectory() as directory:
        yield Opened(Path(directory, "pool"))
    gc.collect(1)


@given(histories, histories)
def test_every_sealed_entry_returns_with_its_parent_and_its_place_in_the_order(first, second):
    with new_file() as run:
        for history in (first, second):
            run.play(history)
            before = run.sealed()
            run = run.after_a_kill()
            assert run.sealed() == before
            assert len(run.verified()) == len(before)
            assert not run.counters.count("damaged_entries")


@given(histories, st.integers(300, 2 * POOL), histories)
def test_resizing_keeps_right_bytes_and_all_that_fit_in_place(history, size, later):
    with new_file() as run:
        run.play(history)
        resized = run.after_a_kill(size)
        assert len(resized.verified()) == len(resized.sealed())
        assert (
            resized.verified() == run.verified()
            if size >= POOL
            else resized.verified() <= run.verified()
        )
        resized.play(later)
        assert resized.after_a_kill(size).verified() == resized.verified()


places = st.one_of(
    st.integers(0, 60),
    st.integers(BLOCKS_AT, BLOCKS_AT + POOL),
    st.integers(0, 3000).map((2 * BLOCKS_AT).__add__),
)


@settings(max_examples=300)
@given(
    histories,
    st.lists(st.tuples(places, st.binary(min_size=1, max_size=140)), max_size=6),
    st.none() | places,
)
def test_no_damage_crashes_the_reader_or_gives_a_wrong_byte(history, scribbles, cut):
    def damage(data):
        data = bytearray(data)
        for place, scribble in scribbles:
            data[place : place + len(scribble)] = scribble
        return data[:cut]

    with new_file() as run:
        run.play(history)
        try:
            damaged = run.after_a_kill(damage=damage)
        except StartError as error:
            assert "not a kvd pool file" in str(error)
            return
        assert damaged.verified() <= run.verified()
        damaged.play(history)
        assert damaged.after_a_kill().sealed() == damaged.sealed()


numbers = st.integers(0, 5) | st.integers(0, POOL + 300) | st.integers(-1, (1 << 64) - 1)
senseless = st.one_of(
    st.builds(records.NamespaceRecord, st.integers(0, 3), st.sampled_from(SPACES)),
    st.builds(
        records.EntryRecord,
        st.integers(0, 3),
        st.binary(max_size=1),
        numbers,
        numbers,
        numbers,
        numbers,
    ),
)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(senseless, st.integers(-(1 << 63), (1 << 63) - 1)), max_size=30),
    histories,
    st.booleans(),
)
def test_records_that_pass_their_checksum_but_make_no_sense_leave_a_sound_index(
    written, history, shrink
):
    with new_file() as run:
        for record, used in written:
            run.cache.listeners[0]._area.write(record, used)
        run.after_a_kill(POOL >> shrink).play(history)


def test_shrinking_keeps_the_heads_of_the_prompts_used_last():
    with new_file() as run:
        run.play([("store", (SPACES[0], text * 8)) for text in "wxyz"])
        kept = {key for _, key in run.after_a_kill(12 * 256).verified()}
        assert kept == {*hashes_of("z" * 8), *hashes_of("y" * 4)}


def test_shrinking_makes_room_for_the_newest_among_scattered_entries_of_another_size():
    with new_file() as run:
        run.play(
            [("store", (SPACES[2], text)) for text in "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN"]
        )
        run.play(
            [("use", (SPACES[2], text)) for text in "afkpuzEJ"]
            + [("store", (SPACES[0], "xyxyxyxy"))]
        )
        assert run.after_a_kill(3000).verified() >= {
            (SPACES[0], key) for key in hashes_of("xyxyxyxy")
        }


def test_shrinking_needs_no_free_memory(monkeypatch):
    with new_file() as run:
        run.path.with_name("copy").write_bytes(run.path.read_bytes())
        monkeypatch.setattr(pool, "available_memory", lambda: ((128 << 20) - 4096, "this machine"))
        assert len(Opened(run.path.with_name("copy"), 1024).pool.view) == 1024


def test_kill_while_growing_leaves_no_lasting_trace():
    with new_file() as run:
        run.play([("store", (SPACES[0], "xy"))])
        copy = run.path.with_name("copy")
        copy.write_bytes(run.path.read_bytes())
        os.truncate(copy, 1 << 30)
        assert len(Opened(copy).verified()) == 2
        assert (copy.stat().st_size, copy.stat().st_mode & 0o777) == (
            run.path.stat().st_size,
            0o600,
        )


def test_file_of_format_1_opens_whole(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "recorded/pool-1.tar.xz", tmp_path)
    (tmp_path / "copy").write_bytes((tmp_path / "pool").read_bytes())  # owned by whoever runs this
    run = Opened(tmp_path / "copy")
    assert {(namespace.name, key) for namespace, key, _ in run.sealed()} == {
        (namespace.name, key) for namespace in SPACES for key in hashes_of("xyxyxyxy")
    }
    entries = run.cache.all_entries()
    offsets = run.cache.offsets(entries).tolist()
    sizes = run.cache.sizes(entries).tolist()
    assert checksums(run.pool.view, offsets, sizes) == run.cache.checksums(entries).tolist()
