"""Layerwise loads under vLLM's real scheduler. A step that read wrong KV samples a wrong token."""

import time
from contextlib import closing

import pytest
from support.daemons import until
from support.made_up import continuation, fresh
from support.simulator import Simulator, make_config
from vllm.config import KVTransferConfig
from vllm.v1.request import RequestStatus

from kvd.bench import vllm_server
from kvd_client.vllm import KvdConnector

SYNC = pytest.mark.parametrize("overlap", [False])


@pytest.fixture
def layerwise(engine):
    def make(*arguments, **keywords):
        simulator = engine(*arguments, load="layerwise", **keywords)
        simulator.generate(fresh(3))  # which shows that the model waits for every layer
        return simulator

    return make


def first_status(simulator, request):
    """What the request does once vLLM has admitted it."""
    simulator.run_until(lambda: request.status != RequestStatus.WAITING)
    return request.status


@pytest.mark.parametrize("kind", ["full", "window", "uneven", "indexer"])
@pytest.mark.parametrize("tp", [1, 2])
def test_request_runs_in_the_step_of_its_load(engine, layerwise, kind, tp):
    writer, reader = engine(kind=kind), layerwise(kind=kind, tp=tp)
    writer.generate(prompt := fresh(100))
    request = reader.add(prompt, 40)
    assert first_status(reader, request) == RequestStatus.RUNNING
    reader.drain()
    assert reader.cached(request) == reader.stats["hit_tokens/host"] == 96
    assert writer.generate(prompt + continuation(prompt, 40)) == 128


def test_first_layer_runs_while_the_last_has_not_landed(engine, layerwise, relay, daemon):
    engine().generate(prompt := fresh(70))
    reader = layerwise()
    relay.delay.add("load")
    relay.exceptions = 1
    wait_for_layer = reader.wait_for_layer
    loaded_before = {}

    def note_and_wait(name):
        loaded_before.setdefault(name, daemon.counter("copied_bytes")["load"])
        if len(loaded_before) == 2:
            relay.delay.clear()
        wait_for_layer(name)

    reader.wait_for_layer = note_and_wait
    assert reader.generate(prompt) == 64
    assert list(loaded_before.values())[1] == daemon.counter("copied_bytes")["load"] / 2


@pytest.mark.parametrize("fault", ["kill", "freeze", "purge"])
@pytest.mark.parametrize("slices_before", [0, 1])
@pytest.mark.parametrize("kind", ["full", "window"])
def test_failed_load_gives_no_wrong_token_and_leaves_no_wrong_block(
    engine, layerwise, relay, daemon, kind, fault, slices_before
):
    engine(kind=kind).generate(prefix := fresh(64))
    reader = layerwise(kind=kind, blocks=128, chunk=128, copy_timeout=0.3, tp=2)
    reader.may_read_wrong_kv = True
    bystander = reader.add(fresh(20), 60)
    reader.run_until(lambda: bystander.num_output_tokens > 2)
    relay.delay.add("load")
    relay.exceptions = slices_before
    wait_for_layer = reader.wait_for_layer

    def break_the_daemon(name):
        if reader.workers[0]._get_connector_metadata().loads:
            reader.wait_for_layer = wait_for_layer
            {"kill": daemon.kill, "freeze": str, "purge": daemon.purge}[fault]()
            if fault != "freeze":
                relay.delay.clear()
        wait_for_layer(name)

    reader.wait_for_layer = break_the_daemon
    # The second finds the first one's blocks in vLLM's prefix cache, within the same step.
    prompts = [prefix + fresh(length) for length in (20, 35)]
    requests = [reader.add(prompt, count) for prompt, count in zip(prompts, (1, 30), strict=True)]
    reader.run_until(lambda: not reader.scheduler.requests)
    assert reader.wrong_reads and reader.stats["failed_loads"]
    for request in [bystander, *requests]:
        reader.cached(request)  # which compares the tokens

    if fault == "kill":
        daemon.start()
    relay.delay.clear()  # A frozen daemon now writes into the blocks of that load.
    until(lambda: reader.step() or reader.blocks_in_use == 0)
    reader.may_read_wrong_kv = False
    for subject in (engine(kind=kind), reader):
        for prompt in prompts:
            subject.generate(prompt, 3)


