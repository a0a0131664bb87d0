"""Real vllm-router in front of a real prefill server and a real decode server, on two daemons."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.daemons import Daemons, free_port, until
from support.http import answers, fetch, metric, post

from kvd.bench import launch, vllm_server

pytestmark = pytest.mark.timeout(900)

BLOCK = 128
# As llm-d's routing sidecar sends them to the prefill server.
LLM_D = {"do_remote_decode": True, "do_remote_prefill": False}
LLM_D |= dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"])


def story(name, sentences):
    return (
        "".join(f"{name} {n} holds {n * 37 % 101} books. " for n in range(1, sentences))
        + f"{name} 3 holds"
    )


@pytest.fixture(scope="module")
def cluster():
    with Daemons() as daemons:
        a = daemons.member(pool="256MiB", flags=["--ticket-timeout=10m"])
        b = daemons.member(a, pool="256MiB")
        prefill, decode = (
            daemons.enter_context(
                vllm_server.launch(
                    vllm_server.connector(node.run_dir, role, lookup_timeout=30, log_requests=True),
                    daemons.directory / role,
                    "--max-num-batched-tokens=200",
                    variables={"VLLM_LOG_STATS_INTERVAL": "1"},
                )
            )
            for node, role in [(a, "kv_producer"), (b, "kv_consumer")]
        )
        prefill.wait()
        decode.wait()
        router = SimpleNamespace(url=f"http://127.0.0.1:{(port := free_port())}")
        flags = (
            f"--host 127.0.0.1 --port {port} "
            f"--prometheus-host 127.0.0.1 --prometheus-port {free_port()} "
            f"--vllm-pd-disaggregation --prefill {prefill.url} --decode {decode.url} "
            "--policy round_robin --worker-startup-check-interval 1"
        )
        command = [str(Path(sys.executable).with_name("vllm-router")), *flags.split()]
        daemons.enter_context(launch.child(command, daemons.directory / "router"))
        until(lambda: answers(f"{router.url}/v1/models"), 120)
        yield SimpleNamespace(a=a, b=b, prefill=prefill, decode=decode, router=router)


def texts(response):
    return [
        choice["message"]["content"] if "message" in choice else choice["text"]
        for choice in response["choices"]
    ]


def alone(cluster, path="/v1/completions", **body):
    """One engine's answer. The salt keeps it out of the caches that the test then uses."""
    return post(cluster.decode, path, cache_salt="reference", **body)


def loaded(cluster):
    return metric(cluster.decode, "vllm:kvd_hit_tokens_total")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "The capital of France is"}),
        ("/v1/completions", {"prompt": list(range(1000, 1000 + 2 * BLOCK))}),
        ("/v1/completions", {"prompt": story("Locker", 55)}),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": story("Shelf", 15) + " how many?"}]},
        ),
    ],
    ids=["under a block", "whole blocks", "several chunks", "chat"],
)
def test_router_gives_one_engines_tokens_and_the_decoder_computes_one(cluster, path, body):
    right, before = alone(cluster, path, **body), loaded(cluster)
    assert texts(post(cluster.router, path, **body)) == texts(right)
    until(lambda: loaded(cluster) - before == right["usage"]["prompt_tokens"] - 1)
    until(cluster.a.is_quiet)


def test_streaming(cluster):
    right, before = alone(cluster, prompt=(prompt := story("Crate", 20))), loaded(cluster)
    body = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": 12, "stream": True}
    lines = fetch(f"{cluster.router.url}/v1/completions", body).splitlines()
    assert (
        "".join(
            text
            for line in lines
            if line.startswith("data: {")
            for text in texts(json.loads(line[5:]))
        )
        == texts(right)[0]
    )
    until(lambda: loaded(cluster) - before == right["usage"]["prompt_tokens"] - 1)


def test_four_choices(cluster):
    body = {
        "prompt": story("Drawer", 20),
        "top_k": 1,
        "temperature": 1,
    }  # vLLM refuses n=4 at temperature 0
    right, before = alone(cluster, **body), cluster.b.counter("handoffs")["pulled"]
    assert texts(post(cluster.router, "/v1/completions", n=4, **body)) == texts(right) * 4
    until(lambda: cluster.b.counter("handoffs")["pulled"] == before + 4 and cluster.a.is_quiet())


def test_callers_own_ticket_is_a_counted_miss(cluster):
    params = {"do_remote_prefill": True, "kvd_ticket": ["no", "ticket"], "remote_host": "127.0.0.1"}
    prompt = story("Chest", 5)
    assert texts(
        post(cluster.decode, "/v1/completions", prompt=prompt, kv_transfer_params=params)
    ) == texts(alone(cluster, prompt=prompt))
    until(lambda: metric(cluster.decode, "vllm:kvd_handoffs_total", outcome="malformed") == 1)


def test_request_that_the_decoder_rejects_releases_its_ticket(cluster):
    params = post(
        cluster.prefill,
        "/v1/completions",
        prompt="Once upon a",
        max_tokens=1,
        kv_transfer_params=LLM_D,
    )["kv_transfer_params"]
    with pytest.raises(OSError, match="400"):
        post(
            cluster.decode,
            "/v1/completions",
            prompt="Once upon a",
            max_tokens=99999,
            kv_transfer_params=params,
        )
    until(lambda: cluster.a.counter("tickets")["declined"] == 1)


def test_stats_are_in_vllms_metrics_and_log(cluster):
    post(cluster.router, "/v1/completions", prompt=story("Trunk", 20))
    assert metric(cluster.decode, "vllm:kvd_connected") == 1
    assert metric(cluster.decode, "vllm:kvd_hit_tokens_total", source="peer") > BLOCK
    until(lambda: "kvd_hit_tokens_peer=" in cluster.decode.log.read_text())
    assert f"from=127.0.0.1:{cluster.a.port}" in cluster.decode.log.read_text()
    until(lambda: metric(cluster.prefill, "vllm:kvd_held_blocks") == 0)


def test_llm_ds_requests_work_with_the_prefill_engine_stopped_and_recompute_with_its_daemon_killed(
    cluster,
):
    """The last, since it takes the cluster apart."""
    prompts = [story(name, 20) for name in ("Box", "Bin")]
    asked = {
        "max_tokens": 1,
        "max_completion_tokens": 1,
        "stream": False,
        "kv_transfer_params": LLM_D,
    }
    first, second = (
        post(cluster.prefill, "/v1/completions", prompt=each, **asked) for each in prompts
    )
    cluster.prefill.process.terminate()
    cluster.prefill.process.wait(60)
    for prompt, response, is_loaded in zip(prompts, (first, second), (True, False), strict=True):
        right, before = alone(cluster, prompt=prompt), loaded(cluster)
        answer = post(
            cluster.decode,
            "/v1/completions",
            prompt=prompt,
            kv_transfer_params=response["kv_transfer_params"],
        )
        assert texts(answer) == texts(right)
        assert loaded(cluster) - before == is_loaded * (right["usage"]["prompt_tokens"] - 1)
        cluster.a.kill()
