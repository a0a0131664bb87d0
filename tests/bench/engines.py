"""Real vLLM servers on the CPU: a hit beside LMCache, a hand-off beside NIXL, and no hits."""

import os
import random
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

from support.daemons import Daemons, free_port, until
from support.http import answers, post

from kvd.bench import launch, vllm_server

from .pulls import UCX
from .report import Row, in_turns

BLOCK = 128


def tokens(seed, count):
    return random.Random(seed).choices(range(100, 40_000), k=count)


def start(daemons, transfers, variables=dict, flags=()):
    servers = [
        daemons.enter_context(
            vllm_server.launch(
                transfer,
                daemons.directory / f"vllm{free_port()}.log",
                *flags,
                model=os.environ["MODEL"],
                variables={"VLLM_SERVER_DEV_MODE": "1", "LMCACHE_TRACK_USAGE": "false"}
                | variables(),
            )
        )
        for transfer in transfers
    ]
    for server in servers:
        server.wait()
    return servers


def lmcache(daemons):
    port, http = free_port(), free_port()
    flags = (
        f"server --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http} "
        f"--l1-size-gb 1 --eviction-policy LRU --chunk-size {BLOCK} --disable-observability "
        "--supported-transfer-mode lmcache_driven"
    )
    command = [str(Path(sys.executable).with_name("lmcache")), *flags.split()]
    variables = {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING"}
    process = daemons.enter_context(
        launch.child(command, log := daemons.directory / "lmcache.log", variables)
    )
    until(
        lambda: process.poll() is not None or answers(f"http://127.0.0.1:{http}/healthcheck"), 120
    )
    assert process.poll() is None, log.read_text()
    extra = {
        "host": "tcp://127.0.0.1",
        "port": port,
        "mp_transfer_mode": "lmcache_driven",
        "eager_prefetch": True,
    }
    extra = {f"lmcache.mp.{name}": value for name, value in extra.items()}
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


def hits_and_misses(rounds):
    with Daemons(show_logs=False) as daemons:
        ours = vllm_server.connector(daemons.member(pool="1GiB").run_dir)
        plain, kvd, rival = start(daemons, [{}, ours, lmcache(daemons)])
        prompt = tokens(0, 15 * BLOCK + 1)
        (right,) = {tuple(each.complete(prompt, 4).tokens) for each in (plain, kvd, rival)}

        def first_token(server):
            if server is not plain:
                until(lambda: post(server, "/reset_prefix_cache")["success"])
            time.sleep(0.1)
            answer = server.complete(prompt, 4)
            assert (answer.cached_tokens, tuple(answer.tokens)) == (len(prompt) - 1, right), answer
            return 1000 * answer.first_token_seconds

        samples = in_turns(
            3 * rounds,
            **{
                name: partial(first_token, each)
                for name, each in [("local", plain), ("ours", kvd), ("theirs", rival)]
            },
        )
        ours, theirs = (
            [hit - local for hit, local in zip(samples[key], samples["local"], strict=True)]
            for key in ("ours", "theirs")
        )
        yield Row(
            "vLLM, first token on a hit, less a local hit's", "ms", ours, "LMCache", theirs, 0.5
        )
        yield Row(
            "vLLM, first token on a hit", "ms", samples["ours"], "a local hit", samples["local"]
        )

        def throughput(server, seeds):
            """One at a time, since how several fall into batches outweighs the connector."""
            prompt, start = tokens(next(seeds), 2 * BLOCK - 8), time.perf_counter()
            done = server.complete(prompt, 16, ignore_eos=True)
            assert not done.cached_tokens
            return (done.prompt_tokens + len(done.tokens)) / (time.perf_counter() - start)

        samples = in_turns(
            2 * rounds,
            **{
                name: partial(throughput, each, iter(range(1, 1 << 30)))
                for name, each in [("ours", kvd), ("none", plain)]
            },
        )
        yield Row(
            "vLLM, throughput with no hits",
            "tokens/s",
            samples["ours"],
            "no connector",
            samples["none"],
            0.98,
        )


def hand_offs(rounds):
    samples = time_hand_offs(rounds, ["known", "unknown"])
    for case in ("known", "unknown"):
        work = f"vLLM, first token after a prefill, decoder {case}"
        yield Row(work, "ms", samples[case], "NIXL", samples[f"beside_{case}"], 0.9)
    samples = time_hand_offs(rounds, ["known"], [f"--max-num-batched-tokens={2 * BLOCK}"])
    work = "vLLM, first token after a prefill in four chunks, decoder known"
    yield Row(work, "ms", samples["known"], "NIXL", samples["beside_known"], 0.9)


def time_hand_offs(rounds, cases, flags=()):
    with Daemons(show_logs=False) as daemons:
        port = free_port()
        holder = daemons.member(port, pool="1GiB")
        nodes = [holder, daemons.member(holder, port=port, pool="1GiB")]
        ours = start(daemons, [vllm_server.connector(each.run_dir) for each in nodes], flags=flags)
        nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
        side = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
        theirs = start(
            daemons,
            [nixl] * 2,
            lambda: UCX | side | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())},
            flags,
        )
        answered = {}

        def first_token(servers, seeds, **more_params):
            prompt = tokens(seed := next(seeds), 1000)
            asked = {
                "prompt": prompt,
                "max_tokens": 1,
                "kv_transfer_params": {"do_remote_decode": True, **more_params},
            }
            params = post(servers[0], "/v1/completions", **asked)["kv_transfer_params"]
            answer = servers[1].complete(prompt, 4, kv_transfer_params=params)
            assert answered.setdefault(seed, answer.tokens) == answer.tokens
            return 1000 * answer.first_token_seconds

        contenders = {}
        for number, case in enumerate(cases):
            params = {"kvd_decoder": f"127.0.0.1:{port}"} if case == "known" else {}
            contenders[case] = partial(first_token, ours, count(number, 2), **params)
            contenders[f"beside_{case}"] = partial(first_token, theirs, count(number, 2))
        samples = in_turns(rounds, **contenders)
        assert nodes[1].counter("handoffs")["pulled"] == len(cases) * (1 + rounds)
        assert holder.counter("peer_requests")["prefilled"] >= 1 + rounds
    return samples
