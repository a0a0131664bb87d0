"""The connector under vLLM's real scheduler, with a real daemon."""

import random
from contextlib import closing

import pytest
from support.daemons import until
from support.made_up import BLOCK, continuation, fresh
from support.simulator import Simulator, make_config
from vllm.config import KVTransferConfig
from vllm.lora.request import LoRARequest
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus

from kvd.bench import vllm_server
from kvd_client import PendingHit, wire


def expected_hit(prompt_tokens, stored_tokens, local_tokens=0):
    local = min(local_tokens, prompt_tokens - 1) // BLOCK * BLOCK
    stored = min(min(stored_tokens, prompt_tokens) // BLOCK * BLOCK, prompt_tokens - 1)
    return stored if stored - local >= BLOCK else local


@pytest.mark.parametrize("chunk", [7, 16, 37, 256])
def test_every_length_around_block_edges_against_every_local_hit(engine, chunk):
    writer, reader = engine(chunk=chunk), engine(chunk=chunk)
    for length in (1, 15, 16, 17, 31, 32, 33, 47, 48, 49, 80, 81):
        for local in range(0, length + 1, BLOCK):
            prompt = fresh(length)
            if local:
                reader.generate(prompt[:local])
            writer.generate(prompt)
            assert reader.generate(prompt, 3) == expected_hit(length, length, local)


def test_decoded_blocks_are_stored_but_not_the_last_token_sampled(engine):
    writer, reader = engine(), engine()
    for answer in range(10, 32):
        prompt = fresh(20)
        writer.generate(prompt, answer)
        next_turn = prompt + continuation(prompt, answer) + fresh(20)
        assert reader.generate(next_turn) == (20 + answer - 1) // BLOCK * BLOCK


def test_preemption_at_each_step_stores_and_loads_only_whole_blocks(engine):
    writer, reader = engine(chunk=13, prefix_caching=False), engine()
    resumed_from_kvd = 0
    for steps in range(1, 22):
        request = writer.add(prompt := fresh(55), 14)
        writer.run_until(lambda request=request: writer.computed[request.request_id])
        for _ in range(steps - 1):
            writer.step()
        writer.preempt(request)
        writer.drain()
        assert writer.cached(request) == 0
        resumed_from_kvd += (
            request.num_preemptions and writer.computed[request.request_id].count(0) == 1
        )
        assert reader.generate(prompt + continuation(prompt, 14)) == 64
    assert resumed_from_kvd >= 5


def test_local_hit_restores_the_daemons_copy(engine, daemon):
    first = engine(daemon.run_dir)
    first.generate(prompt := fresh(70))
    daemon.kill()
    daemon.start()
    until(lambda: first.generate(prompt) == 64 and daemon.status()["pool"]["entries"] == 4)
    assert engine().generate(prompt) == 64


@pytest.mark.parametrize("late", ["lookup", "load", "store", None])
def test_abort_at_every_step_with_late_and_repeated_replies(engine, relay, daemon, late):
    writer, victim, reader = engine(), engine(chunk=24), engine()
    stages = set()
    for steps in range(14):
        prompt = fresh(100)
        writer.generate(prompt[:50])
        relay.delay.add(late)
        request = victim.add(prompt, 5)
        for _ in range(steps):
            victim.step()
        stages.add(request.status)
        victim.abort(request)
        for _ in range(3):
            victim.step()
        relay.delay.clear()
        victim.drain()
        until(daemon.is_quiet)
        assert reader.generate(prompt) >= 48
        assert victim.generate(prompt) == 96
    reached = {"lookup": RequestStatus.WAITING, "load": RequestStatus.WAITING_FOR_REMOTE_KVS}
    assert reached.get(late, RequestStatus.RUNNING) in stages


def test_two_full_hits_that_together_fill_the_engine(engine):
    writer, reader = engine(), engine(blocks=17, max_len=160)
    prompts = [fresh(8 * BLOCK), fresh(8 * BLOCK)]
    for prompt in prompts:
        writer.generate(prompt)
    requests = [reader.add(prompt, 20) for prompt in prompts]
    reader.drain()
    assert [reader.cached(request) for request in requests] == [8 * BLOCK - 1] * 2


def test_slow_store_keeps_its_blocks_from_the_next_request(engine, relay):
    writer = engine(blocks=13, max_len=96)
    relay.delay.add("store")
    first = writer.add(prompt := fresh(70))
    writer.run_until(first.is_finished)
    for _ in range(3):  # enough to write over every block that is free
        writer.run_until(writer.add(fresh(90)).is_finished)
    assert writer.blocks_in_use == 6  # the limit
    assert writer.connector.has_pending_push_work() and writer.connector.has_pending_block_frees()
    relay.delay.clear()
    writer.drain()
    assert engine().generate(prompt) == 64


def test_load_past_its_deadline_is_recomputed_elsewhere_and_its_late_write_harms_nothing(
    engine, relay, daemon
):
    engine().generate(prompt := fresh(70))
    reader = engine(blocks=13, max_len=96, copy_timeout=0.5)
    relay.delay.add("load")
    request = reader.add(prompt, 3)
    reader.run_until(lambda: not reader.busy)
    assert reader.cached(request) == 0
    assert reader.blocks_in_use >= 4
    other = reader.add(fresh(80), 10)
    reader.run_until(lambda: other.num_output_tokens)
    relay.delay.clear()
    until(lambda: daemon.counter("copied_bytes")["load"])
    while reader.blocks_in_use:  # an idle engine hears of the copy's end only with its next request
        reader.add(fresh(3))
        reader.run_until(lambda: not reader.busy)
    assert reader.cached(other) == 0


def test_failed_load_is_recomputed_and_stored_again(engine, relay, daemon):
    engine().generate(prompt := fresh(70))
    reader = engine()
    relay.delay.add("load")
    request = reader.add(prompt, 3)
    reader.run_until(lambda: "load" in relay.seen)
    daemon.kill()
    relay.delay.clear()
    daemon.start()
    reader.drain()
    assert reader.cached(request) == 0
    until(lambda: reader.generate(prompt) and daemon.status()["pool"]["entries"])
    assert engine().generate(prompt) == 64


def test_opting_out_of_recompute_fails_the_request_and_stores_nothing(engine, relay, daemon):
    engine().generate(prompt := fresh(70))
    reader = engine(recompute=False)
    relay.delay.add("load")
    request = reader.add(prompt, 3)
    reader.run_until(lambda: "load" in relay.seen)
    relay.seen.clear()
    daemon.kill()
    daemon.start()
    until(lambda: reader.connector._scheduler._client.boot)
    reader.drain()
    assert request.status == RequestStatus.FINISHED_ERROR
    assert "store" not in relay.seen


def test_failed_load_inside_multi_connector_is_recomputed_too(daemon, tmp_path):
    config = make_config(tmp_path, daemon.run_dir)
    children = {"connectors": [vllm_server.connector(daemon.run_dir)]}
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
    )
    with closing(Simulator(config)) as multi:
        assert multi.scheduler.recompute_kv_load_failures
        assert multi.prefill(fresh(70)) is None


