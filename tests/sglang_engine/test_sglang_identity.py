"""Change one thing, and there is no hit. Change nothing, and there is a whole one."""

import base64
import io
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemons import until
from support.relay import Relay
from support.sglang_servers import fresh, serving, starting

from kvd.bench.sglang_server import linker
from kvd.config.errors import StartError

POOL = "64MiB"
HOOKS = json.dumps([{"name": "steer", "target_modules": ["none"], "hook_factory": "builtins:id"}])
MAMBA_ON_A_CPU = [
    "--mamba-radix-cache-strategy=no_buffer",
    "--disable-overlap-schedule",
    '--json-model-override-args={"full_attention_interval": 4}',
]


@pytest.fixture
def daemon(daemons):
    return daemons.start(pool=POOL)


def update(server, model, **more):
    assert server.call("/update_weights_from_disk", model_path=str(model), **more)["success"]


def test_servers_share_exactly_when_they_compute_the_same(model, daemon, tmp_path):
    def cached(path, *flags, **options):
        with serving(path, daemon, *flags, **options) as server:
            return server.ask(prompt).cached_tokens

    prompt = fresh(200)
    path = shutil.copytree(model(), tmp_path / "model")
    assert cached(path) == 0
    assert cached(model(), "--served-model-name=other", "--chunked-prefill-size=64") == 192
    assert cached(path, "--dtype=bfloat16") == 0
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    assert cached(path, f"--json-model-override-args={json.dumps(rope)}") == 0
    assert cached(path, "--enable-tf32-matmul") == 0
    assert cached(path, compat_id="same") == 0
    assert cached(path, "--enable-tf32-matmul", compat_id="same") == 192
    shutil.copy(model(seed=1) / "model.safetensors", path)
    assert cached(path) == 0
    assert cached(path, weights_id="release 7") == 0
    assert cached(model(seed=1), weights_id="release 7") == 192


@pytest.mark.parametrize("flags", [[], ["--tp-size=2"]], ids=["tp 1", "tp 2"])
def test_updated_server_shares_with_one_that_started_with_its_weights(model, daemon, flags):
    prompt = fresh(200)
    with serving(model(), daemon, *flags) as server:
        before = server.complete(prompt)  # The update must not fail for the store under way.
        update(server, model(seed=1))
        after = server.ask(prompt)
        assert (after.cached_tokens, after.tokens != before.tokens) == (0, True)
        with serving(model(seed=1), daemon, *flags) as other:
            assert other.ask(prompt) == (after.tokens, 192)
        update(server, model())
        assert server.ask(prompt) == (before.tokens, 192)


def test_nothing_is_cached_between_an_update_and_a_flush(model, daemon):
    prompt = fresh(400)
    with serving(model(), daemon) as server:
        server.complete(prompt[:200])
        update(server, model(seed=1), flush_cache=False)
        stored = daemon.counter("stored_blocks")
        mixed = server.complete(prompt)  # on the old weights' prefix
        (engine,) = daemon.status()["engines"]
        assert (engine["shares"], "/flush_cache" in engine["reason"]) == (False, True)
        server.flush()
        assert daemon.counter("stored_blocks") == stored
        clean = server.ask(prompt)
        assert (clean.cached_tokens, clean.tokens != mixed.tokens) == (0, True)
        assert server.ask(prompt) == (clean.tokens, 384)
        assert daemon.status()["engines"][0]["shares"]


def test_update_from_tensors_in_a_session_gives_no_hit(model, daemon):
    from safetensors.torch import load_file

    name = "model.layers.0.input_layernorm.weight"
    tensor = load_file(model() / "model.safetensors")[name]
    tensor[100] *= -3
    prompt = fresh(200)
    with serving(model(), daemon) as server:
        server.ask(prompt)
        server.post("/begin_weight_update")
        assert [server.ask(prompt).cached_tokens for _ in range(2)] == [0, 0]
        data = base64.b64encode(pickle.dumps([(name, tensor)])).decode()
        server.post("/update_weights_from_tensor", serialized_named_tensors=[data])
        server.post("/end_weight_update")
        after = server.ask(prompt)
        assert (after.cached_tokens, server.ask(prompt)) == (0, (after.tokens, 192))


