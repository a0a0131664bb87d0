"""The last release's client, daemon and files, beside today's daemon."""

import os

import pytest
from support.daemons import free_port, kvd, refusal, until
from support.disks import FaultyDisk
from support.ranks import ENTRY, prompt
from support.released import Released

from kvd_client import Layout, TransferFailed, VersionMismatch, Want, tickets

pytestmark = pytest.mark.slow

CLIENT = """
import os, sys
from support.ranks import Rank, prompt
from kvd_client import Want, tickets

with Rank(sys.argv[1]) as near, Rank(sys.argv[2]) as far:
    assert near.fetch(prompt("from today's", 12)) == 10
    near.store(prompt("from the release", 10), tokens=range(160), extra_keys=[("image", 3)] * 10)
    assert far.fetch(prompt("from the release", 10)) == 10

    hashes = prompt("handed off", 5)
    wants = [Want(near.cache.namespace, hashes)]
    ticket = tickets.make(near.client.boot, os.urandom(16))
    assert not near.client.issue(ticket, wants).result().refusal
    hit = far.client.pull(ticket, wants).result()
    near.store(hashes)
    far.load(hit, hashes)

from kvd.cli.main import main
sys.argv = ["kvd", "status", "--run-dir", sys.argv[1]]
main()
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return Released(tmp_path_factory.mktemp("released"))


def test_released_client_is_served(daemons, rank, released):
    a = daemons.member()
    b = daemons.member(a)
    engine = rank(a)
    engine.store(prompt("from today's", 10))
    released.run(CLIENT, a.run_dir, b.run_dir)
    assert engine.fetch(prompt("from the release", 10)) == 10


def test_files_of_the_released_daemon_open_whole(daemons, rank, released):
    disk = FaultyDisk(daemons.directory / "disk")
    flags = [*disk.flags, f"--pool-file={daemons.directory / 'pool'}"]
    old = daemons.start(*flags, pool=40 * ENTRY, variables=released.variables)
    assert old.status()["version"] == "0.1.0"
    with rank(old) as engine:
        for number in range(4):
            engine.store(prompt(number, 20), salt=b"%d" % number, tokens=range(320))
            old.wait_until_written()
    assert old.stop() == 0

    config = daemons.directory / "kvd.toml"
    config.write_text('[tenants.all]\nmodel = "model"\nmax_age = "1h"')
    new = daemons.start(*flags, f"--config={config}", pool=40 * ENTRY)
    status = new.status()
    assert (status["pool"]["entries"], status["disk"]["entries"]) == (40, 80)
    engine = rank(new)
    for number in (3, 2, 1, 0):
        assert engine.fetch(prompt(number, 20), salt=b"%d" % number) == 20
    assert new.counter("copied_bytes")["disk_read"] == 40 * ENTRY
    assert not new.status()["tenants"][0]["used_bytes"]
    assert engine.client.purge(tenant="any salt").result() == 0
    assert engine.fetch(prompt(3, 20), salt=b"3") == 20
    assert engine.client.purge(model="model").result() == 80


def test_released_daemon_is_never_taken_to_have_purged_or_to_know_ages(daemons, rank, released):
    old = daemons.member(variables=released.variables)
    new = daemons.member(old, flags=["--max-age=1h"])
    writer = rank(old)
    writer.store(prompt("a", 5), tenant="salt")
    assert rank(new).fetch(prompt("a", 5)) == 0
    with pytest.raises(VersionMismatch, match="upgrade"):
        writer.client.purge(tenant="other salt").result()
    purge = "purge", "--cluster", "--tenant=salt"
    assert "too old" in refusal(*purge, f"--run-dir={old.run_dir}")
    assert f"not confirmed on 127.0.0.1:{old.port}" in refusal(*purge, f"--run-dir={new.run_dir}")
    assert "older kvd" in kvd("status", "--cluster", f"--run-dir={new.run_dir}").stdout
    assert writer.fetch(prompt("a", 5)) == 5


def test_released_daemon_is_not_trusted_with_pages_or_deadlines(daemons, rank, released):
    """It would ignore the fields that it does not know, and report success."""
    old = daemons.start(variables=released.variables)
    with pytest.raises(VersionMismatch, match="upgrade"):
        rank(old).store(prompt("a", 1), deadline=0.0)
    engine = rank(old)
    with pytest.raises(VersionMismatch, match="needs protocol 6"):
        engine.client.attach([engine.memory], Layout(1, 8, 1, 64, 1), "model", pages_per_block=2)


@pytest.mark.parametrize("holder_is_released", [False, True])
def test_released_daemon_is_a_peer(daemons, rank, released, holder_is_released):
    holders, askers = (released.variables, {}) if holder_is_released else ({}, released.variables)
    disk = FaultyDisk(daemons.directory / "disk")
    port = free_port()
    holder = daemons.member(port, flags=disk.flags, pool=40 * ENTRY, variables=holders)
    asker = daemons.member(holder, port=port, variables=askers)
    writer = rank(holder)
    reader = rank(asker)
    for name in ("on disk", "in the pool"):
        writer.store(prompt(name, 30))
        holder.wait_until_written()
    assert reader.fetch(prompt("in the pool", 30)) == 30
    assert reader.fetch(prompt("on disk", 30)) == 30

    hashes = prompt("handed off", 5)
    wants = [Want(writer.cache.namespace, hashes)]
    ticket = tickets.make(writer.client.boot, os.urandom(16))
    writer.client.issue(ticket, wants).result()
    hit = reader.client.pull(ticket, wants).result()
    writer.store(hashes)
    reader.load(hit, hashes)

    until(holder.is_quiet)
    holder.purge()
    writer.store(prompt("damaged", 40))
    holder.wait_until_written()
    holder.overwrite_pool(0, bytes(40 * ENTRY))
    with pytest.raises(TransferFailed):
        reader.fetch(prompt("damaged", 5))
    assert not holder.counter("refusals")["bad_request"]
    for daemon in (holder, asker):
        assert kvd("status", "--run-dir", daemon.run_dir).returncode == 0
