"""Weight updates, pauses and resets under vLLM's real scheduler, at every step of a request."""

from unittest import mock

import pytest
import torch
from support.daemons import kvd, until
from support.made_up import fresh
from vllm.config import ModelConfig
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvd_client import Client, Unsupported
from kvd_client.pytorch import checksums


def engine_status(daemon, subject):
    subject.drain()
    subject.connector._scheduler._client.ping().result(30)
    (status,) = daemon.status()["engines"]
    return status


def by_rpc(subject):
    subject.update_weights(1)


def by_the_models_loader(subject):
    for model in subject.models:
        model.load_weights(1)


def by_a_write_and_a_reset(subject):
    subject.models[-1].weight.data[3, 5] += 1
    subject.forget_local_cache()


@pytest.mark.parametrize("update", [by_rpc, by_the_models_loader, by_a_write_and_a_reset])
def test_every_way_to_update_leaves_the_namespace_at_once(engine, update):
    subject, neighbour = engine(prefix_caching=False, tp=2), engine(prefix_caching=False)
    subject.generate(before := fresh(70))
    update(subject)
    assert subject.generate(before) == 0
    subject.generate(after := fresh(70))
    assert (neighbour.generate(before), neighbour.generate(after)) == (64, 0)
    assert subject.generate(after) == 64


def test_replicas_share_only_with_equal_weights_and_version(engine, daemons):
    a = daemons.member()
    first = engine(a.run_dir, prefix_caching=False)
    second = engine(daemons.member(a).run_dir, prefix_caching=False, tp=2)
    first.update_weights(1, "v1")
    for seed, version, hit in [(1, None, 0), (1, "v0", 0), (1, "v1", 64), (2, "v2", 0)]:
        second.update_weights(seed, version)
        first.generate(prompt := fresh(70))
        assert second.generate(prompt) == hit
    first.update_weights(3, "v2")
    first.generate(prompt := fresh(70))
    assert second.generate(prompt) == 0


def test_request_that_spans_an_update_stores_nothing_of_the_new_weights(engine):
    for steps in range(1, 6):
        subject, old, new = engine(chunk=16), engine(), engine()
        new.update_weights(1, "v1")
        request = subject.add(prompt := fresh(130))
        subject.run_until(
            lambda subject=subject, request=request: subject.computed[request.request_id]
        )
        for _ in range(steps):
            subject.step()
        subject.finish_steps()
        computed = len(subject.computed[request.request_id])
        subject.update_weights(1, "v1")
        subject.drain()
        subject.generate(prompt)  # a hit in vLLM's own cache, which nobody has reset
        assert (old.generate(prompt), new.generate(prompt)) == (computed, 0)


def test_kv_from_an_image_that_the_old_weights_encoded_is_never_stored(engine):
    subject, replica = engine(), engine()
    image = {"mm_features": [MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(2, 4))]}
    subject.generate(fresh(70), **image)
    for each in (subject, replica):
        each.update_weights(1, "v1")
        each.drain()
    subject.forget_local_cache()
    subject.generate(prompt := fresh(70), **image)
    subject.core.reset_encoder_cache()
    assert subject.generate(prompt, **image) == 64  # from vLLM's own cache
    assert replica.generate(prompt, **image) == 0
    subject.forget_local_cache()
    subject.generate(prompt := fresh(70), **image)
    assert replica.generate(prompt, **image) == 64


def test_change_that_the_checksum_cannot_see_still_leaves_the_namespace(engine):
    with_wrapper = engine(prefix_caching=False)
    with_wrapper.models[0].w13_weight = object()
    with mock.patch.object(ModelConfig, "is_moe", True):
        with_borrowed_experts = engine(prefix_caching=False, parallel={"data_parallel_size": 2})
    for subject in (with_wrapper, with_borrowed_experts):
        assert [subject.generate(prompt) for prompt in [fresh(70)] * 2] == [0, 64]
        subject.generate(prompt := fresh(70))
        subject.core.collective_rpc("update_experts")
        assert subject.generate(prompt) == 0


def test_version_alone_does_not_join_engines_whose_checksums_failed(engine):
    first, second = engine(), engine()
    with mock.patch.object(checksums, "_sums", side_effect=torch.OutOfMemoryError):
        first.update_weights(1, "v1")
        second.update_weights(2, "v1")
        first.generate(prompt := fresh(70))
        assert second.generate(prompt) == 0


def test_attach_that_fails_after_an_update_costs_only_the_cache(engine, engine_log):
    subject = engine(prefix_caching=False)
    subject.generate(prompt := fresh(70))
    with mock.patch.object(Client, "attach", side_effect=Unsupported("cannot be exported")):
        subject.update_weights(1, "v1")
        assert [subject.generate(prompt) for _ in range(2)] == [0, 0]
    assert "serving uncached: cannot be exported" in engine_log.text
    subject.update_weights(2, "v2")
    assert [subject.generate(prompt) for _ in range(2)] == [0, 64]


