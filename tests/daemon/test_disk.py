"""The disk tier, with real daemons and real files."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from support import programs
from support.daemons import kvd, refusal, until
from support.disks import FaultyDisk, flip_a_bit
from support.ranks import ENTRY, prompt

from kvd_client import Layout, TransferFailed, Want

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(daemons):
    return FaultyDisk(daemons.directory / "disk")


@pytest.fixture
def daemon(daemons, disk):
    return daemons.start(*disk.flags, pool=40 * ENTRY, variables=disk.variables)


def restart(daemon):
    assert daemon.stop() == 0
    daemon.start()


def errors(daemon):
    return {kind for kind, count in daemon.counter("disk_errors").items() if count}


@pytest.mark.parametrize(
    "layout", [Layout(4, 64, 2, 8192, 16), Layout(3, 64, 1, 1001, 16)], ids=["aligned", "odd"]
)
@pytest.mark.parametrize("end", ["stop", "kill"])
def test_entries_reach_the_disk_unpressed_and_outlive_the_pool(daemon, disk, rank, layout, end):
    engine = rank(daemon, layout)
    engine.store(prompt("a", 20))
    engine.store(prompt("b", 10), salt=b"adapter")
    if end == "kill":
        daemon.wait_until_written()
    getattr(daemon, end)()
    daemon.start()
    hit = engine.cache.lookup(prompt("a", 25)).result()
    assert (hit.blocks, hit.disk_tokens, hit.peer_tokens) == (20, 320, 0)
    engine.load(hit, prompt("a", 20))
    assert (engine.fetch(prompt("b", 10)), engine.fetch(prompt("b", 10), salt=b"adapter")) == (
        0,
        10,
    )
    daemon.wait_until_written()
    assert daemon.counter("copied_bytes")["disk_write"] == 0
    assert [path.stat().st_mode & 0o777 for path in (disk.directory, *disk.files())] == [
        0o700,
        0o600,
        0o600,
    ]


def test_files_stay_few_and_within_their_size_even_when_it_is_lowered(daemons, rank):
    disk = FaultyDisk(daemons.directory / "disk", "8MiB")
    engine = rank(daemon := daemons.start(*disk.flags, pool=40 * ENTRY))
    for number in range(20):
        engine.store(prompt(number, 20))
        daemon.wait_until_written()
        assert sum(path.stat().st_size for path in disk.files()) <= 8 << 20
    assert len(disk.files()) <= 50
    assert [engine.fetch(prompt(number, 20)) for number in (0, 15)] == [0, 20]
    daemon.stop()
    smaller = daemons.start(disk.flags[0], "--disk-size=2MiB")
    assert sum(path.stat().st_size for path in disk.files()) <= 2 << 20
    assert rank(smaller).fetch(prompt(19, 20)) == 20


def test_hit_spans_memory_disk_and_a_peer_that_has_it_only_on_disk(daemons, disk, rank):
    far_disk, hashes = FaultyDisk(daemons.directory / "far"), prompt("a", 20)
    a = daemons.member(flags=far_disk.flags)
    b = daemons.member(a, flags=disk.flags)
    rank(a).store(hashes[8:14])
    (engine := rank(b)).store(hashes[4:8] + hashes[14:])
    restart(a)
    restart(b)
    engine.store(hashes[:4])
    hit = engine.cache.lookup(hashes).result()
    assert (hit.blocks, hit.peer_tokens) == (20, 6 * 16)
    engine.load(hit, hashes)
    assert [each.counter("copied_bytes")["disk_read"] // ENTRY for each in (a, b)] == [6, 10]


@pytest.mark.parametrize("remote", [False, True])
def test_only_a_window_is_read(daemons, disk, rank, remote):
    a, hashes = daemons.member(flags=disk.flags), prompt("a", 30)
    rank(a).store(hashes[:25], chained=False)
    restart(a)
    engine = rank(daemons.member(a) if remote else a)
    hit = engine.client.lookup([Want(engine.cache.namespace, hashes, window=3)]).result()
    engine.load(hit, hashes[22:25], start=22)
    assert a.counter("copied_bytes")["disk_read"] <= 4 * ENTRY


@pytest.mark.parametrize("running", [False, True])
@pytest.mark.parametrize(
    ("damage", "left", "kinds"),
    [
        (lambda disk: flip_a_bit(disk.files("blocks")[0], 6 * ENTRY + 5), 6, {"checksum"}),
        (lambda disk: os.truncate(disk.files("blocks")[0], 6 * ENTRY + 5), 6, {"truncated"}),
        (lambda disk: disk.files("blocks")[0].unlink(), 0, {"read"}),
    ],
    ids=["flipped bit", "truncated", "deleted"],
)
def test_damaged_file_costs_one_load_and_is_written_again(
    daemon, disk, rank, damage, left, kinds, running
):
    (engine := rank(daemon)).store(hashes := prompt("a", 10))
    daemon.stop()
    for step in (daemon.start, lambda: damage(disk))[:: 1 if running else -1]:
        step()
    try:
        assert engine.fetch(hashes) == left
    except TransferFailed:
        assert engine.fetch(hashes) == left
    assert errors(daemon) == kinds
    engine.store(hashes)
    restart(daemon)
    assert engine.fetch(hashes) == 10


def test_torn_or_damaged_index_loses_only_those_records(daemon, disk, rank):
    engine, ends = rank(daemon), []
    for name in "abcd":
        engine.store(prompt(name, 5))
        daemon.wait_until_written()
        ends.append(disk.files("index")[0].stat().st_size)
    daemon.kill()
    flip_a_bit(disk.files("index")[0], ends[0] + 5)
    os.truncate(disk.files("index")[0], ends[3] - 1)
    daemon.start()
    assert [engine.fetch(prompt(name, 5)) for name in "abcd"] == [5, 0, 5, 0]
    assert errors(daemon) == {"index"}


@pytest.mark.parametrize("error", ["ENOSPC", "EROFS", "EIO"])
def test_disk_that_takes_no_writes_still_serves_and_catches_up(daemon, disk, rank, error):
    (engine := rank(daemon)).store(prompt("a", 10))
    restart(daemon)
    disk.fail(f"write {error}")
    engine.store(prompt("b", 10))
    until(lambda: errors(daemon) == {"write"})
    assert engine.fetch(prompt("a", 10)) == 10
    disk.mend()
    assert engine.fetch(prompt("b", 10)) == 10
    restart(daemon)
    assert [engine.fetch(prompt(name, 10)) for name in "ab"] == [10, 10]


@pytest.mark.parametrize(("fault", "kind"), [("EIO", "read"), ("hang", "timeout")])
def test_read_that_fails_or_hangs_fails_its_load_and_a_late_one_harms_nothing(
    daemons, disk, rank, fault, kind
):
    daemon = daemons.start(
        *disk.flags, "--disk-timeout=300ms", pool=40 * ENTRY, variables=disk.variables
    )
    (engine := rank(daemon)).store(prompt("a", 10))
    restart(daemon)
    disk.fail(f"read {fault}")
    with pytest.raises(TransferFailed):
        engine.fetch(prompt("a", 10))
    assert (engine.fetch(prompt("a", 10)), errors(daemon)) == (0, {kind})
    stored = engine.store(prompt("b", 36)).stored
    disk.mend()
    until(lambda: not daemon.status()["disk"]["reads"])
    assert engine.fetch(prompt("b", stored)) == stored


def test_hung_writes_delay_no_store_no_read_and_no_stop(daemons, disk, rank):
    daemon = daemons.start(
        *disk.flags, "--grace-time=500ms", pool=40 * ENTRY, variables=disk.variables
    )
    (engine := rank(daemon)).store(prompt("a", 10))
    daemon.wait_until_written()
    disk.fail("write hang")
    assert [engine.store(prompt(number, 40)).stored for number in range(10)] == [40] * 10
    assert engine.fetch(prompt("a", 10)) == 10
    assert daemon.counter("disk_skipped_entries") > 100
    assert daemon.stop() == 0


def test_entry_evicted_while_it_is_written_is_not_listed(daemon, disk, rank):
    engine = rank(daemon)
    disk.fail("write hang")
    engine.store(prompt("a", 40))
    until(disk.files)
    engine.store(prompt("b", 40))
    disk.mend()
    daemon.wait_until_written()
    assert (engine.fetch(prompt("a", 40)), errors(daemon)) == (0, set())


def test_rate_limit_holds_writes_back_until_the_stop(daemons, disk, rank):
    daemon = daemons.start(*disk.flags, "--disk-write-rate=4KiB/s")
    (engine := rank(daemon)).store(prompt("a", 10))
    daemon.wait_until_written()
    engine.store(prompt("b", 10))
    start = daemon.status()["uptime"]
    until(lambda: daemon.status()["uptime"] > start + 0.5)
    assert daemon.status()["disk"]["entries"] == 10
    restart(daemon)
    assert engine.fetch(prompt("b", 10)) == 10


def test_purge_and_epoch_reach_the_disk_for_good(daemons, daemon, disk, rank):
    ranks = [rank(daemon, namespace=name) for name in ("llama", "qwen")]
    for each in ranks:
        each.store(prompt("a", 5))
    restart(daemon)
    assert (
        kvd("purge", f"--run-dir={daemon.run_dir}", "--namespace=ll").stdout == "purged 5 entries\n"
    )
    daemon.kill()
    daemon.start()
    assert [each.fetch(prompt("a", 5)) for each in ranks] == [0, 5]
    daemon.purge()
    assert (disk.files(), ranks[1].fetch(prompt("a", 5))) == ([], 0)
    ranks[0].store(prompt("a", 5))
    daemon.stop()
    other = daemons.start(*disk.flags, "--cache-epoch=1")
    assert (rank(other, namespace="llama").fetch(prompt("a", 5)), disk.files()) == (0, [])


@pytest.mark.parametrize("fault", ["EIO", "hang"])
def test_purge_that_cannot_reach_the_files_takes_effect_says_so_and_can_be_repeated(
    daemons, disk, rank, fault
):
    daemon = daemons.start(*disk.flags, "--disk-timeout=200ms", variables=disk.variables)
    kept = rank(daemon)
    with rank(daemon, namespace="secret") as doomed:
        for each in (kept, doomed):
            each.store(prompt("a", 5))
    daemon.wait_until_written()
    disk.fail(f"write {fault}")
    purge = "purge", f"--run-dir={daemon.run_dir}", "--namespace=secret"
    assert "mend the disk, and purge again" in refusal(*purge)
    assert daemon.status()["pool"]["entries"] == daemon.status()["disk"]["entries"] == 5
    disk.mend()
    assert kvd(*purge).returncode == 0
    restart(daemon)
    assert (rank(daemon, namespace="secret").fetch(prompt("a", 5)), kept.fetch(prompt("a", 5))) == (
        0,
        5,
    )


def test_segment_that_cannot_be_read_at_one_start_is_kept_for_the_next(daemon, disk, rank):
    (engine := rank(daemon)).store(prompt("a", 5))
    daemon.stop()
    (index,) = disk.files("index")
    index.rename(aside := index.with_name("aside"))
    index.mkdir()
    daemon.start()
    assert (engine.fetch(prompt("a", 5)), errors(daemon)) == (0, {"read"})
    index.rmdir()
    aside.rename(index)
    restart(daemon)
    assert engine.fetch(prompt("a", 5)) == 5


def test_directory_is_one_daemons_and_other_files_in_it_are_left_alone(daemons, daemon, disk, rank):
    rank(daemon).store(prompt("a", 5))
    flags = f"--run-dir={daemons.directory / 'other'}", "--pool-size=1MiB", "--http=off"
    assert "in use by another kvd" in refusal("serve", *flags, *disk.flags)
    assert "go together" in refusal("serve", *flags, disk.flags[0])
    assert "cannot use the disk directory" in refusal(
        "serve", *flags, f"--disk-dir={daemon.log}", disk.flags[1]
    )
    (notes := disk.directory / "notes.index").write_text("mine")
    (disk.directory / f"kvd2-00000001-{0:016x}.blocks").touch()
    restart(daemon)
    assert "format 2 of another kvd" in daemon.log.read_text()
    daemon.stop()
    assert kvd("purge", flags[0], disk.flags[0]).returncode == 0
    assert disk.files() == [notes]


def test_directory_of_format_1_opens_whole(daemons, disk, rank, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "recorded/disk-1.tar.xz", tmp_path)
    shutil.copytree(tmp_path / "disk", disk.directory)  # owned by whoever runs this
    engine = rank(daemons.start(*disk.flags), Layout(2, 8, 1, 100, 16))
    engine.cache.load(engine.cache.lookup(prompt("a", 3), salt=b"salt").result(), range(3)).result()
    assert (engine.pages[:3].T == [1, 2, 3]).all()


def test_read_that_finds_no_descriptor_loses_no_entry(daemon, disk, rank):
    engine = rank(daemon)
    engine.store(prompt("a", 10))
    restart(daemon)
    disk.fail("read EMFILE")
    with pytest.raises(TransferFailed):
        engine.fetch(prompt("a", 10))
    disk.mend()
    assert engine.fetch(prompt("a", 10)) == 10


def test_one_hung_read_fails_only_its_own_load(daemons, disk, rank):
    daemon = daemons.start(
        *disk.flags, "--disk-timeout=1s", pool=40 * ENTRY, variables=disk.variables
    )
    engine = rank(daemon)
    for name in ("first", 0, 1, 2):
        engine.store(prompt(name, 15))
        daemon.wait_until_written()
    restart(daemon)
    disk.fail("read hang-first")
    hit = engine.cache.lookup(prompt("first", 15)).result()
    hung = engine.cache.load(hit, range(15))
    other = rank(daemon)
    names = itertools.cycle(range(3))
    until(lambda: other.fetch(prompt(next(names), 15)) == 15 and hung.done())
    assert isinstance(hung.exception(), TransferFailed)
    miss = engine.cache.lookup(prompt("first", 15)).result()
    assert (miss.blocks, miss.reason, errors(daemon)) == (0, "disk_timeout", {"timeout"})
    assert [other.fetch(prompt(name, 15)) for name in range(3)] == [15, 15, 15]
    disk.mend()
    until(lambda: not daemon.status()["disk"]["reads"])
    assert engine.fetch(prompt("first", 15)) == 15


def test_disk_on_which_every_read_hangs_is_left_out_until_one_ends(daemons, disk, rank):
    daemon = daemons.start(*disk.flags, "--disk-timeout=300ms", variables=disk.variables)
    engine = rank(daemon)
    for number in range(7):
        engine.store(prompt(number, 2))
    restart(daemon)
    disk.fail("read hang")
    lookups = [engine.cache.lookup(prompt(number, 2)) for number in range(6)]
    for lookup in lookups:
        with pytest.raises(TransferFailed):
            engine.load(lookup.result(), [b"", b""])
    until(lambda: engine.cache.lookup(prompt(6, 2)).result().reason == "disk_timeout")
    disk.mend()
    until(lambda: not daemon.status()["disk"]["reads"])
    assert [engine.fetch(prompt(number, 2)) for number in range(7)] == [2] * 7


def test_drive_that_fills_before_disk_size_goes_on_replacing_old_entries(daemons, disk, rank):
    programs.require_namespaces()
    disk.directory.mkdir()
    script = 'mount -t tmpfs -o size=12m none "$0" && exec "$@"'
    small_drive = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, disk.directory]
    daemon = daemons.start(*disk.flags, pool=40 * ENTRY, prefix=small_drive)
    engine = rank(daemon)
    for number in range(30):
        engine.store(prompt(number, 20))
        daemon.wait_until_written()
    hits = [engine.fetch(prompt(number, 20)) for number in (0, 24, 25, 26, 27, 28, 29)]
    assert hits == [0, 20, 20, 20, 20, 20, 20]


def test_drive_that_stays_full_does_not_empty_the_tier(daemons, rank):
    disk = FaultyDisk(daemons.directory / "disk", "16MiB")
    daemon = daemons.start(*disk.flags, variables=disk.variables)
    engine = rank(daemon)
    engine.store(prompt("a", 160))
    daemon.wait_until_written()
    disk.fail("write ENOSPC")
    engine.store(prompt("b", 48))
    daemon.wait_until_written()
    assert daemon.counter("disk_errors")["write"] == 3
    assert daemon.status()["disk"]["entries"] == 160 - 2 * 16


@pytest.mark.parametrize("whole_directory", [False, True])
def test_deleted_files_stop_counting_and_are_written_again(daemon, disk, rank, whole_directory):
    engine = rank(daemon)
    engine.store(prompt("hot", 10))
    daemon.wait_until_written()
    if whole_directory:
        shutil.rmtree(disk.directory)
    else:
        for path in disk.files():
            path.unlink()
    until(lambda: not daemon.status()["disk"]["used_bytes"])
    assert not daemon.status()["disk"]["entries"]
    assert engine.fetch(prompt("hot", 10)) == 10
    daemon.wait_until_written()
    second = f"--run-dir={daemon.run_dir}2", "--pool-size=1MiB", "--http=off", *disk.flags
    assert "in use by another kvd" in refusal("serve", *second)

    shutil.rmtree(disk.directory)  # and a write is the first to notice
    engine.store(prompt("later", 10))
    daemon.wait_until_written()
    assert engine.fetch(prompt("hot", 10)) == 10
    restart(daemon)
    assert [engine.fetch(prompt(name, 10)) for name in ("hot", "later")] == [10, 10]


def test_hung_read_keeps_only_its_own_slots(daemons, disk, rank):
    daemon = daemons.start(
        *disk.flags, "--disk-timeout=300ms", pool=40 * ENTRY, variables=disk.variables
    )
    engine = rank(daemon)
    hashes = prompt("a", 30)
    for part in (hashes[:4], prompt("between", 1), hashes[4:]):
        engine.store(part)
        daemon.wait_until_written()
    restart(daemon)
    disk.fail("read hang-first")
    with pytest.raises(TransferFailed):
        engine.fetch(hashes)
    until(lambda: daemon.status()["pool"]["pinned_bytes"] == 4 * ENTRY)
    assert engine.store(prompt("b", 40)).stored == 36
    disk.mend()
    until(daemon.is_quiet)
    assert engine.fetch(prompt("b", 36)) == 36


def test_lookups_during_a_purge_bring_nothing_back(daemons, rank):
    disk = FaultyDisk(daemons.directory / "disk", "256MiB")
    daemon = daemons.start(*disk.flags)
    engine = rank(daemon, Layout(1, 20_000, 1, 64, 16))
    hot = prompt("hot", 4)
    engine.store(hot)
    engine.cache.store(prompt("filler", 20_000), range(20_000)).result()
    daemon.wait_until_written()
    purge = engine.client.purge()
    assert engine.peek(hot) == 0  # sent right behind the purge
    while not purge.done():
        assert engine.peek(hot) == 0
    assert purge.result() == 20_004
    daemon.wait_until_written()
    assert (engine.peek(hot), daemon.status()["disk"]["entries"]) == (0, 0)
