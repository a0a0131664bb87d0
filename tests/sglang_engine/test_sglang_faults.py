"""Whatever happens to the daemon, SGLang goes on answering, and with the right tokens."""

import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemons import until
from support.relay import Relay
from support.sglang_servers import fresh, serving

POOL = "64MiB"
IMPATIENT = {"lookup_timeout": 2, "copy_timeout": 2}
SMALL = "--max-total-tokens=2048"
SIZES = pytest.mark.parametrize("flags", [[], ["--tp-size=2"]], ids=["tp 1", "tp 2"])


def until_it_caches(server):
    """It notices that the daemon is back when it next has a request."""

    def hits():
        cold = server.ask(prompt := fresh(100))
        warm = server.ask(prompt)
        assert warm.tokens == cold.tokens
        return warm.cached_tokens

    until(hits, timeout=120)


def start_running(threads, server, relay, prompt_tokens, output_tokens):
    """Returns once the request has had its prefill."""
    relay.seen.clear()
    answer = threads.submit(server.complete, fresh(prompt_tokens), output_tokens)
    until(lambda: "store" in relay.seen)
    return answer


@SIZES
def test_it_answers_while_the_daemon_is_absent_frozen_killed_and_restarted(model, daemons, flags):
    run_dir = daemons.directory / "run"
    prompt = fresh(700)
    with serving(model(), run_dir, SMALL, *flags, **IMPATIENT) as server:
        tokens, cached = server.ask(prompt)
        assert (cached, server.ask(prompt)) == (0, (tokens, 0))

        daemon = daemons.start(pool=POOL, run_dir=run_dir)
        until_it_caches(server)
        assert [server.ask(prompt), server.ask(prompt)] == [(tokens, 0), (tokens, 640)]

        with daemon.frozen():
            assert server.ask(prompt) == (tokens, 0)
            for _ in range(5):  # more than its memory holds
                server.complete(fresh(700))
            assert server.ask(prompt) == (tokens, 0)
        until_it_caches(server)
        assert server.ask(prompt) == (tokens, 640)

        daemon.kill()
        assert server.ask(prompt) == (tokens, 0)
        daemon.start()
        until_it_caches(server)
        assert [server.ask(prompt), server.ask(prompt)] == [(tokens, 0), (tokens, 640)]
    daemons.wait_until_idle()


@SIZES
def test_late_store_is_never_published(model, daemons, flags):
    daemon = daemons.start(pool=POOL)
    prompt = fresh(700)
    with Relay(daemon) as relay, serving(model(), relay, *flags, **IMPATIENT) as server:
        until_it_caches(server)
        relay.delay.add("store")
        cold = server.ask(prompt)  # Its flush waits for the store, and then overwrites the pages.
        relay.delay.clear()
        until(lambda: daemon.counter("dropped_blocks")["late"])
        until_it_caches(server)
        assert [server.ask(prompt), server.ask(prompt)] == [cold, (cold.tokens, 640)]


@SIZES
def test_late_load_lands_in_no_page_that_a_request_uses(model, daemons, flags):
    daemon = daemons.start(pool=POOL)
    prompt, others = fresh(700), [fresh(600) for _ in range(4)]
    with Relay(daemon) as relay, serving(model(), relay, SMALL, *flags, **IMPATIENT) as server:
        until_it_caches(server)
        cold = server.ask(prompt)
        expected = [server.ask(other).tokens for other in others]
        saved = daemon.counter("loaded_tokens")
        copied = daemon.counter("copied_bytes")["load"]

        relay.delay.add("load")
        assert server.complete(prompt) == cold
        # These take every page that the load has left. The last two stay in its prefix cache.
        assert [server.complete(other).tokens for other in others] == expected
        with pytest.raises(urllib.error.HTTPError):
            server.post("/flush_cache")
        relay.delay.clear()
        until(lambda: daemon.counter("copied_bytes")["load"] == copied + 640 * 4096)

        assert [server.complete(other) for other in others[2:]] == [
            (tokens, 599) for tokens in expected[2:]
        ]
        server.flush()
        assert daemon.counter("loaded_tokens") == saved
        until(daemon.is_quiet)


def test_load_that_never_ends_leaves_its_long_request_room_to_run(model, daemons):
    daemon = daemons.start(pool=POOL)
    prompt = fresh(1500)
    with Relay(daemon) as relay, serving(model(), relay, SMALL, **IMPATIENT) as server:
        cold = server.ask(prompt)
        relay.delay.add("load")
        assert server.complete(prompt) == cold
        assert "load" in relay.seen


