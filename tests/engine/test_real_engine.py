"""Real vLLM servers with a real model. One computes the prompt, and the others must agree."""

import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support.daemons import Daemons, until

from kvd.bench import vllm_server

pytestmark = pytest.mark.timeout(900)

BLOCK = 128
ENTRY = 30 * 3 * BLOCK * 2 * 64 * 4  # layers x heads x tokens x (K, V) x head size x float32


def story(name):
    return (
        "".join(f"{name} {number} holds {number * 37 % 101} books. " for number in range(1, 60))
        + f"{name} 3 holds"
    )


@contextmanager
def serve(daemon, *flags, **keywords):
    with vllm_server.launch(
        vllm_server.connector(daemon.run_dir),
        daemon.run_dir.parent / os.urandom(4).hex(),
        *flags,
        **keywords,
    ) as server:
        try:
            yield server
        finally:
            print(server.log.read_text()[-3000:])


def compute(server, daemon, prompt):
    before = daemon.counter("stored_blocks")
    cold = server.complete(prompt)
    assert cold.cached_tokens == 0
    until(lambda: daemon.counter("stored_blocks") >= before + cold.prompt_tokens // BLOCK)
    return cold


def assert_hit(warm, cold):
    assert warm.tokens == cold.tokens
    assert warm.cached_tokens == cold.prompt_tokens // BLOCK * BLOCK >= 4 * BLOCK


@pytest.fixture(scope="module")
def cluster():
    with Daemons() as daemons:
        a = daemons.member(pool="512MiB")
        b = daemons.member(a, pool="512MiB")
        with serve(a, "--max-num-batched-tokens=200") as first:  # so that it stores chunk by chunk
            first.wait()
            cold = {
                name: compute(first, a, story(name)) for name in ("Locker", "Shelf", "Box", "Crate")
            }
            with serve(a) as second:
                second.wait()
                beside = second.complete(story("Locker"))
        yield SimpleNamespace(a=a, b=b, cold=cold, beside=beside, daemons=daemons)
        daemons.wait_until_idle()


@pytest.fixture(scope="module")
def restarted(cluster):
    with serve(cluster.a) as server:
        server.wait()
        yield server


@pytest.fixture(scope="module")
def remote(cluster):
    with serve(cluster.b) as server:
        server.wait()
        yield server


def damage(cluster, name):
    """Entries lie in the order stored, so each prompt has its own stretch of the pool."""
    until(lambda: not cluster.a.status()["pool"]["unsealed"])
    blocks = [
        (each.prompt_tokens + len(each.tokens) - 1) // BLOCK for each in cluster.cold.values()
    ]
    number = list(cluster.cold).index(name)
    noise = np.random.default_rng(0).normal(size=blocks[number] * ENTRY // 4).astype(np.float32)
    cluster.a.overwrite_pool(sum(blocks[:number]) * ENTRY, noise.tobytes())


def test_second_engine_on_the_same_daemon(cluster):
    assert_hit(cluster.beside, cluster.cold["Locker"])


def test_restarted_engine(cluster, restarted):
    assert_hit(restarted.complete(story("Locker")), cluster.cold["Locker"])


def test_engine_on_the_other_daemon(cluster, remote):
    assert_hit(remote.complete(story("Locker")), cluster.cold["Locker"])
    assert cluster.b.counter("copied_bytes")["pull"] >= 4 * ENTRY


def test_prompt_of_whole_blocks_computes_only_its_last_token(cluster, restarted, remote):
    prompt = list(range(1000, 1000 + 2 * BLOCK))
    cold, warm = compute(restarted, cluster.a, prompt), remote.complete(prompt)
    assert (warm.tokens, warm.cached_tokens) == (cold.tokens, 2 * BLOCK - 1)


def test_control_damaged_kv_changes_the_tokens(cluster, restarted):
    damage(cluster, "Shelf")
    warm = restarted.complete(story("Shelf"))
    assert warm.cached_tokens >= 4 * BLOCK
    assert warm.tokens != cluster.cold["Shelf"].tokens


def test_damage_that_crosses_the_network_is_caught_and_recomputed(cluster, remote):
    damage(cluster, "Box")
    assert remote.complete(story("Box")).tokens == cluster.cold["Box"].tokens
    assert cluster.b.counter("checksum_failures")
    assert "a load failed: a block did not arrive intact" in remote.log.read_text()


def test_another_model_of_the_same_shape_gets_no_hit(cluster, tmp_path):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    shutil.copytree(
        snapshot_download(vllm_server.MODEL, allow_patterns=patterns), tuned := tmp_path / "tuned"
    )
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"] = (
        weights["model.layers.0.self_attn.k_proj.weight"] * 1.5
    )
    (tuned / "model.safetensors").unlink()
    save_file(weights, tuned / "model.safetensors")
    with serve(cluster.a, model=str(tuned)) as other:
        other.wait()
        compute(other, cluster.a, story("Crate"))
