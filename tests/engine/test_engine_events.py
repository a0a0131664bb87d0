"""KV events through the engine's own publisher, under vLLM's real scheduler."""

import msgspec
import pytest
from support.daemons import until
from support.made_up import fresh
from support.routers import Index
from vllm.distributed.kv_events import KVEventBatch

from kvd_client.events import short

pytestmark = pytest.mark.parametrize("overlap", [False])


def index_of(simulator):
    simulator.drain()
    index = Index()
    for batch in simulator.batches:
        data = msgspec.msgpack.encode(batch)
        assert msgspec.msgpack.decode(data, type=KVEventBatch).events
        for event in msgspec.msgpack.decode(data)[1]:
            index.apply(event)
    return index


def stored_events(simulator, medium):
    index = Index()
    for event in msgspec.to_builtins(
        [each for batch in simulator.batches for each in batch.events]
    ):
        if event["medium"] == medium:
            index.apply(msgspec.msgpack.decode(msgspec.msgpack.encode(event)))
    return index.stored


@pytest.mark.parametrize("kind", ["full", "window", "deltanet"])
def test_events_say_of_a_block_what_vllms_own_do_and_nothing_of_a_tail(engine, kind):
    subject = engine(events=True, kind=kind, chunk=32)
    params = subject.prefill(prompt := fresh(70), cache_salt="tenant")
    engine(kind=kind).generate(prompt, params=params, cache_salt="tenant")
    until(lambda: index_of(subject).count() == {"full": 4, "window": 7, "deltanet": 7}[kind])
    ours, vllms = stored_events(subject, "CPU"), stored_events(subject, "GPU")
    keys = [
        key for key in vllms if kind != "deltanet" or key[0] == 3
    ]  # vLLM joins states that are not adjacent
    assert keys and all(ours[key] == vllms[key] for key in keys)


def test_new_engine_announces_what_is_held_in_bounded_batches_without_a_request(engine):
    listener, writer = engine(events=True), engine(blocks=600, max_len=4096, chunk=4096)
    listener.drain()
    for _ in range(5):
        writer.generate(fresh(4000))
    late = engine(events=True)
    assert index_of(late).count() == 1250
    assert (
        max(sum(len(each.block_hashes) for each in batch.events) for batch in late.batches) <= 512
    )
    assert index_of(engine(events=True, kind="fp8")).count() == 0


def test_daemon_restart_withdraws_what_was_lost_and_not_the_engines_own_blocks(engine, daemons):
    daemon = daemons.start(f"--pool-file={daemons.directory / 'pool'}")
    subject = engine(daemon.run_dir, events=True)
    request = subject.add(fresh(70))
    until(lambda: index_of(subject).count() == 4)

    def has_met_daemon():
        """An engine hears of a new daemon only in a step, and one request may end too soon."""
        subject.generate(fresh(3))
        return daemon.status()["engines"]

    for lose, left in [(False, 4), (True, 0)]:
        daemon.stop()
        until(lambda: index_of(subject).count() == 0)
        if lose:
            (daemons.directory / "pool").unlink()
        daemon.start()
        until(has_met_daemon)
        until(lambda left=left: index_of(subject).count() == left)
    assert (index_of(subject).clears, index_of(subject).overlap(request.block_hashes, ["GPU"])) == (
        0,
        4,
    )


def test_vllms_own_clear_is_followed_by_our_blocks_and_a_connector_reset_withdraws_them(engine):
    subject, other = engine(events=True), engine(events=True)
    subject.generate(fresh(70))
    subject.forget_local_cache()
    subject.generate(fresh(3))
    until(lambda: (index_of(subject).clears, index_of(subject).count()) == (1, 4))
    subject.scheduler.reset_connector_cache()
    private = subject.add(fresh(40))
    until(
        lambda: (
            (index_of(subject).count(), index_of(subject).overlap(private.block_hashes)) == (2, 2)
        )
    )
    assert not index_of(other).media[0, short(private.block_hashes[0])]


def test_with_events_off_no_token_leaves_the_engine(engine, monkeypatch):
    subject, sent = engine(), []
    cache = subject.workers[0]._worker._current.storers[0]
    monkeypatch.setattr(
        cache,
        "store",
        lambda *a, store=cache.store, **k: sent.append(k["tokens"]) or store(*a, **k),
    )
    subject.generate(fresh(40))
    assert (sent, subject.batches) == ([None], [])


def test_engine_goes_idle_beside_a_neighbour_that_keeps_storing(engine):
    subject, neighbour = engine(events=True), engine()
    subject.add(fresh(40))

    def is_idle_after_a_store():
        neighbour.generate(fresh(20))
        subject.step()
        return not subject.busy

    until(is_idle_after_a_store)
