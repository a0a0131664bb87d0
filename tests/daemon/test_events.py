"""KV events from real daemons' own sockets."""

from contextlib import closing

import psutil
import pytest
import zmq
from support.daemons import refusal, until
from support.disks import FaultyDisk
from support.ranks import ENTRY, prompt
from support.routers import Subscriber

from kvd_client import Client, Layout, SharedMemory
from kvd_client.events import short


@pytest.fixture
def endpoints(daemons):
    return [f"ipc://{daemons.directory}/{name}" for name in ("events", "replay")]


@pytest.fixture
def flags(endpoints):
    return [f"--events={endpoints[0]}", f"--events-replay={endpoints[1]}"]


def store(engine, hashes, **keywords):
    return engine.store(hashes, tokens=[each[0] for each in hashes for _ in range(16)], **keywords)


def test_events_follow_stores_pulls_evictions_the_disk_a_pause_and_a_purge(
    daemons, rank, endpoints, flags
):
    a = daemons.member()
    b = daemons.member(
        a, flags=[*flags, *FaultyDisk(daemons.directory / "disk").flags], pool=20 * ENTRY
    )
    engine, mine, theirs = rank(b), prompt("mine", 15), prompt("theirs", 15)
    with Subscriber(*endpoints) as router:
        store(engine, mine[:5])
        store(engine, mine[5:], parent=mine[4], extra_keys=[["image", 3]] + [None] * 9)
        engine.store(prompt("no tokens", 2))
        until(
            lambda: router.read().overlap(mine, ["CPU"]) == router.overlap(mine, ["STORAGE"]) == 15
        )
        assert router.stored[0, short(mine[5])] == (
            short(mine[4]),
            [mine[5][0]] * 16,
            None,
            ["image", 3],
        )
        store(rank(a), theirs)
        engine.fetch(theirs)
        until(
            lambda: (
                (router.read().overlap(theirs, ["CPU"]), router.overlap(mine, ["CPU"])) == (15, 3)
            )
        )
        assert router.overlap(mine) == 15
        for change, count in [
            (engine.client.pause, 0),
            (engine.client.resume, 30),
            (engine.client.purge, 0),
        ]:
            change().result()
            until(lambda count=count: router.read().count() == count)
        assert router.topics == {b""}


def test_restart_clears_and_announces_what_survived_with_no_engine_attached(
    daemons, rank, endpoints, flags
):
    disk, pool_file = FaultyDisk(daemons.directory / "disk"), daemons.directory / "pool"
    daemon = daemons.start(*flags, *disk.flags, f"--pool-file={pool_file}")
    with rank(daemon) as engine:
        store(engine, hashes := prompt("a", 10))
    with Subscriber(*endpoints) as router:
        for lose, media in [([], {"CPU", "STORAGE"}), ([pool_file], {"STORAGE"}), (None, set())]:
            until(lambda: router.read().count())
            daemon.stop()
            for path in disk.files() if lose is None else lose:
                path.unlink()
            if lose is None:
                pool_file.unlink()
            clears = router.read().clears
            daemon.start()
            until(
                lambda clears=clears, media=media: (
                    router.read().clears > clears and router.media[0, short(hashes[-1])] == media
                )
            )


def test_models_have_their_own_topics_or_sockets_and_only_their_current_namespace(
    daemons, endpoints
):
    own = f"ipc://{daemons.directory}/qwen"
    daemon = daemons.start(
        "--events",
        endpoints[0],
        f"qwen={own}",
        "--events-topic=kv@pod@{model}",
        "--events-snapshot=300ms",
    )
    layout = Layout(1, 8, 1, 64, 16)
    with Client(daemon.run_dir) as client, SharedMemory(layout.nbytes) as memory:
        caches = [
            client.attach(memory, layout, f"{model} weights", label=model)
            for model in ("llama", "gemma", "qwen")
        ]
        for count, cache in enumerate(caches, 1):
            cache.store(prompt("a", count), range(count), tokens=range(16 * count)).result()
        with (
            Subscriber(endpoints[0], topic=b"kv@pod@gemma") as gemma,
            Subscriber(own) as qwen,
        ):  # neither asks for a replay
            until(lambda: (gemma.read().count(), qwen.read().count()) == (2, 3))
            assert (gemma.topics, qwen.topics) == ({b"kv@pod@gemma"}, {b"kv@pod@qwen"})
            caches[2].close().result()
            client.attach(memory, layout, "new weights", label="qwen").store(
                [b"new"], [0], tokens=range(16)
            ).result()
            until(lambda: qwen.read().overlap([b"new"]) and qwen.count() == 1)


