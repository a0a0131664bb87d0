"""Bursts, a tight cache and layerwise loads on real vLLM, with tiny models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support import models
from support.daemons import until
from support.made_up import fresh
from support.offline import Engine
from support.relay import Relay

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def daemon(daemons):
    return daemons.start(pool="256MiB")


@pytest.mark.parametrize(("kind", "blocks"), [("llama", 36), ("window", 56)])
def test_tight_cache_restores_a_long_prompt_and_a_burst_loads_it_once(
    daemon, tmp_path, kind, blocks
):
    shape = {"num_gpu_blocks_override": blocks, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    with Engine(models.make(kind, tmp_path), daemon, **shape) as engine:
        cold = engine.ask(prompt := fresh(1000))
        assert engine.ask(prompt)[:2] == (cold.tokens, 992)
        one_load = daemon.counter("copied_bytes")["load"]
        assert engine.core("reset_prefix_cache")
        engine.begin([prompt] * 8, 0)
        assert engine.finish() == [cold.tokens] * 8
        assert daemon.counter("copied_bytes")["load"] == 2 * one_load


@pytest.mark.parametrize(("kind", "tp"), [("llama", 2), ("window", 1)])
def test_layerwise_load_gives_the_same_tokens_even_if_the_daemon_dies_or_freezes_in_it(
    daemon, tmp_path, kind, tp
):
    options = {"load": "layerwise", "copy_timeout": 2}
    with (
        Relay(daemon) as relay,
        Engine(
            models.make(kind, tmp_path), relay, tensor_parallel_size=tp, options=options
        ) as engine,
        ThreadPoolExecutor(1) as thread,
    ):
        for fault in (None, daemon.freeze, daemon.kill):
            prompts = [fresh(300), fresh(20)]
            right = [engine.ask(prompt).tokens for prompt in prompts]
            engine.erase_kv_cache()
            assert engine.core("reset_prefix_cache")
            until(daemon.is_quiet)
            relay.seen.clear()
            relay.delay.add("load")
            relay.exceptions = tp  # so that a first layer may land
            engine.begin(prompts, 0)
            answers = thread.submit(engine.finish)
            until(lambda: relay.seen.count("load") == 4 * tp)  # one for each layer and rank
            if fault:
                fault()
            relay.delay.clear()
            assert answers.result() == right
            assert engine.ask(prompts[0], forget=False).tokens == right[0]
            if fault == daemon.freeze:
                daemon.thaw()
                until(lambda prompts=prompts: engine.ask(prompts[0]).cached == 288)