@pytest.mark.parametrize("is_sliced", [True, False])
def test_load_that_lands_after_its_deadline_but_within_its_step_has_failed(
    engine, layerwise, relay, is_sliced
):
    engine().generate(prompt := fresh(70))
    reader = (
        layerwise(copy_timeout=0.3) if is_sliced else engine(load="layerwise", copy_timeout=0.3)
    )
    reader.may_read_wrong_kv = True
    relay.delay.add("load")
    (worker,) = reader.workers
    wait_for_save = worker.wait_for_save

    def land_after_the_forward_pass():
        if reader.wrong_reads:
            relay.delay.clear()
            worker._worker._copies.wait(time.monotonic() + 30)
        wait_for_save()

    worker.wait_for_save = land_after_the_forward_pass
    reader.generate(prompt, 20)
    assert reader.wrong_reads and reader.stats["failed_loads"] == 1
    assert engine().generate(prompt + continuation(prompt, 20)) == 80


@pytest.mark.parametrize("overlap", [True])
def test_request_that_was_preempted_during_a_failed_step_does_not_get_its_token(
    engine, layerwise, relay
):
    engine().generate(prompt := fresh(70))
    reader = layerwise(copy_timeout=0.3)
    reader.may_read_wrong_kv = True
    relay.delay.add("load")
    request = reader.add(prompt, 5)
    reader.run_until(lambda: reader.wrong_reads)
    reader.preempt(request)
    reader.run_until(request.is_finished)
    reader.cached(request)
    relay.delay.clear()
    until(lambda: reader.step() or reader.blocks_in_use == 0)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_model_that_skips_a_layers_hook_stays_right_and_loads_as_usual_from_then_on(
    engine, layerwise, engine_log, from_the_start
):
    writer = engine()
    reader = engine(load="layerwise") if from_the_start else layerwise()
    reader.wait_for_layer = str
    reader.may_read_wrong_kv = not from_the_start
    writer.generate(prompt := fresh(70))
    reader.generate(prompt, 3)
    assert reader.stats["failed_loads"] == (not from_the_start)
    assert "does not wait for each layer" in engine_log.text
    writer.generate(prompt := fresh(70))
    request = reader.add(prompt, 3)
    assert first_status(reader, request) == RequestStatus.WAITING_FOR_REMOTE_KVS
    reader.drain()
    assert reader.cached(request) == 64


@pytest.mark.parametrize("case", ["whole prompt", "hand-off", "peer", "tight cache"])
def test_hit_that_cannot_be_loaded_layerwise_is_loaded_as_usual(engine, layerwise, daemons, case):
    node = daemons.member()
    writer = engine(node.run_dir)
    node = daemons.member(node) if case == "peer" else node
    reader = layerwise(node.run_dir, blocks=18 if case == "tight cache" else 64)
    prompt = fresh(160 if case == "whole prompt" else 165)
    params = writer.prefill(prompt)
    writer.drain()
    request = reader.add(prompt, 3, params if case == "hand-off" else None)
    assert first_status(reader, request) == RequestStatus.WAITING_FOR_REMOTE_KVS
    reader.drain()
    assert reader.cached(request) == {"whole prompt": 159, "hand-off": 164}.get(case, 160)
    writer.connector._scheduler._client.decline(params["kvd_ticket"])


@SYNC
@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"kind": "deltanet"}, "recurrent states"),
        ({"pp": 2}, "pipeline parallelism"),
        ({"drafter": "ngram"}, "speculative decoding"),
        ({"parallel": {"enable_fault_tolerance": True}}, "fault tolerance"),
    ],
)
def test_engine_that_cannot_load_layerwise_says_why(engine, engine_log, keywords, reason):
    subject = engine(load="layerwise", **keywords)
    assert f'"layerwise" cannot work with {reason}' in engine_log.text
    subject.generate(prompt := fresh(70))
    subject.forget_local_cache()
    assert subject.generate(prompt) == 64


def test_multi_connector_rules_layerwise_loads_out_and_keeps_vllms_deferred_frees(
    daemon, tmp_path, engine_log
):
    config = make_config(tmp_path, daemon.run_dir, overlap=True)
    children = {"connectors": [vllm_server.connector(daemon.run_dir, load="layerwise")]}
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="MultiConnector", kv_role="kv_both", kv_connector_extra_config=children
    )
    with closing(Simulator(config)) as multi:
        assert "cannot work with MultiConnector" in engine_log.text
        assert multi.scheduler.defer_block_free


def test_only_layerwise_loads_rule_out_a_cuda_graph_of_the_whole_model():
    assert KvdConnector.requires_piecewise_for_cudagraph({"load": "layerwise"})
    assert not KvdConnector.requires_piecewise_for_cudagraph({})
