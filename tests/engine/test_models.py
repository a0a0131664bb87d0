"""Every kind of model, layout and parallel size, under vLLM's real scheduler and cache configs."""

import pytest
from support import releases
from support.daemons import until
from support.made_up import BLOCK, continuation, fresh
from vllm.v1.kv_cache_layout import KVCacheLayout

SYNC = pytest.mark.parametrize("overlap", [False])
LAYOUTS = [each.name for each in KVCacheLayout]


def handed_over(writer, reader, length=70):
    writer.generate(prompt := fresh(length))
    return reader.generate(prompt, 20)


@SYNC
@pytest.mark.parametrize("kind", ["full", "fp8", "padded", "window", "indexer", "mixed"])
def test_prefix_stored_at_one_parallel_size_loads_at_every_other(engine, daemon, kind):
    engines = [
        engine(kind=kind, tp=tp, pp=pp, prefix_caching=False)
        for tp, pp in [(1, 1), (2, 1), (4, 1), (1, 2), (2, 2)]
    ]
    for writer in engines:
        writer.generate(prompt := fresh(70))
        assert [reader.generate(prompt, 3) for reader in engines] == [64] * 5
    status = daemon.status()
    assert (
        status["counters"]["copied_bytes"]["store"] == status["pool"]["used_bytes"]
    )  # replicas are stored once
    assert not status["cannot_share"]


@SYNC
def test_replicas_take_turns_at_copying(engine, monkeypatch):
    writer, results = engine(kind="indexer", tp=4, chunk=256), []
    for worker in writer.workers:
        cache = worker._worker._current.storers[0]
        monkeypatch.setattr(
            cache,
            "store",
            lambda *a, store=cache.store, **k: results.append(store(*a, **k)) or results[-1],
        )
    writer.generate(fresh(8 * BLOCK))
    assert [each.result().stored for each in results] == [2] * 4


@SYNC
def test_layouts_share_if_their_pages_split_by_head_and_else_only_with_their_own_kind(
    engine, daemon
):
    engines = {layout: engine(layout=layout, prefix_caching=False) for layout in LAYOUTS}
    by_head = {"LBHNC", "LHBNC", "BLHNC", "BHLNC"}
    for layout, writer in engines.items():
        hits = {other for other, reader in engines.items() if handed_over(writer, reader)}
        assert hits == (by_head if layout in by_head else {layout})
    assert "kv_cache_layout" in daemon.status()["cannot_share"][0]


@SYNC
@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_writes_its_blocks_and_no_other_byte(engine, layout, monkeypatch):
    writer, reader = (
        engine(layout=layout, kind="padded" if layout[1] != "H" else "full") for _ in range(2)
    )
    writer.generate(prompt := fresh(70))
    memory = reader.workers[0]._worker._current.loaders[0]._export._memory.buffer
    memory[:] = b"\xee" * len(memory)
    monkeypatch.setattr(
        reader, "_launch", lambda kernel, delay=0: delay or kernel()
    )  # no forward pass writes
    assert reader.generate(prompt) == 64
    loaded = 4 * 2 * 2 * BLOCK  # blocks x layers x heads x tokens
    assert sum(word != 0xEEEEEEEEEEEEEEEE for word in memory.cast("Q")) == loaded


@SYNC
@pytest.mark.parametrize(
    "shape",
    [
        {"kind": "nvfp4"},
        {"kind": "deltanet"},
        {"kernel_block": 4},
        {"layout": "LBNHC", "kernel_block": 8},
    ],
)
def test_opaque_pages_share_only_at_the_same_tensor_parallel_size(engine, shape):
    one, two, another_two, stages = (
        engine(**shape, tp=tp, pp=pp) for tp, pp in [(1, 1), (2, 1), (2, 1), (1, 2)]
    )
    assert (handed_over(two, another_two), handed_over(two, one), handed_over(one, stages)) == (
        64,
        0,
        64,
    )


@pytest.mark.parametrize("kind", ["window 32", "window 33", "window 17", "window 5", "uneven"])
def test_window_is_right_at_every_length_around_window_and_block_edges(engine, kind):
    writer, reader = engine(kind=kind, chunk=23), engine(kind=kind)
    for length in (17, 31, 32, 33, 34, 47, 48, 49, 64, 65, 80, 96, 97, 128):
        for local in (0, 33):
            prompt = fresh(length)
            if local:
                reader.generate(prompt[:local])
            writer.generate(prompt)
            cached = reader.generate(prompt, 20)
            assert local or cached == min(
                length // (step := reader.scheduler.block_size) * step, length - 1
            )


