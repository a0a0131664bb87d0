"""Real use fits well within the limits, and what goes beyond them harms nobody else."""

import socket
from contextlib import ExitStack, closing

import psutil
import pytest
from msgspec import msgpack
from support.daemons import kvd, until
from support.ranks import prompt
from support.raw import Raw

from kvd.server import limits
from kvd_client import Client, Layout, Overloaded, SharedMemory, Want, paths, wire

pytestmark = pytest.mark.slow

TINY = Layout(1, 8, 1, 64, 16)


def test_million_token_prompt_from_64_workers(daemons):
    blocks, daemon = 62_500, daemons.start()
    hashes, shape = prompt("a", blocks), (1, blocks, 1, 1, 16)
    with ExitStack() as stack:
        memory = stack.enter_context(SharedMemory(blocks))
        clients = [stack.enter_context(Client(daemon.run_dir)) for _ in range(64)]
        caches = [each.attach(memory, Layout(*shape), "model") for each in clients]
        assert (
            caches[0].store(hashes, range(blocks), tokens=range(16 * blocks)).result().stored
            == blocks
        )
        hit = caches[0].lookup(hashes, readers=64).result()
        assert hit.tokens == 1_000_000
        assert [load.result(60) for load in [each.load(hit, range(blocks)) for each in caches]] == [
            None
        ] * 64
        assert daemon.is_quiet()


def test_client_beyond_the_limit_is_refused_until_one_leaves(daemon):
    with ExitStack() as stack:
        for number in range(limits.CLIENTS):
            while True:  # the fixture's own client may not have gone yet
                lifeline = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                lifeline.connect(str(daemon.run_dir / paths.LIFELINE))
                lifeline.send(msgpack.encode((1, wire.Hello(1, 1, b"session %d" % number))))
                if b"welcome" in lifeline.recv(999):
                    break
        with pytest.raises(Overloaded, match="512 clients"):
            Client(daemon.run_dir)
        assert kvd("pause", "--run-dir", daemon.run_dir).returncode == 0
        patient = stack.enter_context(Client(daemon.run_dir, required=False))
        lifeline.close()
        until(lambda: patient.ping().exception(30) is None)


def test_hits_beyond_the_limit_are_refused_for_that_client_alone(daemons, rank):
    daemon = daemons.start("--pin-timeout=10m")
    greedy, other = rank(daemon, TINY), rank(daemon, TINY)
    other.store(hashes := prompt("a", 2))
    hits = [greedy.cache.lookup(hashes).result() for _ in range(limits.HITS)]
    with pytest.raises(Overloaded, match="16384 open hits"):
        greedy.cache.lookup(hashes).result()
    assert other.fetch(hashes) == 2
    hits[0].release()
    assert greedy.fetch(hashes) == 2


def test_blocks_in_hits_are_limited_too(daemons, rank):
    daemon = daemons.start("--pin-timeout=10m")
    engine, hashes = rank(daemon, TINY), [number.to_bytes(3) for number in range(wire.MAX_BLOCKS)]
    engine.store(hashes[:1])
    lookups = [engine.cache.lookup(hashes) for _ in range(limits.BLOCKS // wire.MAX_BLOCKS + 1)]
    assert [type(each.exception(30)) for each in lookups[-2:]] == [type(None), Overloaded]


def test_jobs_beyond_the_limit_are_refused_at_once(daemons, rank):
    engine = rank(daemons.start(pool="64MiB"))
    engine.store(hashes := prompt("a", 512))
    hit = engine.cache.lookup(hashes, readers=99999).result()
    loads = [engine.cache.load(hit, range(512)) for _ in range(2 * limits.JOBS)]
    engine.client.ping().result(60)
    refusals = [each.exception() for each in loads if each.done() and each.exception()]
    assert refusals and all("4096 queued jobs" in str(each) for each in refusals)


def test_attachments_are_limited(daemon):
    with Client(daemon.run_dir) as client, SharedMemory(TINY.nbytes) as memory:
        for _ in range(limits.ATTACHMENTS):
            client.attach(memory, TINY, "model")
        with pytest.raises(Overloaded, match="256 attachments"):
            client.attach(memory, TINY, "model")


def test_client_that_never_reads_is_cut_off_and_grows_nothing(daemon, rank):
    engine, process = rank(daemon), psutil.Process(daemon.process.pid)
    engine.store(hashes := prompt("a", 8))
    lookup, sizes = [Want(engine.cache.namespace, hashes)], []
    with closing(Raw(daemon)) as deaf:
        for _ in range(3):
            for number in range(15_000):
                deaf.dealer.send(
                    msgpack.encode(
                        (1, wire.Status() if number % 2 else wire.Lookup(number, lookup))
                    )
                )
            assert engine.fetch(hashes) == 8
            sizes.append(process.memory_info().rss)
        assert "takes no more replies" in daemon.log.read_text()
        assert daemon.is_quiet()
    assert sizes[2] - sizes[1] < 2 << 20
