"""The pool file, with real daemons."""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support.daemons import kvd, refusal, until
from support.ranks import ENTRY, prompt

from kvd.poolfile.file import BLOCKS_AT
from kvd_client import KvdError

pytestmark = pytest.mark.slow

POOL = 100 * ENTRY


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory, "pool")


@pytest.fixture
def daemon(daemons, path):
    return daemons.start(f"--pool-file={path}", pool=POOL)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_entries_and_their_order_outlive_the_daemon(daemon, rank, path, end):
    engine = rank(daemon)
    for name in "abcd":
        engine.store(prompt(name, 25))
    if end == "kill":
        until(lambda: not daemon.status()["pool"]["unsealed"])
    engine.fetch(prompt("a", 25))
    getattr(daemon, end)()
    daemon.start()
    engine.store(prompt("e", 30))
    assert [engine.fetch(prompt(name, 25)) for name in "abcd"] == [25, 0, 20, 25]
    assert path.stat().st_mode & 0o777 == 0o600


def test_clean_stop_seals_the_backlog(daemons, rank, path):
    daemon = daemons.start(f"--pool-file={path}", pool="512MiB")
    engine = rank(daemon)
    stores = [engine.cache.store(prompt(number, 500), range(500)) for number in range(16)]
    assert sum(each.result().stored for each in stores) == 8000
    daemon.stop()
    daemon.start()
    assert daemon.status()["pool"]["entries"] == 8000


def test_damaged_block_and_torn_record_are_dropped_and_counted(daemon, rank, path):
    engine = rank(daemon)
    for name in "abc":
        engine.store(prompt(name, 10))
    daemon.stop()
    overwrite(path, BLOCKS_AT + 6 * ENTRY + 99, b"damage")
    overwrite(path, path.read_bytes().rindex(prompt("b", 4)[3]), bytes(40))
    daemon.start()
    until(lambda: not daemon.status()["pool"]["unverified"])
    assert [engine.fetch(prompt(name, 10)) for name in "abc"] == [6, 3, 10]
    assert daemon.counter("damaged_entries") == 2


def test_load_that_overtakes_the_sweep_verifies_for_itself(daemons, rank, path):
    daemon = daemons.start(f"--pool-file={path}", pool="1GiB")
    engine = rank(daemon)
    for number in range(32):
        engine.cache.store(prompt(number, 500), range(500)).result()
    engine.store(hashes := prompt("last", 10))
    daemon.stop()
    overwrite(path, BLOCKS_AT + 16005 * ENTRY, b"damage")
    daemon.start()
    try:
        assert engine.fetch(hashes) == 5
    except KvdError as error:
        assert "did not arrive intact" in str(error)
    assert daemon.counter("damaged_entries") == 1


@pytest.mark.parametrize(("blocks", "hits"), [(200, [25, 25, 25, 25]), (40, [0, 0, 15, 25])])
def test_new_pool_size_keeps_what_fits(daemons, daemon, rank, path, blocks, hits):
    engine = rank(daemon)
    for name in "abcd":
        engine.store(prompt(name, 25))
    daemon.stop()
    resized = daemons.start(f"--pool-file={path}", pool=blocks * ENTRY)
    resized.kill()
    resized.start()
    assert [rank(resized).fetch(prompt(name, 25)) for name in "abcd"] == hits
    assert resized.log.read_text().count(f"keeps {sum(hits)} of 100 entries") == 1
    assert path.stat().st_size < (blocks + 2) * ENTRY


@pytest.mark.parametrize(
    ("change", "flag", "warning"),
    [
        (lambda path: overwrite(path, 8, b"\x02"), None, "of a newer kvd"),
        (lambda path: overwrite(path, 17, b"\xff"), None, "damaged header"),
        (lambda path: os.truncate(path, 5 * ENTRY), None, "cut short"),
        (lambda path: None, "--cache-epoch=2", "another cache_epoch"),
    ],
)
def test_file_that_cannot_be_read_gives_an_empty_cache_that_works(
    daemons, daemon, rank, path, change, flag, warning
):
    rank(daemon).store(prompt("a", 10))
    daemon.stop()
    change(path)
    engine = rank(
        successor := daemons.start(f"--pool-file={path}", *filter(None, [flag]), pool=POOL)
    )
    assert warning in successor.log.read_text()
    assert engine.fetch(prompt("a", 10)) == 0
    engine.store(prompt("b", 10))
    successor.stop()
    successor.start()
    assert (engine.fetch(prompt("a", 10)), engine.fetch(prompt("b", 10))) == (0, 10)