@SYNC
def test_only_the_window_is_loaded_and_with_dense_retention_any_prefix_can_hit(engine, daemon):
    writer = engine(kind="window", cache={"prefix_cache_retention_interval": None})
    reader = engine(kind="window", prefix_caching=False)
    writer.generate(prompt := fresh(170))
    assert reader.generate(prompt) == 160
    assert (
        daemon.counter("copied_bytes")["load"]
        == (10 + 2) * daemon.status()["attachments"][0]["entry_bytes"]
    )
    assert reader.generate(prompt[:100] + fresh(9)) == 96


def test_state_is_loaded_only_at_a_boundary_short_of_the_last_token(engine, daemon):
    writer, reader = engine(kind="deltanet", chunk=32), engine(kind="deltanet")
    for length in (17, 32, 33, 47, 48, 49, 100):
        has_state = length != 32 or releases.SPLITS_BEFORE_LAST_BLOCK  # 32 tokens are one chunk
        expected = (length - 1) // BLOCK * BLOCK if has_state else 0
        assert handed_over(writer, reader, length) == expected
    writer.generate(prompt := fresh(100))
    assert (
        reader.generate(prompt[:96]) == 0
    )  # the state after 96 tokens is there, and must not be used
    assert reader.generate(prompt + fresh(30)) == 96


def test_states_that_vllm_retains_are_all_stored(engine):
    writer, reader = (
        engine(kind="deltanet", chunk=16, cache={"prefix_cache_retention_interval": 32})
        for _ in range(2)
    )
    writer.generate(prompt := fresh(70), 40)
    assert reader.generate(prompt[:50] + fresh(9)) == 32
    assert reader.generate(prompt + continuation(prompt, 40)) == 96


@SYNC
@pytest.mark.parametrize("kind", ["full", "mixed", "window", "deltanet 3"])
def test_hit_with_a_drafter_ends_where_the_next_token_is_vouched_for(engine, kind):
    """By a hash that looks ahead (from vLLM 0.34), or by the next block, which is then dropped."""
    writer, reader = (engine(kind=kind, drafter="eagle", blocks=128) for _ in range(2))
    assert handed_over(writer, reader) == (64 if writer.hash_lookahead else 48)
    writer.generate(prompt := fresh(70))
    has_only_last_state = writer.hash_lookahead and kind.startswith("deltanet")
    # The drafter's KV for token 64 depends on token 65.
    assert reader.generate(prompt[:64] + fresh(9)) == (0 if has_only_last_state else 48)
    assert handed_over(writer, engine(kind=kind, blocks=128)) == 0


@SYNC
def test_data_parallel_ranks_share_on_one_node_and_across_two(engine, daemons):
    a = daemons.member()
    places = [(a, 0), (a, 1), (daemons.member(a), 1)]
    first, *others = (
        engine(
            node.run_dir,
            parallel={
                "data_parallel_size": 2,
                "data_parallel_rank": rank,
                "data_parallel_index": rank,
            },
        )
        for node, rank in places
    )
    assert [handed_over(first, other) for other in others] == [64, 64]
    assert [(each.stats["hit_tokens/host"], each.stats["hit_tokens/peer"]) for each in others] == [
        (64, 0),
        (0, 64),
    ]


def test_store_that_one_rank_drops_never_hits_until_it_is_repeated(engine, daemons, monkeypatch):
    a = daemons.member()
    b = daemons.member(a)
    writer, reader = (
        engine(b.run_dir, tp=2, prefix_caching=False),
        engine(b.run_dir, prefix_caching=False),
    )
    prompts = [fresh(70), fresh(70)]
    with monkeypatch.context() as patch:
        patch.setattr(writer.workers[1]._worker, "_storing", False)
        for prompt in prompts:
            writer.generate(prompt)
    assert writer.generate(prompts[0]) == 0
    engine(a.run_dir).generate(prompts[1])
    assert [reader.generate(prompt) for prompt in prompts] == [64, 64]


@pytest.mark.parametrize("kind", ["full", "window", "mixed"])
def test_hard_eviction_at_four_ranks(engine, daemons, kind):
    daemon = daemons.start(pool=(10 if kind == "full" else 24) * 1024)
    engines, stems = (
        [engine(daemon.run_dir, kind=kind, tp=4, prefix_caching=False) for _ in range(2)],
        [fresh(200) for _ in range(5)],
    )
    requests = []
    for number in range(40):
        each = engines[number % 2]
        requests.append((each, each.add(stems[number * number % 5][: 40 + number * 37 % 160], 3)))
        for _ in range(8):
            for running in engines:
                running.step()
    for each in engines:
        each.drain()
    assert any(each.cached(request) for each, request in requests)
    until(lambda: daemon.status()["pool"]["evictions"] > 20)