def test_update_of_a_paused_server_with_requests_under_way(model, daemon):
    running, waiting = fresh(300), fresh(300)
    with (
        Relay(daemon) as relay,
        serving(model(), relay, lookup_timeout=60) as server,
        ThreadPoolExecutor() as threads,
    ):
        server.ask(waiting)
        relay.seen.clear()
        long = threads.submit(server.complete, running, 1500)
        until(lambda: "store" in relay.seen)
        relay.seen.clear()
        relay.delay.add("lookup")
        short = threads.submit(server.complete, waiting)
        until(lambda: "lookup" in relay.seen)
        server.post("/pause_generation", mode="retract")
        update(server, model(seed=1))
        relay.delay.clear()
        server.post("/continue_generation")
        answer = short.result()
        server.post("/abort_request", abort_all=True)
        long.exception()
        assert (answer.cached_tokens, server.ask(waiting)) == (0, (answer.tokens, 256))


def test_adapter_is_known_by_its_content(model, daemon, tmp_path):
    from support.models import make_adapter

    def ask_both():
        path = f"--lora-paths=tuned={tmp_path}"
        with serving(model(), daemon, path, "--lora-backend=torch_native") as server:
            return server.ask(prompt), server.ask(prompt, lora_path="tuned")

    prompt = fresh(200)
    make_adapter(tmp_path, seed=0, targets="qkv")
    base, first = ask_both()
    assert (first.cached_tokens, first.tokens != base.tokens) == (0, True)
    assert ask_both() == ((base.tokens, 192), (first.tokens, 192))
    make_adapter(tmp_path, seed=1, targets="qkv")
    _, second = ask_both()
    assert (second.cached_tokens, second.tokens != first.tokens) == (0, True)


def test_image_is_known_by_its_content(daemon, tmp_path):
    from support import vision_models

    def ask(server, seed, **more):
        picture = io.BytesIO()
        vision_models.picture(seed).save(picture, "PNG")
        data = base64.b64encode(picture.getvalue()).decode()
        return server.ask(text, image_data=f"data:image/png;base64,{data}", **more)

    model = vision_models.make_qwen_vl(tmp_path)
    text = "<|vision_start|><|image_pad|><|vision_end|> " + " ".join(map(str, fresh(200)))
    flags = ["--mm-attention-backend=sdpa"]
    with serving(model, daemon, *flags) as server:
        first, second = ask(server, 0), ask(server, 1)
        assert (second.cached_tokens, second.tokens != first.tokens) == (0, True)
        assert ask(server, 0, cache_salt="alice").cached_tokens == 0
    with serving(model, daemon, *flags) as server:
        assert [ask(server, 0), ask(server, 1)] == [(first.tokens, 192), (second.tokens, 192)]
        daemon.purge(tenant="alice")
        assert ask(server, 0, cache_salt="alice").cached_tokens == 0


@pytest.mark.parametrize(
    ("kind", "flags", "changes", "message"),
    [
        ("gemma3", [], {}, "does not support a model with sliding-window attention"),
        ("deltanet", MAMBA_ON_A_CPU, {}, "does not support a model with Mamba or linear attention"),
        ("llama", [f"--forward-hooks={HOOKS}"], {}, "does not support --forward-hooks"),
        ("llama", [], {"prefetch_policy": "wait_complete"}, "remove prefetch_policy"),
        ("llama", [], {"load_mode": "layer_wise"}, "does not support load_mode='layer_wise'"),
        ("llama", [], {"linker_extra_config": {"handoff": True}}, "handoff applies only to vLLM"),
        ("llama", [], {"linker_extra_config": {"rundir": "/"}}, "`rundir`. kvd's keys on SGLang"),
    ],
    ids=["window", "mamba", "hooks", "policy", "layer-wise", "vLLM's option", "misspelt option"],
)
def test_what_kvd_cannot_serve_is_refused_by_name(model, tmp_path, kind, flags, changes, message):
    with starting(model(kind), linker(tmp_path) | changes, *flags) as server:
        with pytest.raises(StartError):
            server.wait()
        assert message in server.log.read_text()