def test_file_in_use_or_not_kvds_is_left_untouched(daemons, daemon, rank, path):
    rank(daemon).store(prompt("a", 10))
    (notes := path.with_name("notes")).write_text("kvd pool notes")
    (zeros := path.with_name("zeros")).write_bytes(bytes(1 << 20))
    (link := path.with_name("link")).symlink_to(notes)
    for file, message in [
        (path, "in use by another kvd"),
        (notes, "not a kvd pool file"),
        (zeros, "not a kvd pool file"),
        (link, "symbolic link"),
        (path.parent, "Is a directory"),
    ]:
        flags = f"--run-dir={daemons.directory / 'other'}", f"--pool-file={file}"
        assert message in refusal("serve", *flags, "--pool-size=1MiB", "--http=off")
        assert message in refusal("purge", *flags)
    assert (notes.read_text(), zeros.read_bytes()) == ("kvd pool notes", bytes(1 << 20))
    assert rank(daemon).fetch(prompt("a", 10)) == 10


@pytest.mark.parametrize(
    ("size", "limit", "fix"),
    [
        ("900TiB", None, "Lower --pool-size"),
        ("1GiB", resource.RLIMIT_FSIZE, "ulimit"),
        ("1GiB", resource.RLIMIT_AS, "ulimit"),
    ],
)
def test_low_limit_gives_the_fix_and_keeps_the_cache(daemon, rank, path, size, limit, fix):
    (engine := rank(daemon)).store(prompt("a", 10))
    daemon.stop()
    before, flags = (
        path.stat().st_size,
        [f"--run-dir={daemon.run_dir}", f"--pool-file={path}", "--http=off"],
    )
    lower = limit and (lambda: resource.setrlimit(limit, (1 << 30, 1 << 30)))
    assert fix in refusal("serve", *flags, f"--pool-size={size}", preexec_fn=lower)
    assert path.stat().st_size == before
    daemon.start()
    assert engine.fetch(prompt("a", 10)) == 10


def test_twenty_kills_at_any_moment_leave_one_file_and_no_restart_loop(daemons, rank, path):
    randomness, shared, start = random.Random(0), set(os.listdir("/dev/shm")), time.monotonic()
    daemon = daemons.start(f"--pool-file={path}", pool="256MiB")
    start_seconds, engine = time.monotonic() - start, rank(daemon)
    for number in range(20):
        for part in range(4):
            engine.cache.store(prompt(f"unfinished {number} {part}", 400), range(400))
        engine.cache.store(hashes := prompt(number, 20), engine.write(hashes)).wait(
            randomness.random() / 20
        )
        daemon.kill()
        size = randomness.choice(["200MiB", "256MiB"])  # so that some kills come in mid-resize
        command = [
            sys.executable,
            "-m",
            "kvd",
            "serve",
            f"--run-dir={daemon.run_dir}",
            f"--pool-file={path}",
        ]
        with subprocess.Popen(
            [*command, f"--pool-size={size}", "--http=off"], stderr=subprocess.DEVNULL
        ) as doomed:
            time.sleep(start_seconds * randomness.uniform(0.5, 1.1))
            assert doomed.poll() is None
            doomed.kill()
        daemon.start()
        until(lambda: not daemon.status()["pool"]["unverified"])
        engine.fetch(hashes)
    assert os.listdir(path.parent) == ["pool"]
    assert not [
        name for name in set(os.listdir("/dev/shm")) - shared if "kvd" in name or "ucx" in name
    ]
    assert path.stat().st_size < 258 << 20


def test_entries_with_no_room_for_their_records_count_as_unsealed_and_get_them_at_the_stop(
    daemon, rank, path
):
    engine, limits = rank(daemon), resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (path.stat().st_size, limits[1]))
    engine.store(prompt("a", 90))
    until(lambda: "cannot grow" in daemon.log.read_text())
    assert daemon.status()["pool"]["unsealed"] > 50
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    daemon.stop()
    daemon.start()
    assert engine.fetch(prompt("a", 90)) == 90


def test_purge_outlasts_a_kill_and_removes_a_stopped_daemons_file(daemon, rank, path):
    (engine := rank(daemon)).store(prompt("a", 10))
    flags = f"--run-dir={daemon.run_dir}", f"--pool-file={path}"
    assert "does not use" in refusal("purge", flags[0], f"--pool-file={path}.mistyped")
    assert kvd("purge", *flags).stdout == "purged 10 entries\n"
    daemon.kill()
    daemon.start()
    assert engine.fetch(prompt("a", 10)) == 0
    daemon.stop()
    assert "give --pool-file" in refusal("purge", flags[0])
    assert "only a running daemon" in refusal("purge", *flags, "--namespace=model")
    assert kvd("purge", *flags).stdout == f"removed {path}\n"
    assert not path.exists()


def test_entries_pulled_from_a_peer_survive_too_and_are_served_on(daemons, rank, path):
    a = daemons.member()
    b = daemons.member(a, flags=[f"--pool-file={path}"])
    rank(a).store(prompt("a", 10))
    rank(b).fetch(prompt("a", 10))
    a.stop()
    b.kill()
    b.start()
    assert rank(daemons.member(b)).fetch(prompt("a", 10)) == 10
