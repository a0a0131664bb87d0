"""Full engines, bursts, tight caches and small hits, under vLLM's real scheduler."""

import time

import pytest
from support.daemons import until
from support.made_up import BLOCK, continuation, fresh
from support.relay import Relay

from kvd_client.caller import Caller

SYNC = pytest.mark.parametrize("overlap", [False])


def loaded_tokens(simulator):
    return simulator.stats["hit_tokens/host"]


def steps_to_first_token(simulator, prompt):
    request = simulator.add(prompt)
    steps = 0
    while not request.is_finished():
        simulator.step()
        steps += 1
    return steps, simulator.cached(request)


# A full engine


def test_engine_is_told_to_wait_only_for_blocks_that_no_request_uses(engine, relay):
    subject = engine()
    relay.delay.add("store")
    request = subject.add(fresh(70), 50)
    subject.run_until(lambda: request.num_output_tokens)
    assert not subject.connector.has_pending_block_frees()
    subject.abort(request)
    assert subject.connector.has_pending_block_frees()
    relay.delay.clear()
    subject.drain()


# Bursts


@pytest.mark.parametrize("kind", ["full", "window", "deltanet"])
def test_burst_loads_its_shared_prefix_once(engine, kind):
    prefix = fresh(160)
    engine(kind=kind, chunk=160).generate([*prefix, 5])
    reader = engine(kind=kind, blocks=200)
    requests = [reader.add(prefix + fresh(5), 4) for _ in range(16)]
    reader.drain()
    assert [reader.cached(request) for request in requests] == [160] * 16
    assert loaded_tokens(reader) == 160


def test_burst_on_two_documents_behind_one_system_prompt_loads_each_part_once(engine):
    system = fresh(96)
    prompts = [system + fresh(64) for _ in range(2)]
    writer, reader = engine(), engine(blocks=200)
    for prompt in prompts:
        writer.generate(prompt)
    requests = [reader.add(prompts[number % 2] + fresh(5)) for number in range(8)]
    reader.drain()
    assert [reader.cached(request) for request in requests] == [160] * 8
    assert loaded_tokens(reader) == 96 + 2 * 64


def test_request_does_not_wait_for_a_slow_load_of_which_it_shares_little(engine, relay):
    engine().generate(long := fresh(200))
    reader = engine()
    relay.delay.add("load")
    reader.add(long)
    # If the short one's load began first, the long one would rightly wait for it.
    reader.run_until(lambda: "load" in relay.seen)
    reader.add(long[:40] + fresh(5))
    reader.run_until(lambda: relay.seen.count("load") == 2)
    relay.delay.clear()
    reader.drain()


@pytest.mark.parametrize("mishap", ["abort", "failure"])
def test_burst_goes_on_when_the_load_that_it_waits_for_comes_to_nothing(
    engine, relay, daemon, mishap
):
    engine().generate(prefix := fresh(160))
    reader = engine()
    relay.delay.add("load")
    leader, *others = [reader.add(prefix + fresh(5)) for _ in range(4)]
    reader.run_until(lambda: "load" in relay.seen)
    if mishap == "abort":
        reader.abort(leader)
    else:
        daemon.purge()
    relay.delay.clear()
    reader.drain()
    cached = [reader.cached(request) for request in others]
    assert cached == [160] * 3 or mishap == "failure"


# Tight caches


@pytest.mark.parametrize(("kind", "blocks"), [("full", 18), ("window", 28)])
@pytest.mark.parametrize("tp", [1, 2])
def test_cache_that_holds_one_long_request_stores_and_restores_all_of_it(engine, kind, blocks, tp):
    chunk = 256 if kind == "full" else 32
    subject = engine(kind=kind, blocks=blocks, chunk=chunk, tp=tp)
    subject.generate(prompt := fresh(250))
    subject.forget_local_cache()
    assert subject.generate(prompt, 3) == 240


@pytest.mark.parametrize("pieces_before", [0, 1])
def test_frozen_daemon_ties_up_only_one_piece_of_a_long_load(engine, relay, pieces_before):
    engine().generate(prompt := fresh(200))
    reader = engine(blocks=19, max_len=208, copy_timeout=0.5)  # copies may have 9 blocks
    relay.delay.add("load")
    relay.exceptions = pieces_before
    request = reader.add(prompt)
    reader.run_until(lambda: reader.stats["failed_loads"])
    reader.abort(request)
    reader.run_until(lambda: not reader.busy)
    assert reader.blocks_in_use == [9, 3][pieces_before]
    other = reader.add(fresh(140), 3)
    reader.run_until(other.is_finished)
    relay.delay.clear()
    until(lambda: reader.step() or reader.blocks_in_use == 0)
    assert reader.cached(other) == 0


def test_hit_stays_pinned_while_its_later_pieces_wait(engine, daemons):
    daemon = daemons.start("--pin-timeout=1s")
    engine(daemon.run_dir).generate(prompt := fresh(250))
    with Relay(daemon) as relay:
        reader = engine(relay.run_dir, blocks=18)
        relay.delay.add("load")
        request = reader.add(prompt)
        reader.run_until(lambda: "load" in relay.seen)
        sent_at = daemon.status()["uptime"]
        reader.run_until(lambda: daemon.status()["uptime"] > sent_at + 1.5)
        relay.delay.clear()
        reader.drain()
        until(daemon.is_quiet)
    assert reader.cached(request) == 240


