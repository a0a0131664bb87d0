"""Real engines share KV only if they computed with the same thing, whatever the files say now."""

import shutil
from pathlib import Path

import pytest
from support import models, vision_models
from support.made_up import fresh
from support.offline import Engine
from support.vision_models import FOR_IMAGES, IMAGE_TOKEN, picture

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def daemon(daemons):
    return daemons.start(pool="128MiB")


@pytest.fixture
def old(tmp_path):
    return Path(models.make("llama", tmp_path / "old", seed=0))


@pytest.fixture
def new(tmp_path):
    return Path(models.make("llama", tmp_path / "new", seed=1))


def test_link_that_moves_during_the_start(daemon, old, new, tmp_path):
    (tmp_path / "current").symlink_to(old)
    (tmp_path / "next").symlink_to(new)
    prompt = fresh(200)
    with Engine(
        tmp_path / "current", daemon, worker_cls="support.cpu_worker.PublishingWorker"
    ) as starting:
        first = starting.ask(prompt)
        assert starting.ask(prompt)[:2] == (first.tokens, 192)
        (engine,) = daemon.status()["engines"]
        assert (
            not engine["shares"]
            and f"{tmp_path / 'current'} changed while it started" in engine["reason"]
        )
    with Engine(tmp_path / "current", daemon) as later:
        second = later.ask(prompt)
    assert second.cached == 0 and second.tokens != first.tokens


def test_stray_files_and_the_load_format_change_nothing(daemon, old, tmp_path):
    from_a_mac = shutil.copytree(old, tmp_path / "copy")
    for path in old.iterdir():
        (from_a_mac / f"._{path.name}").write_bytes(b"\0\5\x16\7" + bytes(4092))
    with (
        Engine(from_a_mac, daemon) as first,
        Engine(old, daemon, load_format="safetensors") as second,
    ):
        cold = first.ask(prompt := fresh(200))
        assert second.ask(prompt)[:2] == (cold.tokens, 192)


def test_hub_snapshot_that_was_edited_through_its_link(daemon, old, new, tmp_path):
    repository = tmp_path / "models--someone--llama"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for blob in shutil.copytree(old, repository / "blobs").iterdir():
        (snapshot / blob.name).symlink_to(Path("../../blobs", blob.name))
    with Engine(snapshot, daemon) as first:
        before = first.ask(prompt := fresh(200))
    (snapshot / "model.safetensors").write_bytes((new / "model.safetensors").read_bytes())
    with Engine(snapshot, daemon) as second:
        after = second.ask(prompt)
    assert after.cached == 0 and after.tokens != before.tokens


def test_adapter_that_changes_between_its_loading_and_its_first_use(daemon, old, tmp_path):
    lora = {"enable_lora": True, "max_lora_rank": 8, "dtype": "bfloat16"}
    adapter = models.make_adapter(tmp_path / "adapter", seed=1)
    prompt = fresh(200)
    with Engine(old, daemon, **lora) as early, Engine(old, daemon, **lora) as late:
        early.add_adapter(adapter)
        models.make_adapter(tmp_path / "adapter", seed=2)
        first = early.ask(prompt, adapter=adapter)
        second = late.ask(prompt, adapter=adapter)
        assert second.cached == 0 and second.tokens != first.tokens
        assert early.ask(prompt, adapter=adapter)[:2] == (first.tokens, 192)
        early.remove_adapter()
        assert early.ask(prompt, adapter=adapter)[:2] == (second.tokens, 192)


def test_image_processors_config(daemon, tmp_path):
    model = vision_models.make_blip(tmp_path / "blip")
    prompt = [1, *fresh(40)]
    assert IMAGE_TOKEN not in prompt
    with Engine(model, daemon, **FOR_IMAGES) as first:
        cold = first.ask(prompt, image=picture(0))
        assert first.ask(prompt, image=picture(0))[:2] == (cold.tokens, 96)
        assert first.ask(prompt, image=picture(1)).cached == 0
        for path in model.glob("*processor_config.json"):
            path.write_text(path.read_text().replace('"do_rescale": true', '"do_rescale": false'))
        assert first.ask(prompt, image=picture(0)).cached == 0
    with Engine(model, daemon, **FOR_IMAGES) as second:
        edited = second.ask(prompt, image=picture(0))
    assert edited.cached == 0 and edited.tokens != cold.tokens


def test_llama4_whose_attention_depends_on_the_longest_request(daemon, tmp_path):
    model = vision_models.make_llama4(tmp_path / "llama4")
    flags = {
        "language_model_only": True,
        "disable_hybrid_kv_cache_manager": True,
        "max_num_batched_tokens": 512,
    }
    flags |= {
        "max_num_seqs": 2,
        "kv_cache_memory_bytes": 160 << 20,
        "prepare": vision_models.do_without_torchvision,
    }
    prompt = fresh(200)
    answers = []
    for max_model_len in (33000, 1024, 2048):
        with Engine(model, daemon, max_model_len=max_model_len, **flags) as engine:
            answers.append(engine.ask(prompt))
    tuned, plain, also_plain = answers
    assert plain.cached == 0 and plain.tokens != tuned.tokens
    assert also_plain[:2] == (plain.tokens, 192)