def test_store_under_way_stays_in_the_old_namespace(engine, relay, daemon):
    subject = engine(prefix_caching=False)
    relay.delay.add("store")
    request = subject.add(prompt := fresh(70))
    subject.run_until(request.is_finished)
    subject.update_weights(1, "v1")
    for _ in range(5):
        subject.step()
    relay.delay.clear()
    subject.drain()
    assert (engine().generate(prompt), subject.generate(prompt)) == (64, 0)


@pytest.mark.parametrize("late", ["lookup", "load", "store"])
@pytest.mark.parametrize("clear", ["pause", "reset"])
def test_caches_can_be_cleared_at_every_step_while_the_daemon_is_late(engine, relay, late, clear):
    writer, subject = engine(), engine(chunk=32)
    for steps in range(8):
        writer.generate(stem := fresh(70))
        relay.delay.add(late)
        request = subject.add(stem + fresh(50), 4)
        for _ in range(steps):
            subject.step()
        subject.finish_steps()
        if clear == "pause":
            subject.core.pause_scheduler("keep")
            subject.core.resume_scheduler()
        else:
            assert subject.core.reset_prefix_cache(reset_running_requests=True)
        relay.delay.clear()
        subject.drain()
        subject.cached(request)  # which checks its tokens
        subject.forget_local_cache()
        assert subject.generate(stem) == 64


def test_rpc_or_pause_that_changes_nothing_loses_nothing(engine):
    prefiller, decoder = engine(), engine()
    prefiller.generate(before := fresh(70))
    for each in (prefiller, decoder):
        each.core.pause_scheduler("abort")
        each.update_weights(0)
        each.core.resume_scheduler()
    assert (prefiller.generate(before), decoder.generate(before)) == (64, 64)
    params = prefiller.prefill(prompt := fresh(70))
    assert decoder.generate(prompt, params=params) == 69
    prefiller.drain()


def test_status_gives_the_version_and_why_an_engine_does_not_share(engine, daemon):
    subject = engine()
    subject.generate(fresh(40))
    status = engine_status(daemon, subject)
    assert (status["weights_version"], status["shares"], status["reason"]) == (
        "default",
        True,
        None,
    )
    subject.update_weights(1)
    status = engine_status(daemon, subject)
    assert not status["shares"] and "/update_weight_version" in status["reason"]
    assert (
        "does not share: its weights have changed"
        in kvd("status", "--run-dir", daemon.run_dir).stdout
    )
    subject.core.set_weight_version("step 7")
    status = engine_status(daemon, subject)
    assert (status["weights_version"], status["shares"]) == ("step 7", True)
    assert "/reset_prefix_cache" in status["reason"]
    subject.forget_local_cache()
    assert engine_status(daemon, subject)["reason"] is None
    until(
        lambda: (
            [each["namespace"] for each in daemon.status()["attachments"]] == [status["namespace"]]
        )
    )
    assert not daemon.status()["cannot_share"]


@pytest.mark.parametrize("overlap", [False])
def test_step_that_vllm_discards_is_not_stored(engine):
    subject, reader = engine(chunk=32, parallel={"enable_fault_tolerance": True}), engine()
    request = subject.add(prompt := fresh(130))
    subject.run_until(lambda: len(subject.computed[request.request_id]) == 64)
    subject.discard_step()
    subject.drain()
    assert len(subject.computed[request.request_id]) == 96
    assert reader.generate(prompt) == 64
    subject.generate(later := fresh(70))
    assert reader.generate(later) == 64


def checksum(*tensors):
    return checksums.checksum_of(
        {"model": torch.nn.ParameterList(torch.nn.Parameter(each, False) for each in tensors)}
    )


@pytest.mark.parametrize("overlap", [False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_checksum_notices_any_bit_and_any_swap_and_adds_up_over_shards(dtype, overlap):
    whole = torch.randn(32, 128).to(dtype)
    original = checksum(whole)
    for position in range(0, whole.numel() * whole.element_size(), 37):
        edited = whole.clone()
        edited.view(torch.uint8).view(-1)[position] ^= 1 << position % 8
        assert checksum(edited).local != original.local
        assert checksums.of_whole_model([checksum(edited)]) != checksums.of_whole_model([original])
    assert checksum(whole.view(torch.uint8).roll(8, 0)).local != original.local
    for dimension in (0, 1):
        shards = [checksum(shard.contiguous()) for shard in whole.chunk(4, dimension)]
        assert checksums.of_whole_model(shards) == checksums.of_whole_model([original])