def test_store_that_never_ends_fails_no_running_request(model, daemons):
    daemon = daemons.start(pool=POOL)
    with (
        Relay(daemon) as relay,
        serving(model(), relay, "--max-total-tokens=512", copy_timeout=15) as server,
        ThreadPoolExecutor() as threads,
    ):
        relay.delay.add("store")
        long = start_running(threads, server, relay, 70, 400)
        # SGLang admits it, and counts on having its pages back before the long one needs them.
        server.complete(fresh(64), max_tokens=1)
        assert len(long.result().tokens) == 400


def test_load_that_never_ends_fails_no_running_request(model, daemons):
    daemon = daemons.start(pool=POOL)
    with (
        Relay(daemon) as relay,
        serving(model(), relay, "--max-total-tokens=1024", **IMPATIENT) as server,
        ThreadPoolExecutor() as threads,
    ):
        cold = server.ask(prompt := fresh(400))
        running = start_running(threads, server, relay, 400, 300)
        relay.delay.add("load")
        assert server.complete(prompt).tokens == cold.tokens
        assert (len(running.result().tokens), "load" in relay.seen) == (300, True)


def test_request_that_waits_for_kvd_gives_its_prefix_up_to_a_running_one(model, daemons):
    daemon = daemons.start(pool=POOL)
    with (
        Relay(daemon) as relay,
        serving(model(), relay, "--max-total-tokens=1024", lookup_timeout=300) as server,
        ThreadPoolExecutor() as threads,
    ):
        cold = server.ask(prompt := fresh(550))
        server.complete(prompt[:350], max_tokens=1)
        until(daemon.is_quiet)
        running = start_running(threads, server, relay, 450, 350)
        until(daemon.is_quiet)
        relay.delay.add("lookup")
        waiting = threads.submit(server.complete, prompt)
        try:
            assert len(running.result().tokens) == 350
        finally:
            relay.delay.clear()
        assert waiting.result().tokens == cold.tokens


def test_paused_server_can_flush_although_a_request_was_waiting_for_kvd(model, daemons):
    daemon = daemons.start(pool=POOL)
    with (
        Relay(daemon) as relay,
        serving(model(), relay, lookup_timeout=300, log_requests=True) as server,
        ThreadPoolExecutor() as threads,
    ):
        relay.delay.add("lookup")
        waiting = threads.submit(server.complete, fresh(200))
        until(lambda: "lookup" in relay.seen)
        server.post("/pause_generation", mode="retract")
        relay.delay.clear()
        try:
            server.post("/flush_cache")
        finally:
            server.post("/continue_generation")
        assert waiting.result().cached_tokens == 0
        assert "miss=silent_daemon" in server.log.read_text()


def test_daemon_that_dies_during_a_load_costs_a_recompute(model, daemons):
    daemon = daemons.start(pool=POOL)
    with Relay(daemon) as relay, serving(model(), relay) as server, ThreadPoolExecutor() as threads:
        cold = server.ask(prompt := fresh(700))
        relay.delay.add("load")
        answer = threads.submit(server.ask, prompt)
        until(lambda: "load" in relay.seen)
        daemon.kill()
        assert answer.result() == cold


@pytest.mark.parametrize("step", ["lookup", "load"])
def test_abort_leaves_nothing_pinned_or_allocated(model, daemons, step):
    daemon = daemons.start(pool=POOL)
    patient = {"lookup_timeout": 60, "copy_timeout": 60}
    with (
        Relay(daemon) as relay,
        serving(model(), relay, **patient) as server,
        ThreadPoolExecutor() as threads,
    ):
        cold = server.ask(prompt := fresh(700))
        relay.seen.clear()
        relay.delay.add(step)
        aborted = threads.submit(server.post, "/generate", input_ids=prompt, rid="doomed")
        until(lambda: step in relay.seen)
        server.post("/abort_request", rid="doomed")
        aborted.exception()
        relay.delay.clear()
        server.flush()  # SGLang checks for leaked pages whenever it is idle.
        until(daemon.is_quiet, timeout=10)
        assert server.ask(prompt) == (cold.tokens, 640)


def test_linker_can_be_detached_and_attached_again(model, daemons):
    daemon = daemons.start(pool=POOL)
    with serving(model(), daemon) as server:
        cold = server.ask(prompt := fresh(200))
        server.set_linker(attached=False)
        until(daemon.is_idle)
        assert server.ask(prompt) == cold
        server.set_linker(attached=True)
        assert server.ask(prompt) == (cold.tokens, 192)

        server.complete(prompt)
        server.post("/pause_generation", mode="in_place")  # which ends its store
        server.post("/continue_generation")
        server.set_linker(attached=False)
        server.post("/update_weights_from_disk", model_path=str(model(seed=1)))
        server.set_linker(attached=True)
        updated = server.complete(prompt)
        assert (updated.cached_tokens, server.ask(prompt)) == (0, (updated.tokens, 192))