@pytest.mark.slow
def test_endpoint_with_no_topic_stays_with_one_model_and_greets_a_late_subscriber(
    daemons, endpoints
):
    daemon = daemons.start(f"--events={endpoints[0]}", f"--pool-file={daemons.directory / 'pool'}")
    layout = Layout(1, 8, 1, 64, 16)
    with Client(daemon.run_dir) as client, SharedMemory(layout.nbytes) as memory:
        llama, gemma = (client.attach(memory, layout, model) for model in ("llama", "gemma"))
        for count, cache in enumerate([gemma, llama], 1):
            cache.store(prompt(count, count), range(count), tokens=range(16 * count)).result()
        assert "gemma has no events" in daemon.log.read_text()
        llama.close().result()
        daemon.stop()
        daemon.start()
        gemma.lookup([b"attaches it again"]).result()
        with Subscriber(endpoints[0]) as router:
            until(lambda: router.read().overlap(prompt(2, 2)) == router.count() == 2)


@pytest.mark.slow
def test_subscriber_that_never_reads_grows_nothing_and_gets_a_snapshot_when_it_does(
    daemons, rank, endpoints, flags
):
    daemon = daemons.start(*flags, pool=64 * 1000)
    engine, process, sizes = (
        rank(daemon, Layout(1, 100, 1, 64, 1024)),
        psutil.Process(daemon.process.pid),
        [],
    )
    with Subscriber(*endpoints) as router:
        # A new subscriber gets the kept snapshot, and a fresh one up to five seconds later. That
        # one takes memory once, which would count as growth if it came during the stores.
        until(lambda: router.read().clears >= 2)
        for number in range(450):
            engine.cache.store(
                prompt(number, 50), range(50), tokens=range(70_000, 70_000 + 50 * 1024)
            ).result()
            sizes.append(process.memory_info().rss)
        assert sizes[-1] - sizes[300] < 8 << 20
        clears = router.clears
        until(lambda: router.read().overlap(prompt(449, 50)) == 50 and router.count() == 1000)
        assert router.clears > clears


def test_daemon_can_call_a_router_that_listens(daemons, endpoints):
    with zmq.Context() as context, closing(context.socket(zmq.SUB)) as router:
        router.rcvtimeo = 30_000
        router.bind(endpoints[0])
        router.subscribe(b"")
        daemons.start(f"--events=llama=connect+{endpoints[0]}", "--events-topic={model}")
        assert router.recv_multipart()[0] == b"llama"


def test_events_are_off_unless_somebody_listens(daemon, rank):
    engine = rank(daemon)
    engine.peek(prompt("a", 1))
    assert not engine.client.wants_tokens
    with rank(daemon) as watcher:
        assert watcher.client.watch("model").result().events == []
        engine.peek(prompt("a", 1))
        assert engine.client.wants_tokens
        (stranger := rank(daemon, namespace="another")).peek(prompt("a", 1))
        assert not stranger.client.wants_tokens
    until(lambda: not (engine.peek(prompt("a", 1)) or engine.client.wants_tokens))


def test_bad_endpoints_are_refused(daemons, endpoints):
    for flags, message in [
        (["--events=5557"], "write tcp://HOST:PORT"),
        ([f"--events-replay={endpoints[1]}"], "needs --events"),
        (["--events", *endpoints], "two endpoints"),
        ([f"--events={endpoints[0]}/absent/socket"], "give --events a free endpoint"),
    ]:
        assert message in refusal(
            "serve",
            f"--run-dir={daemons.directory / 'x'}",
            "--pool-size=1MiB",
            "--http=off",
            *flags,
        )


def test_blocks_with_long_extra_keys_reach_a_late_watcher_in_several_batches(daemons, rank):
    engine = rank(daemons.start(), Layout(1, 600, 1, 64, 16))
    hashes = prompt("a", 600)
    for start in (0, 300):
        parent = hashes[start - 1] if start else None
        store(engine, hashes[start:][:300], parent=parent, extra_keys=[bytes(65_400)] * 300)
    announced = []
    while len(announced) < 600:
        events = engine.client.watch("model").result(30).events
        batch = [block_hash for event in events for block_hash in event.block_hashes]
        assert len(batch) * 65_400 < 4 << 20
        announced += batch
    assert announced == hashes