def test_silent_daemon_costs_one_deadline_and_gets_no_new_work(engine, relay):
    engine().generate(prompt := fresh(70))
    reader = engine(lookup_timeout=0.5)
    relay.delay.add("lookup")
    until(lambda: relay.seen.count("describe") == 2)
    relay.seen.clear()
    assert [reader.generate(fresh(70)) for _ in range(5)] == [0] * 5
    assert until(lambda: len(relay.seen) >= 3 and relay.seen) == ["lookup", "ping", "release"]
    relay.delay.clear()
    until(lambda: reader.forget_local_cache() or reader.generate(prompt) == 64)


def test_slow_daemon_gets_a_millisecond_a_step_however_many_requests_wait(
    engine, relay, monkeypatch
):
    subject, waits, wait = engine(), [], PendingHit.wait
    running = subject.add(fresh(3), 50)
    relay.delay.add("lookup")
    waiting = [subject.add(fresh(70)) for _ in range(50)]
    monkeypatch.setattr(
        PendingHit, "wait", lambda self, timeout: waits.append(timeout) or wait(self, timeout)
    )
    while not running.is_finished():
        subject.step()
        assert sum(waits) <= 0.001
        waits.clear()
    assert not any(subject.computed[each.request_id] for each in waiting)
    relay.delay.clear()
    subject.drain()


def test_vllms_own_reset_succeeds_and_spares_the_blocks_that_copies_hold(engine, relay):
    subject = engine(copy_timeout=0.3)
    relay.delay.add("store")
    subject.add(prompt := fresh(70))
    subject.run_until(lambda: not subject.busy)
    assert subject.scheduler.reset_prefix_cache()
    assert subject.blocks_in_use == 4
    relay.delay.clear()
    until(lambda: subject.step() or subject.blocks_in_use == 0)
    assert engine().generate(prompt) == 64


def test_engine_with_no_protocol_version_in_common_serves_uncached_and_says_so(
    engine, monkeypatch, engine_log
):
    with monkeypatch.context() as patch:
        patch.setattr(wire, "OLDEST_VERSION", 90)
        patch.setattr(wire, "NEWEST_VERSION", 90)
        subject, prompt = engine(prefix_caching=False), fresh(70)
        assert [subject.generate(prompt) for _ in range(2)] == [0, 0]
    assert "upgrade the daemon" in engine_log.text
    until(lambda: subject.generate(prompt) == 64)


def test_engine_runs_without_a_daemon_and_caches_once_it_appears(engine, daemon):
    daemon.stop()
    early = engine(daemon.run_dir)
    assert early.generate(prompt := fresh(70)) == 0
    daemon.start()
    early.generate(other := fresh(70))
    assert (engine().generate(other), engine().generate(prompt)) == (64, 0)


