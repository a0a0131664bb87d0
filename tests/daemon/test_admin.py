"""Pause, resume, purge and the cache epoch."""

import pytest
from support.daemons import kvd, refusal, until
from support.ranks import prompt

from kvd_client import KvdError, Stored, TransferFailed


def test_pause_stops_everything_even_across_a_restart_and_resume_loses_nothing(daemons, rank):
    a = daemons.member()
    engine, remote = rank(a), rank(daemons.member(a))
    engine.store(hashes := prompt("a", 3))
    hit = engine.cache.lookup(hashes).result()
    assert kvd("pause", "--run-dir", a.run_dir).returncode == 0
    with pytest.raises(TransferFailed, match="paused"), hit:
        engine.load(hit, hashes)
    assert engine.cache.lookup(hashes).result().reason == "paused"
    assert engine.store(prompt("b", 3)) == Stored(0, 0, 3, "paused")
    assert remote.fetch(hashes) == 0
    assert "PAUSED" in kvd("status", "--run-dir", a.run_dir).stdout
    assert "kvd_paused 1.0" in a.get("/metrics")
    assert kvd("resume", "--run-dir", a.run_dir).returncode == 0
    assert (engine.fetch(hashes), remote.fetch(hashes)) == (3, 3)
    for switch, stored in [(engine.client.pause, 0), (engine.client.resume, 3)]:
        switch().result()
        a.kill()
        a.start()
        assert engine.store(hashes).stored == stored


def test_purge_takes_one_namespace_with_its_salts_or_all(daemon, rank):
    ranks, hashes = (
        [rank(daemon, namespace=name) for name in ("llama", "llama-2", "qwen")],
        prompt("a", 3),
    )
    for each in ranks:
        each.store(hashes)
        each.store(hashes, salt=b"adapter")
    purge = "purge", "--run-dir", daemon.run_dir
    assert "2 namespaces start with 'll'" in refusal(*purge, "--namespace=ll")
    assert "0 namespaces" in refusal(*purge, "--namespace=gemma")
    assert (
        kvd(*purge, "--namespace=llama").stdout
        == kvd(*purge, "--namespace=q").stdout
        == "purged 6 entries\n"
    )
    assert [each.fetch(hashes) for each in ranks] == [0, 3, 0]
    assert kvd(*purge).stdout == "purged 6 entries\n"
    assert daemon.status()["pool"]["used_bytes"] == 0


def test_purges_amid_stores_loads_and_pulls_on_both_sides(daemons, rank):
    a = daemons.member(pool="64MiB")
    b = daemons.member(a, pool="64MiB")
    writer, reader, failures = rank(a), rank(b), 0
    for number in range(30):
        writer.store(hashes := prompt(number, 100))
        stores = [
            each.cache.store(prompt(f"other {number}", 100), range(100))
            for each in (writer, reader)
        ]
        hit = reader.cache.lookup(hashes).result()
        purge = [writer, reader][number % 2].client.purge()
        assert all(each.result(30).stored == 100 for each in stores)
        try:
            reader.load(hit, hashes[: hit.blocks])
        except KvdError:
            failures += 1
        purge.result(30)
    assert failures
    assert not b.counter("checksum_failures")
    daemons.wait_until_quiet()
    for each in (writer, reader):
        each.client.purge().result()
    until(lambda: not any(each.status()["pool"]["used_bytes"] for each in (a, b)))


def test_peers_of_another_epoch_share_nothing(daemons, rank):
    a = daemons.member(flags=["--cache-epoch=monday"])
    rank(a).store(prompt("a", 3))
    same, other = (
        daemons.member(a, flags=[f"--cache-epoch={epoch}"]) for epoch in ("monday", "tuesday")
    )
    assert (rank(same).fetch(prompt("a", 3)), rank(other).fetch(prompt("a", 3))) == (3, 0)
    assert (
        "cache_epoch is 'monday' on the peer and 'tuesday' here"
        in kvd("status", "--run-dir", other.run_dir).stdout
    )
