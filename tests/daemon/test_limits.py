"""Real use fits well within the limits, and what goes beyond them harms nobody else."""

import socket
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from msgspec import msgpack
from support.daemons import kvd, until
from support.ranks import prompt
from support.raw import Raw

from kvd.server import limits
from kvd_client import (
    BadRequest,
    Client,
    Layout,
    Namespace,
    Overloaded,
    SharedMemory,
    Want,
    paths,
    tickets,
    wire,
)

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


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def peak_memory(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def test_small_message_cannot_take_much_memory(daemon):
    namespace = {"name": "m", "block_tokens": 16}
    namespace["segments"] = [{"layers": 65536, "heads": 32768, "head_bytes": 1}]
    ticket = tickets.make(daemon.status()["boot"], bytes(16))
    issue = {"type": "issue", "ticket": ticket, "groups": [{"namespace": namespace, "hashes": []}]}
    store = {"type": "store", "attachment": 1, "boot": None, "hashes": [], "block_ids": []}
    requests = {
        "layers x heads": issue,
        "extra_keys": store | {"extra_keys": [[]] * (4 << 20)},
        "tokens": store | {"tokens": [0] * (8 << 20)},
    }
    before = peak_memory(daemon)
    with closing(Raw(daemon)) as client:
        for cause, request in requests.items():
            _, reply = client.ask(msgpack.encode((1, request)))
            assert reply["code"] == "bad_request"
            assert cause in reply["message"]
    assert peak_memory(daemon) - before < 48 << 20


@pytest.mark.parametrize(
    ("extra_keys", "cause"),
    [
        ([nested(17)], "nested at most 16 deep"),
        ([nested(500)], "nested at most 16 deep"),
        ([[[]] * 60_000] * 20, "may hold 1048576 values"),
    ],
    ids=["deep", "very deep", "many"],
)
def test_extra_keys_beyond_their_limits_are_refused_whole(daemon, rank, extra_keys, cause):
    engine = rank(daemon)
    hashes = prompt("a", len(extra_keys))
    tokens = range(16 * len(hashes))
    with pytest.raises(BadRequest, match=cause):
        engine.store(hashes, tokens=tokens, extra_keys=extra_keys)
    assert not daemon.status()["pool"]["used_bytes"]
    stored = engine.store(hashes, tokens=tokens, extra_keys=[nested(16)] * len(hashes))
    assert stored.stored == len(hashes)


def test_lookup_and_copy_with_too_many_parts_are_refused(daemon, rank):
    engine = rank(daemon, Layout(1, 80, 65536, 1, 16, head_stride=2))
    with pytest.raises(BadRequest, match="at most 64 blocks at a time"):
        engine.cache.store(prompt("a", 65), range(65)).result()
    hashes = [number.to_bytes(3) for number in range(wire.MAX_BLOCKS)]
    wants = [Want(Namespace.of("model", TINY, group), hashes) for group in range(9)]
    with pytest.raises(BadRequest, match="the limit is 1048576"):
        engine.client.lookup(wants).result()
