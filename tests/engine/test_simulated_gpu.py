"""The connector under vLLM's real scheduler, on a simulated GPU whose forward passes write late."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from support import extensible_cache
from support.daemons import until
from support.devices import using
from support.made_up import continuation, tokens
from support.relay import Relay
from support.simulator import Simulator, make_config
from vllm.lora.request import LoRARequest


@pytest.fixture
def gpu(request, daemons, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    extensible_cache.install(monkeypatch.setattr)
    with using("simulated", daemons, request) as device:
        yield device


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def engine(request, gpu, tmp_path):
    with ExitStack() as stack:

        def make(run_dir, blocks=64, **keywords):
            shape = {key: keywords.pop(key) for key in ("kind", "tp", "layout") if key in keywords}
            config = make_config(tmp_path, run_dir, overlap=request.param, **keywords)
            simulator = Simulator(
                config, blocks, gpu, extensible=keywords.get("gpu_export") == "fd", **shape
            )
            stack.callback(simulator.close)
            return simulator

        yield make


def test_chunks_are_stored_only_after_their_kernels(gpu, engine):
    daemon = gpu.daemons.start()
    writer, reader = engine(daemon.run_dir, chunk=21), engine(daemon.run_dir)
    assert {each["device"][:4] for each in daemon.status()["attachments"]} == {"GPU-"}
    for seed in range(5):
        writer.generate(prompt := tokens(seed, 70), 12)
        assert reader.generate(prompt + continuation(prompt, 12), 3) == 80


def test_load_into_the_blocks_of_an_aborted_request_waits_for_its_last_kernel(gpu, engine):
    daemon = gpu.daemons.start()
    engine(daemon.run_dir).generate(prompt := tokens(0, 70))
    reader = engine(daemon.run_dir, blocks=7, max_len=96, chunk=96, prefix_caching=False)
    reader.kernel_delay = 0.3
    # kvd cannot name this adapter, so it stores nothing, and no copy holds the blocks.
    victim = reader.add(tokens(1, 90), 5, lora_request=LoRARequest("adapter", 1, "no directory"))
    reader.run_until(lambda: reader.computed[victim.request_id])
    reader.abort(victim)
    assert reader.blocks_in_use == 0
    assert reader.generate(prompt) == 64


@pytest.mark.parametrize("kind", ["full", "window"])
def test_layerwise_loads(gpu, engine, kind):
    daemon = gpu.daemons.start()
    writer = engine(daemon.run_dir, kind=kind)
    reader = engine(daemon.run_dir, kind=kind, tp=2, load="layerwise")
    for seed in range(3):
        writer.generate(prompt := tokens(seed, 70))
        assert reader.generate(prompt, 3) == 64


def test_preemption_during_a_slow_store(gpu, engine):
    daemon = gpu.daemons.start()
    with Relay(daemon) as relay:
        writer = engine(relay.run_dir, blocks=13, max_len=96, prefix_caching=False)
        relay.delay.add("store")
        victim = writer.add(prompt := tokens(0, 70), 20)
        writer.run_until(lambda: victim.num_output_tokens)
        writer.preempt(victim)
        writer.abort(victim)
        for seed in range(1, 4):  # enough to write over every block that is free
            writer.run_until(writer.add(tokens(seed, 90)).is_finished)
        relay.delay.clear()
        writer.drain()
    assert engine(daemon.run_dir).generate(prompt) == 64


def test_engine_serves_uncached_if_the_daemon_cannot_use_its_gpu(gpu, engine):
    daemon = gpu.daemons.start("--exclude-gpu=0")
    refused = engine(daemon.run_dir, prefix_caching=False)
    assert [refused.generate(tokens(0, 70)) for _ in range(2)] == [0, 0]
    assert "cannot attach" in daemon.log.read_text()


def sleep(engine):
    """As vLLM's worker does."""
    engine.forget_local_cache()
    for worker, cache in zip(engine.workers, engine.extensible, strict=True):
        worker.unregister_kv_caches()
        worker.unregister_kv_caches()  # vLLM may repeat it
        cache.memory.release_physical()


def wake(engine):
    for worker, cache in zip(engine.workers, engine.extensible, strict=True):
        cache.memory.recommit()
        worker.restore_kv_caches()
        worker.restore_kv_caches()


@pytest.mark.parametrize(
    "shape",
    [{}, {"kind": "window"}, {"kind": "indexer"}, {"kind": "deltanet"}, {"layout": "BLHNC"}],
    ids=str,
)
def test_extensible_cache_shares_with_a_classic_one(gpu, engine, shape):
    daemon = gpu.daemons.start()
    classic, extensible = (
        engine(daemon.run_dir, **shape),
        engine(daemon.run_dir, gpu_export="fd", **shape),
    )
    for seed, (writer, reader) in enumerate([(classic, extensible), (extensible, classic)]):
        writer.generate(prompt := tokens(seed, 70))
        assert reader.generate(prompt, 3) == 64


def test_daemon_has_no_memory_of_a_sleeping_engine_and_hits_return_when_it_wakes(gpu, engine):
    daemon = gpu.daemons.start()
    sleeper = engine(daemon.run_dir, gpu_export="fd", kind="window")
    for seed in range(2):
        sleeper.generate(prompt := tokens(seed, 70))
        assert gpu.state(daemon)["imported"]
        sleep(sleeper)
        assert gpu.state(daemon)["imported"] == 0
        wake(sleeper)
        assert sleeper.generate(prompt, 3) == 64


def test_engine_sleeps_and_wakes_beside_a_frozen_daemon(gpu, engine, engine_log):
    daemon = gpu.daemons.start()
    engine(daemon.run_dir).generate(prompt := tokens(0, 70))
    sleeper = engine(daemon.run_dir, gpu_export="fd", copy_timeout=1)
    until(lambda: len(daemon.status()["attachments"]) == 2)
    with daemon.frozen():
        sleep(sleeper)
        wake(sleeper)
    assert "kvd has not let go of the KV cache" in engine_log.text
    until(lambda: sleeper.forget_local_cache() or sleeper.generate(prompt, 3) == 64)


def test_move_to_new_weights_waits_until_the_engine_wakes(gpu, engine, engine_log):
    daemon = gpu.daemons.start()
    sleeper = engine(daemon.run_dir, gpu_export="fd", prefix_caching=False)
    sleeper.generate(prompt := tokens(0, 70))
    sleeper.update_weights(1, "v1")
    sleep(sleeper)
    sleeper.drain()
    assert gpu.state(daemon)["imported"] == 0
    wake(sleeper)
    assert [sleeper.generate(prompt) for _ in range(2)] == [0, 64]
    assert "serving uncached" not in engine_log.text