def test_load_whose_first_piece_fails_on_one_rank_fails_as_a_whole(engine, monkeypatch):
    engine().generate(prompt := fresh(250))
    reader = engine(blocks=18, tp=2)
    loader = reader.workers[1]._worker._current.loaders[0]
    load = loader.load

    def load_from_a_wrong_hit(hit, *arguments, **keywords):
        monkeypatch.undo()
        return load((hit[0], 1), *arguments, **keywords)

    monkeypatch.setattr(loader, "load", load_from_a_wrong_hit)
    assert reader.generate(prompt) == 0
    assert reader.stats["failed_loads"] == 1


def test_abort_or_reset_at_every_step_of_a_load_in_pieces(engine):
    engine().generate(prompt := fresh(250))
    reader = engine(blocks=18)
    for steps in range(10):
        for is_abort in (True, False):
            reader.forget_local_cache()
            request = reader.add(prompt, 2)
            for _ in range(steps):
                reader.step()
            if is_abort:
                reader.abort(request)
            else:
                reader.finish_steps()
                assert reader.scheduler.reset_prefix_cache(reset_running_requests=True)
            reader.drain()
            assert is_abort or reader.cached(request) >= 0


def test_burst_of_prefills_loses_no_ticket_to_the_limit_on_held_blocks(engine):
    prefiller = engine(blocks=41, max_len=320, chunk=1024)  # copies may have 20 blocks
    decoder = engine()
    prompts = [fresh(150) for _ in range(48)]
    requests = [prefiller.add(prompt, 1, {"do_remote_decode": True}) for prompt in prompts]
    prefiller.drain()
    for prompt, request in zip(prompts, requests, strict=True):
        assert decoder.generate(prompt, params=prefiller.params[request.request_id]) == 149
    assert decoder.stats["handoffs/hit"] == 48


def test_ticket_is_withdrawn_if_its_waiting_blocks_are_given_up(engine, relay, daemon):
    prefiller = engine(blocks=18, chunk=256, copy_timeout=0.3)
    relay.delay.add("store")
    prefiller.prefill(fresh(250))
    prefiller.run_until(lambda: not prefiller.busy)
    assert prefiller.blocks_in_use == 8
    until(lambda: daemon.counter("tickets")["declined"])
    relay.delay.clear()
    until(lambda: prefiller.step() or prefiller.blocks_in_use == 0)


def test_waiting_hand_offs_give_their_blocks_back_once_a_lookup_misses_its_deadline(engine, relay):
    prefiller = engine(blocks=18, chunk=256, lookup_timeout=0.5)
    relay.delay.add("store")
    prefiller.prefill(fresh(250))
    relay.delay.add("lookup")
    request = prefiller.add(fresh(100))
    prefiller.run_until(request.is_finished)
    relay.delay.clear()
    prefiller.drain()


# Small hits


def test_lookup_starts_when_the_request_arrives_and_is_the_only_one(engine, daemon):
    engine().generate(prompt := fresh(70))
    reader = engine()
    before = daemon.counter("lookups")
    hand_to_scheduler = reader.arrive(prompt)
    until(lambda: daemon.status()["hits"])
    request = hand_to_scheduler()
    reader.drain()
    assert (reader.cached(request), daemon.counter("lookups") - before) == (64, 1)


def test_lookup_of_a_refused_request_is_not_used_for_another_with_its_id(engine):
    engine().generate(prompt := fresh(70))
    reader = engine()
    reader.arrive(prompt, "reused")
    request = reader.arrive(fresh(70), "reused")()
    reader.drain()
    assert reader.cached(request) == 0


def test_hit_from_before_a_weight_update_is_not_used_after_it(engine):
    subject = engine(prefix_caching=False)
    subject.generate(prompt := fresh(70))
    hand_to_scheduler = subject.arrive(prompt)
    subject.update_weights(1, "v1")
    request = hand_to_scheduler()
    subject.drain()
    assert subject.cached(request) == 0


def test_min_hit_tokens_decides_what_is_loaded(engine):
    writer, reader = engine(), engine(min_hit_tokens=48)
    for stored, expected in [(32, 0), (48, 48)]:
        prompt = fresh(100)
        writer.generate(prompt[:stored])
        assert reader.generate(prompt) == expected
    assert reader.stats["skipped_hits"] == 1
    short = fresh(20)
    assert reader.generate(short, params=writer.prefill(short)) == 19
    writer.drain()


