"""Real daemons on Soft-RoCE. `make test-rdma` runs this file inside the guest of guest.py."""

import ctypes
import os
import resource
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from support.daemons import SECRET, until
from support.ranks import ENTRY, content, prompt

from kvd_client import Layout, TransferFailed, Want, tickets

from .forked import ForkedDaemons

MIB = 1 << 20
POOL = 16 * MIB
LAYOUT = Layout(layers=4, blocks=256, heads=2, head_bytes=8192, block_tokens=16)
ADDRESSES = ["10.9.0.1:7471", "10.9.0.2:7471"]
PEER_TIMEOUT = 8
CAPABILITY_VERSION = 0x20080522


@pytest.fixture
def daemons():
    with ForkedDaemons() as group:
        (group.directory / "secret").write_text(SECRET)
        yield group


def flags_of(daemons, number):
    """Only the timeouts are unusual, since the guest is slow."""
    return [
        f"--listen={ADDRESSES[number]}",
        f"--secret-file={daemons.directory / 'secret'}",
        f"--peer-timeout={PEER_TIMEOUT}s",
        "--peer-lookup-timeout=8s",
    ]


class Pair:
    """With `own_adapters`, each daemon has one adapter, and all bytes cross the cable."""

    def __init__(self, daemons, rank, *flags, own_adapters=False):
        self.config = daemons.directory / "puller.toml"
        self.config.write_text(f'peer = "{ADDRESSES[0]}"')
        peers = [f"--peer={ADDRESSES[1]}", f"--config={self.config}"]
        self.holder, self.puller = (
            daemons.start(
                *flags_of(daemons, number),
                peers[number],
                *flags,
                pool=POOL,
                variables={"UCX_NET_DEVICES": f"rxe{number}:1"} if own_adapters else {},
            )
            for number in (0, 1)
        )
        self.writer = rank(self.holder, LAYOUT, timeout=60)
        self.reader = rank(self.puller, LAYOUT, timeout=60)
        self.wait_until_up()

    def wait_until_up(self):
        until(lambda: self.holder.peer_states() == self.puller.peer_states() == ["up"], 120)

    def store(self, blocks):
        hashes = prompt(os.urandom(8), blocks)
        self.writer.store(hashes)
        return hashes

    def pull(self, blocks=32):
        assert self.reader.fetch(self.store(blocks)) == blocks

    def begin_pull(self, hashes):
        """Return its load once some of its bytes have crossed the cable."""
        before = bytes_on_the_cable()
        hit = self.reader.cache.lookup(hashes).result(30)
        assert hit.blocks == len(hashes)
        load = self.reader.cache.load(hit, range(len(hashes)))
        until(lambda: bytes_on_the_cable() > before + ENTRY)
        return load


def netem(action, *impairment):
    """Of the direction in which the holder's bytes flow."""
    subprocess.run(["tc", "qdisc", action, "dev", "eth0", "root", "netem", *impairment], check=True)


@contextmanager
def cable(*impairment):
    netem("add", *impairment)
    try:
        yield
    finally:
        netem("delete")


def bytes_on_the_cable():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def packets_by_adapter():
    counters = sorted(Path("/sys/class/infiniband").glob("*/ports/1/hw_counters/sent_pkts"))
    return [int(counter.read_text()) for counter in counters]


def pinned_bytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.partition("VmPin:")[2].split()[0]) << 10


