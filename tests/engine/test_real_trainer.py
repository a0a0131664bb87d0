"""Real servers under a trainer's calls, with the commands of docs/weight-updates.md."""

import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import http, models, programs
from support.daemons import Daemons, kvd, until
from support.made_up import fresh

from kvd.bench import vllm_server

pytestmark = pytest.mark.timeout(600)

GUIDE = (Path(__file__).parents[2] / "docs/weight-updates.md").read_text()
FLAGS = (
    "--skip-tokenizer-init",
    "--block-size=32",
    "--max-model-len=1024",
    "--no-enable-prefix-caching",
)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trainer")
    model = models.make("llama", directory / "base")
    with Daemons() as daemons, ExitStack() as stack:
        daemon = daemons.start(pool="128MiB")
        connector = vllm_server.connector(daemon.run_dir, lookup_timeout=60)
        servers = []
        for name in ("first.log", "second.log"):
            variables = {"VLLM_SERVER_DEV_MODE": "1"}
            server = vllm_server.launch(
                connector, directory / name, *FLAGS, model=model, variables=variables
            )
            servers.append(stack.enter_context(server))
        for server in servers:
            server.wait()
        yield SimpleNamespace(daemon=daemon, servers=servers)


def call(server, path):
    return json.loads(http.fetch(server.url + path, {"no": "arguments"}) or "{}")


def assert_hand_off(prefiller, decoder):
    def loaded():
        return http.metric(decoder, "vllm:kvd_hit_tokens_total")

    before = loaded()
    prompt = fresh(200)
    prefill = http.post(
        prefiller,
        "/v1/completions",
        prompt=prompt,
        max_tokens=1,
        kv_transfer_params={"do_remote_decode": True},
    )
    decoded = decoder.complete(prompt, kv_transfer_params=prefill["kv_transfer_params"])
    until(lambda: loaded() == before + 199)
    assert decoded.tokens == prefiller.complete(prompt, cache_salt="afresh").tokens


@pytest.mark.parametrize(
    "pause", ["/pause?mode=abort", "/pause?mode=keep&clear_cache=false", "/pause?mode=wait"]
)
def test_pause_that_changes_nothing_loses_nothing(fleet, pause):
    first, second = fleet.servers
    cold = first.complete(prompt := fresh(200))
    for server in fleet.servers:
        call(server, pause)
        call(server, "/resume")
    warm = second.complete(prompt)
    assert (warm.tokens, warm.cached_tokens) == (cold.tokens, 192)
    assert_hand_off(first, second)


def test_pauses_and_resets_succeed_amid_hits_and_stores(fleet):
    server = fleet.servers[0]
    prompts = [fresh(200) for _ in range(2)]
    right = [server.complete(prompt, 8, ignore_eos=True).tokens for prompt in prompts]
    stop = threading.Event()
    answered = []

    def keep_asking(number):
        while not stop.is_set():
            if number < 6:
                assert (
                    server.complete(prompts[number % 2], 3 + number, ignore_eos=True).tokens
                    == (right[number % 2][: 3 + number])
                )
            else:
                server.complete(fresh(200), 2)
            answered.append(number)

    with ThreadPoolExecutor(8) as threads:
        clients = [threads.submit(keep_asking, number) for number in range(8)]
        try:
            for path in ["/pause?mode=keep", "/reset_prefix_cache?reset_running_requests=true"] * 8:
                wanted = len(answered) + 3
                until(
                    lambda wanted=wanted: (
                        len(answered) >= wanted or any(client.done() for client in clients)
                    )
                )
                assert call(server, path).get("success", True)
                call(server, "/resume")
        finally:
            stop.set()
        for client in clients:
            client.result()


def test_the_guides_update_lets_replicas_share_again(fleet, tmp_path):
    programs.require("curl")
    first, second = fleet.servers
    script = re.search(r"```sh\n(.*?)```", GUIDE, re.S)[1]
    variables = {
        "CHECKPOINT": models.make("llama", tmp_path, seed=1),
        "VERSION": "step-200",
        "no_proxy": "*",
    }
    before = first.complete(prompt := fresh(200))
    for server in fleet.servers:
        subprocess.run(
            ["sh", "-ec", script], env=os.environ | variables | {"URL": server.url}, check=True
        )

    def namespaces():
        status = kvd("status", "--run-dir", fleet.daemon.run_dir).stdout
        return re.findall(
            r"engine +model, pid \d+, weights version 'step-200', shares in namespace (\w+)\n",
            status,
        )

    until(lambda: len(namespaces()) == 2 and len(set(namespaces())) == 1)  # with no request since
    cold = first.complete(prompt)
    assert cold.cached_tokens == 0 and cold.tokens != before.tokens
    until(fleet.daemon.is_quiet)
    warm = second.complete(prompt)
    assert (warm.tokens, warm.cached_tokens) == (cold.tokens, 192)
    assert_hand_off(first, second)