def test_measured_rates_skip_a_small_hit_beside_running_requests_but_load_a_large_one(
    engine, monkeypatch
):
    writer, reader = engine(), engine(blocks=200, chunk=256, min_hit_tokens=None)
    # A step takes 10 s and a further 0.1 s a token, on a clock that no real delay can disturb.
    clock = reader.connector._scheduler._clock
    monkeypatch.setattr(clock, "finish", lambda step: 10 + step.total_num_scheduled_tokens / 10)
    reader.generate(fresh(250))
    running = reader.add(fresh(3), 200)
    reader.run_until(lambda: running.num_output_tokens > 3)
    small, large = fresh(20), fresh(200)
    writer.generate(small)
    writer.generate(large)

    steps_of_a_miss, _ = steps_to_first_token(reader, fresh(10))
    assert steps_to_first_token(reader, small) == (steps_of_a_miss, 0)
    assert steps_to_first_token(reader, large)[1] == 192
    reader.abort(running)
    reader.drain()
    writer.generate(small := fresh(20))
    assert reader.generate(small) == 16  # An idle engine has no steps to sit out.


def test_load_runs_beside_the_forward_pass_of_its_own_step(engine, daemon, overlap):
    writer, reader = engine(), engine()
    writer.generate(prompt := fresh(20))
    running = reader.add(fresh(3), 200)
    reader.run_until(lambda: running.num_output_tokens > 3)
    steps_of_a_miss, _ = steps_to_first_token(reader, fresh(10))

    def take_as_long_as_the_copies(_layer):
        reader.workers[0]._worker._copies.wait(time.monotonic() + 30)

    reader.wait_for_layer = take_as_long_as_the_copies
    hand_to_scheduler = reader.arrive(prompt)
    reader.connector._scheduler._client.ping().result(30)  # which is answered after the lookup
    request = hand_to_scheduler()
    for _ in range(steps_of_a_miss + (2 if overlap else 1)):
        reader.step()
    assert request.is_finished() and reader.cached(request) == 16
    reader.abort(running)
    reader.drain()


# What is stored


def stored_blocks(daemon):
    return daemon.status()["pool"]["entries"]


def test_of_a_sliding_window_only_the_ends_of_prompt_and_output_are_stored(engine, daemon):
    writer, reader = (engine(kind="window", max_len=512) for _ in range(2))
    writer.generate(prompt := fresh(200), 130)
    # Of 20 full blocks, the window group keeps three for the prompt and two for the output.
    assert stored_blocks(daemon) == 20 + 3 + 2
    next_turn = prompt + continuation(prompt, 130) + fresh(30)
    for later, expected in [(next_turn, 320), (prompt, 192), (prompt[:180] + fresh(40), 176)]:
        reader.forget_local_cache()
        assert reader.generate(later) == expected


@pytest.mark.parametrize("kind", ["window 32", "window 33", "uneven"])
def test_next_turn_hits_however_the_output_ends_within_its_block(engine, kind):
    writer, reader = engine(kind=kind), engine(kind=kind)
    step = reader.scheduler.block_size
    for answer in range(60, 61 + step):
        writer.generate(prompt := fresh(40), answer)
        next_turn = prompt + continuation(prompt, answer) + fresh(5)
        assert reader.generate(next_turn) == (40 + answer - 1) // step * step


@SYNC
@pytest.mark.parametrize("on_a_peer", [False, True])
def test_window_is_stored_where_a_second_request_parts_from_the_first(engine, daemons, on_a_peer):
    node = daemons.member()
    system = fresh(100)
    engine(node.run_dir, kind="window").generate(system + fresh(100))
    node = daemons.member(node) if on_a_peer else node
    subject = engine(node.run_dir, kind="window", prefix_caching=False)
    assert [subject.generate(system + fresh(100)) for _ in range(2)] == [0, 96]


@SYNC
def test_windows_are_also_stored_at_vllms_retention_interval(engine):
    writer = engine(kind="window", cache={"prefix_cache_retention_interval": 64})
    writer.generate(prompt := fresh(250))
    reader = engine(kind="window", prefix_caching=False)
    assert reader.generate(prompt[:160] + fresh(9)) == 128


@pytest.mark.parametrize(("kind", "entries"), [("full", 4), ("window", 7), ("deltanet", 7)])
def test_store_prompt_leaves_the_output_out(engine, daemon, kind, entries):
    engine(kind=kind, store="prompt").generate(prompt := fresh(70), 100)
    assert stored_blocks(daemon) == entries
    assert engine(kind=kind).generate(prompt + continuation(prompt, 100)) == 64


def test_daemon_hears_how_a_request_ended_after_its_last_store(engine, relay, monkeypatch):
    told = []
    finish = Caller.finish

    def record(client, groups, output_tokens, ending, **keywords):
        told.append((len(groups[0].hashes), output_tokens, ending))
        finish(client, groups, output_tokens, ending, **keywords)

    monkeypatch.setattr(Caller, "finish", record)
    subject, prompt = engine(), fresh(4 * BLOCK)
    relay.delay.add("store")
    subject.run_until(subject.add(prompt, 20).is_finished)
    assert not told
    relay.delay.clear()
    subject.drain()
    assert told == [(5, 20, None)]
    until(lambda: "finish" in relay.seen)

    answer = continuation(prompt, 9)
    for stop_token in (answer[4], answer[4], answer[8]):
        subject.add(prompt, 20, stop_token_ids=[stop_token])
        subject.drain()
    first, same, other = (ending for _, _, ending in told[1:])
    assert first == same != other and None not in (first, other)