def limit_memlock():
    """Root may exceed the limit, so this process also gives up its capabilities."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    none = (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0


def test_daemons_with_ordinary_flags_find_and_use_both_adapters(daemons, rank):
    pair = Pair(daemons, rank)
    pair.pull()
    (peer,) = pair.puller.status()["peers"]
    assert {"rc_verbs/rxe0:1", "rc_verbs/rxe1:1"} <= set(peer["transport"].split(","))

    pinned = [pinned_bytes(daemon) for daemon in (pair.holder, pair.puller)]
    before = packets_by_adapter()
    for _ in range(3):
        pair.pull(128)
    packets = 3 * 128 * ENTRY // 4096
    sent = [after - earlier for after, earlier in zip(packets_by_adapter(), before, strict=True)]
    assert min(sent) > packets / 4
    assert [pinned_bytes(daemon) for daemon in (pair.holder, pair.puller)] == pinned

    hashes = prompt("the other way", 8)
    pair.reader.store(hashes)
    assert pair.writer.fetch(hashes) == 8
    _, report = daemons.command("doctor", f"--run-dir={pair.puller.run_dir}")
    assert "RDMA on rxe0:1, rxe1:1" in report
    assert "is up over rc_verbs" in report


@pytest.mark.parametrize("flags", [["--require-rdma"], ["--require-rdma", "--encrypt"]])
def test_hand_off_is_streamed_and_redeemed(daemons, rank, flags):
    pair = Pair(daemons, rank, *flags)
    hashes = prompt("handed off", 80)
    wants = [Want(pair.writer.cache.namespace, hashes)]
    ticket = tickets.make(pair.writer.client.boot, os.urandom(16))
    assert pair.writer.client.issue(ticket, wants, decoder=ADDRESSES[1]).result(30).is_streamed
    pair.writer.store(hashes[:70])
    until(lambda: pair.puller.counter("copied_bytes")["pull"] == 70 * ENTRY)
    hit = pair.reader.client.pull(ticket, wants).result(30)
    pair.writer.store(hashes)
    pair.reader.load(hit, hashes)


def test_holder_that_is_frozen_killed_restarted_or_dropped(daemons, rank):
    pair = Pair(daemons, rank, "--grace-time=1s", own_adapters=True)
    pair.pull()

    # The reads are one-sided, so they need nothing of the holder's process.
    hashes = pair.store(16)
    with cable("rate", "4mbit"):
        load = pair.begin_pull(hashes)
        with pair.holder.frozen():
            assert not load.done()
            load.result(60)
    assert (pair.reader.pages[15] == content(hashes[15], LAYOUT)).all()
    pair.wait_until_up()

    with cable("rate", "2mbit"):
        load = pair.begin_pull(pair.store(64))
        pair.holder.kill()
    with pytest.raises(TransferFailed):
        load.result(60)
    pair.holder.start()
    pair.wait_until_up()
    pair.pull()

    # The puller alone closes its endpoint.
    named = pair.config.read_text()
    pair.config.write_text("")
    pair.puller.reload()
    until(lambda: not pair.puller.peer_states())
    pair.config.write_text(named)
    pair.puller.reload()
    pair.wait_until_up()
    pair.pull()


def test_holder_outlives_a_puller_that_is_killed(daemons, rank):
    pair = Pair(daemons, rank, own_adapters=True)
    with cable("rate", "2mbit"):
        pair.begin_pull(pair.store(64))
        pair.puller.kill()
    until(pair.holder.is_quiet, 60)
    pair.puller.start()
    pair.wait_until_up()
    pair.pull()


def test_bytes_that_come_after_the_timeout_spoil_no_block(daemons, rank):
    pair = Pair(daemons, rank, own_adapters=True)
    pair.pull(1)
    own = prompt("the puller's own", 200)
    with cable("rate", "400kbit"):
        load = pair.begin_pull(pair.store(128))
        with pytest.raises(TransferFailed):
            load.result(120)
        stored = pair.reader.store(own).stored  # It needs the pull's slots, if those are free.
        assert stored
        netem("change", "rate", "1gbit")
        until(pair.puller.is_quiet, 240)
        time.sleep(2)
    assert pair.reader.fetch(own) == stored
    pair.wait_until_up()
    pair.pull()


def test_low_memlock_stops_the_start_with_the_fix(daemons):
    flags = [f"--run-dir={daemons.directory / 'low'}", f"--pool-size={POOL}", *flags_of(daemons, 0)]
    status, output = daemons.command("serve", "--http=off", *flags, before=limit_memlock)
    assert status == 1
    assert "must lock 544 MiB of memory, and the limit is 8 MiB; set LimitMEMLOCK" in output
    status, report = daemons.command("doctor", *flags, before=limit_memlock)
    assert status == 1
    assert "RDMA must lock 544 MiB" in report


def test_adapters_that_ucx_cannot_use_are_not_taken_for_rdma(daemons, rank):
    """The UCX in the wheel has only TCP."""
    wheel = {"RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY": "false"}
    plain = daemons.start(*flags_of(daemons, 0), variables=wheel)
    # UCX finds no TCP route from one end of the cable to the other, since both are local.
    flags = [*flags_of(daemons, 0), "--listen=10.9.0.1:7472", f"--peer={ADDRESSES[0]}"]
    strict = daemons.start(*flags, "--require-rdma")
    until(lambda: strict.peer_states() == ["no_rdma"], 60)
    _, report = daemons.command("doctor", f"--run-dir={plain.run_dir}")
    assert "UCX does not use rxe0, rxe1" in report
    assert strict.stop() == 0

    lenient = daemons.start(*flags)
    until(lambda: lenient.peer_states() == ["up"], 60)
    rank(plain, LAYOUT, timeout=60).store(prompt("over TCP", 8))
    assert rank(lenient, LAYOUT, timeout=60).fetch(prompt("over TCP", 8)) == 8
    _, report = daemons.command("doctor", f"--run-dir={lenient.run_dir}")
    assert "is reached over tcp/" in report
