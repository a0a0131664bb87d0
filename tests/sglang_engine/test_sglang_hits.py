"""A server gets a prefix that another has computed, and gives the same tokens."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemons import Daemons, free_port, kvd, until
from support.remains import storage
from support.sglang_servers import fresh, serving, starting

from kvd.bench.sglang_server import linker

POOL = "64MiB"


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemons() as daemons:
        config = daemons.directory / "kvd.toml"
        config.write_text('[tenants.search]\nsalt_prefix = "team-a:"')
        yield daemons.start(f"--config={config}", pool=POOL)


@pytest.fixture(scope="module")
def shared_server(model, shared_daemon):
    flags = "--chunked-prefill-size=200", "--max-total-tokens=4096"
    with serving(model(), shared_daemon, *flags, log_requests=True) as server:
        yield server


@pytest.fixture
def server(shared_server, shared_daemon):
    shared_server.flush()
    shared_daemon.purge()
    yield shared_server
    shared_server.flush()
    until(shared_daemon.is_quiet)


def counted(daemon, name, key):
    before = daemon.counter(name)[key]
    return lambda: daemon.counter(name)[key] - before


def test_new_servers_get_a_prefix_through_one_daemon_and_through_two(model, daemons):
    near, far = daemons.pair(pools=[POOL, POOL])
    prompt = fresh(700)
    with serving(model(), None) as alone:
        expected = alone.complete(prompt).tokens
    with serving(model(), near) as first:
        assert first.ask(prompt) == (expected, 0)
    with serving(model(), far) as remote:
        assert remote.ask(prompt) == (expected, 640)
    with serving(model(), near) as second:
        assert second.ask(prompt) == (expected, 640)
        near.overwrite_pool(0, bytes(64 << 20))  # to show that the tokens depend on what is loaded
        assert second.ask(prompt).tokens != expected
    assert far.counter("loaded_tokens") == {"host": 0, "disk": 0, "peer": 640, "shared": 0}
    daemons.wait_until_idle()


@pytest.mark.parametrize(
    ("kind", "flags", "variables", "cached"),
    [
        ("llama", ["--page-size=16"], {}, 256),
        ("llama", ["--page-size=128"], {}, 256),
        ("mla", [], {}, 256),
        ("llama", ["--tp-size=2"], {}, 256),
        ("mla", ["--tp-size=2", "--page-size=16"], {}, 256),
        ("llama", [], {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"}, 256),
    ],
    ids=["page 16", "page 128", "mla", "tp 2", "mla on tp 2", "python tree"],
)
def test_each_shape_of_cache_round_trips(model, daemons, kind, flags, variables, cached):
    daemon = daemons.start(pool=POOL)
    prompt = fresh(300)
    with serving(model(kind), daemon, *flags, variables=variables) as server:
        cold = server.ask(prompt)
        assert (cold.cached_tokens, server.ask(prompt)) == (0, (cold.tokens, cached))
        # Ranks with the same KV store it once between them, and an engine looks up once.
        values_a_token = {"llama": 2 * 128, "mla": 576}[kind] * 4
        assert daemon.counter("copied_bytes")["store"] == cached * values_a_token * 4
        assert (daemon.counter("lookups"), daemon.counter("loaded_tokens")["host"]) == (2, cached)
        until(daemon.is_quiet)
        daemon.overwrite_pool(0, bytes(64 << 20))
        assert server.ask(prompt).tokens != cold.tokens


def test_groups_of_data_parallel_attention_share(model, daemons):
    daemon = daemons.start(pool=POOL)
    prompt = fresh(300)
    with serving(model("mla"), daemon, "--tp-size=2", "--attn-dp-size=2") as server:
        cold = server.ask(prompt, routed_dp_rank=0)
        assert server.ask(prompt, routed_dp_rank=1) == (cold.tokens, 256)


@pytest.mark.parametrize("kind", ["llama", "mla"])
def test_server_on_two_nodes_hits_only_if_both_daemons_do(model, daemons, kind):
    first, second = daemons.start(pool=POOL), daemons.start(pool=POOL)
    flags = "--tp-size=2", "--nnodes=2", f"--dist-init-addr=127.0.0.1:{free_port()}"
    prompt = fresh(300)
    with (
        starting(model(kind), linker(second.run_dir), *flags, "--node-rank=1"),
        serving(model(kind), first, *flags, "--node-rank=0") as server,
    ):
        cold = server.ask(prompt)
        second.purge()
        assert [server.ask(prompt), server.ask(prompt)] == [cold, (cold.tokens, 256)]
        second.overwrite_pool(0, bytes(64 << 20))
        assert server.ask(prompt).tokens != cold.tokens
        daemons.wait_until_quiet()


@pytest.mark.parametrize("length", [63, 64, 65, 128, 129, 401])
def test_hit_has_every_whole_block_before_the_last_token(server, length):
    prompt = fresh(length)
    cold = server.ask(prompt)
    assert server.ask(prompt) == (cold.tokens, (length - 1) // 64 * 64)


@pytest.mark.parametrize("local", [1, 63, 64, 100, 255])
def test_hit_continues_the_servers_own_prefix_within_a_block(server, shared_daemon, local):
    prompt = fresh(300)
    cold = server.ask(prompt)
    assert kvd("pause", f"--run-dir={shared_daemon.run_dir}").returncode == 0
    server.complete([*prompt[:local], 1001], max_tokens=1)
    assert kvd("resume", f"--run-dir={shared_daemon.run_dir}").returncode == 0
    loaded = counted(shared_daemon, "loaded_tokens", "host")
    assert server.complete(prompt) == (cold.tokens, 256)
    assert until(loaded) == 256 - local


def test_next_turn_hits_on_output_that_was_decoded_among_other_requests(server):
    prompts = [fresh(100) for _ in range(4)]
    with ThreadPoolExecutor() as threads:
        outputs = list(threads.map(lambda prompt: server.complete(prompt, 100).tokens, prompts))
    turns = [prompt + output + fresh(9) for prompt, output in zip(prompts, outputs, strict=True)]
    expected = [server.complete(turn).tokens for turn in turns]
    assert [server.ask(turn) for turn in turns] == [(tokens, 192) for tokens in expected]


def test_next_store_restores_the_prefix_that_the_daemon_has_lost(server, shared_daemon):
    prompt = fresh(400)
    server.complete(prompt[:200])
    until(shared_daemon.is_quiet)
    shared_daemon.purge()
    cold = server.complete(prompt)
    assert server.ask(prompt) == (cold.tokens, 384)


def test_burst_loads_its_shared_prefix_once(server, shared_daemon):
    document = fresh(640)
    server.ask(document)
    loaded = counted(shared_daemon, "loaded_tokens", "host")
    prompts = [document + fresh(10) for _ in range(8)]
    answers = server.call("/generate", input_ids=prompts, sampling_params={"max_new_tokens": 1})
    assert [answer["meta_info"]["cached_tokens"] >= 640 for answer in answers] == [True] * 8
    assert until(loaded) == 640


def test_hits_that_together_exceed_the_servers_memory_all_load(server):
    prompts = [fresh(900) for _ in range(8)]
    cold = [server.ask(prompt, max_tokens=4).tokens for prompt in prompts]
    greedy = {"max_new_tokens": 4, "temperature": 0, "ignore_eos": True}
    answers = server.call("/generate", input_ids=prompts, sampling_params=greedy)
    assert [answer["output_ids"] for answer in answers] == cold
    assert [answer["meta_info"]["cached_tokens"] for answer in answers] == [896] * 8


def test_salt_keeps_entries_apart_and_names_their_tenant(server, shared_daemon):
    prompt = fresh(200)
    server.ask(prompt, cache_salt="team-a:alice")
    tenants = json.dumps(shared_daemon.status()["tenants"])
    assert re.search(r'"search".*?"(used_)?bytes": 786432', tenants), tenants
    others = [{}, {"cache_salt": "team-a:bob"}, {"extra_key": "team-a:alice"}]
    assert [server.ask(prompt, **keys).cached_tokens for keys in others] == [0, 0, 0]
    assert server.ask(prompt, cache_salt="team-a:alice").cached_tokens == 192
    purge = kvd("purge", "--tenant=team-a:alice", f"--run-dir={shared_daemon.run_dir}")
    assert purge.returncode == 0
    assert server.ask(prompt, cache_salt="team-a:alice").cached_tokens == 0
    assert server.ask(prompt, cache_salt="team-a:bob").cached_tokens == 192


def test_status_metrics_and_the_log_show_the_hit(server, shared_daemon):
    def metric():
        pattern = r'kvd_loaded_tokens_total\{model="model",tier="host"\} (\S+)'
        return sum(map(float, re.findall(pattern, shared_daemon.get("/metrics"))))

    before = metric()
    server.ask(prompt := fresh(200))
    server.ask(prompt, rid="the-second")
    assert metric() - before == 192
    (engine,) = shared_daemon.status()["engines"]
    assert (engine["label"], engine["shares"]) == ("model", True)
    assert "kvd request the-second: prompt=200 local=0 host=192 " in server.log.read_text()


@pytest.mark.parametrize("tier", ["disk", "shared"])
def test_prefix_outlives_its_daemon_in_a_storage_tier(model, daemons, directory_store, tier):
    def start():
        if tier == "shared":
            return directory_store.start_daemon(daemons, pool=POOL, run_dir=run_dir)
        flags = [flag for flag in storage(daemons, "a") if "disk" in flag]
        return daemons.start(*flags, pool=POOL, run_dir=run_dir)

    run_dir = daemons.directory / "run"
    first = start()
    with serving(model(), first) as server:
        cold = server.ask(prompt := fresh(700))
        first.wait_until_written()
        assert first.stop() == 0
        second = start()
        assert server.ask(prompt) == (cold.tokens, 640)
    assert second.counter("loaded_tokens")[tier] == 640


def test_options_limit_what_is_stored_and_loaded(model, daemons):
    daemon = daemons.start(pool=POOL)
    with serving(model(), daemon, store="prompt", min_hit_tokens="128") as server:
        prompt = fresh(140)
        output = server.ask(prompt, max_tokens=100).tokens
        assert daemon.counter("stored_blocks") == 2
        assert server.ask(prompt[:100]).cached_tokens == 0
        assert server.ask(prompt + output).cached_tokens == 128