def test_steps_without_work_send_nothing(engine, relay):
    quiet = engine()
    assert quiet.generate(fresh(3), 10) == 0
    assert until(lambda: relay.seen) == ["describe"]


def test_long_queue_pins_only_its_head_and_renews_the_pins(engine, daemons):
    daemon = daemons.start("--pin-timeout=2s")
    writer, reader = engine(daemon.run_dir), engine(daemon.run_dir, blocks=512)
    prompts = [fresh(33) for _ in range(100)]
    for prompt in prompts:
        writer.generate(prompt)
    before = daemon.status()
    requests = [reader.add(prompt) for prompt in prompts]
    reader.scheduler.max_num_active_reqs = 0
    reader.run_until(lambda: daemon.status()["uptime"] > before["uptime"] + 3)
    assert (
        daemon.status()["hits"] == daemon.counter("lookups") - before["counters"]["lookups"] == 16
    )
    reader.scheduler.max_num_active_reqs = 4
    reader.drain()
    assert [reader.cached(request) for request in requests] == [32] * 100
    assert daemon.counter("expired_pins") == 0


def test_expired_hit_is_looked_up_again(engine, daemons):
    daemon = daemons.start("--pin-timeout=1s")
    engine(daemon.run_dir).generate(prompt := fresh(70))
    reader = engine(daemon.run_dir)
    request = reader.add(prompt)
    until(lambda: daemon.counter("expired_pins"))
    reader.drain()
    assert reader.cached(request) == 64


def test_requests_that_must_not_hit_do_not(engine):
    writer, reader = engine(), engine(prefix_caching=False)
    writer.generate(prompt := fresh(70))
    assert reader.generate(prompt, cache_salt="tenant") == 0
    assert reader.generate(prompt, skip_reading_prefix_cache=True) == 0
    adapter = LoRARequest("adapter", 1, "no such directory")
    assert [reader.generate(prompt, lora_request=adapter) for _ in range(2)] == [0, 0]
    assert reader.generate(prompt) == 64


def test_nothing_from_before_a_reset_hits_after_it(engine):
    subject = engine(chunk=20)
    subject.generate(before := fresh(70))
    straddling = subject.add(during := fresh(70))
    subject.run_until(lambda: subject.computed[straddling.request_id])
    subject.scheduler.reset_connector_cache()
    subject.drain()
    subject.forget_local_cache()
    assert (subject.generate(before), subject.generate(during)) == (0, 0)
    subject.forget_local_cache()
    assert subject.generate(before) == 64


def test_forward_pass_that_raises_stores_nothing(engine, relay):
    crashing = engine()
    crashing.add(prompt := fresh(70))
    crashing.forward_error = MemoryError()
    with pytest.raises(MemoryError):
        crashing.drain()
    crashing.close()
    assert "store" not in relay.seen
    assert engine().generate(prompt) == 0


@pytest.mark.parametrize("overlap", [False])  # vLLM has no async scheduling with this drafter
def test_rejected_ngram_drafts_are_never_stored(engine):
    writer, randomness = engine(drafter="ngram"), random.Random(0)
    request = writer.add(prompt := fresh(20), 100)
    right = continuation(prompt, 110)
    while not request.is_finished():
        writer.step()
        drafts = [
            token + (randomness.random() < 0.4) for token in right[request.num_output_tokens :][:3]
        ]
        writer.scheduler.update_draft_token_ids(DraftTokenIds([request.request_id], [drafts]))
    writer.drain()
    assert len(writer.computed[request.request_id]) > 130
    assert engine().generate(prompt + right[:100]) == 112


def test_random_traffic_on_a_small_engine_and_a_small_pool(engine, daemons):
    daemon, randomness = daemons.start(pool=40 * 512), random.Random(0)
    engines = [engine(daemon.run_dir, blocks=20, chunk=29, max_len=160) for _ in range(2)]
    stems, requests = [fresh(120) for _ in range(8)], []
    for _ in range(1500):
        each = randomness.choice(engines)
        if randomness.random() < 0.15 and len(each.scheduler.requests) < 6:
            prompt = randomness.choice(stems)[: randomness.randrange(1, 120)] + fresh(
                randomness.randrange(3)
            )
            requests.append((each, each.add(prompt, randomness.randrange(1, 35))))
        if requests and randomness.random() < 0.02:
            owner, request = randomness.choice(requests[-5:])
            owner.abort(request)
        each.step()
    for each in engines:
        each.drain()
    for each, request in requests:
        assert request.status == RequestStatus.FINISHED_ABORTED or each.cached(request) >= 0
    assert any(request.num_preemptions for _, request in requests)
    assert daemon.counter("copied_bytes")["load"] and daemon.status()["pool"]["evictions"]
