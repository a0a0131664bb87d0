"""A vLLM server with seeded random weights, and what the benchmark asks of it."""

import json
import os
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
from support.daemons import free_port
from support.http import fetch, metric, post

from kvd.bench import launch, vllm_server

from .workload import Workload

TESTS = Path(__file__).parents[2]
RESET_TIMEOUT = 60
CHECKED_TOKENS = 8
OFFLINE = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "DO_NOT_TRACK": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


class BenchmarkError(Exception):
    """A contender could not do what it was asked."""


@dataclass(frozen=True)
class Setup:
    """What all contenders of a run have in common."""

    workload: Workload
    on_gpu: bool
    engine_python: str
    vllm_flags: list[str]
    kvd_flags: list[str]
    rounds: int
    compiles: bool
    start_timeout: float


class Output(NamedTuple):
    tokens: list[int]
    logprobs: list[float]  # they show damage that is too slight to change a token


class PromptTokens(NamedTuple):
    """Where an engine got its prompts' KV from."""

    local: int
    external: int


class Engine(vllm_server.Server):
    def __init__(self, process, url, log, has_connector):
        super().__init__(process, url, log)
        self.has_connector = has_connector

    def generate(self, prompts, max_tokens, **fields):
        """Send one prompt or a batch. Nothing is streamed, so the client is never the limit."""
        fields |= {"ignore_eos": True, "return_token_ids": True}
        return post(self, "/v1/completions", prompt=prompts, max_tokens=max_tokens, **fields)

    def output(self, prompt, **fields):
        fields |= {"logprobs": 0, "return_tokens_as_token_ids": True}
        (choice,) = self.generate(prompt, CHECKED_TOKENS, **fields)["choices"]
        return Output(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def ttft_ms(self, prompt, **fields):
        return 1000 * self.complete(prompt, 1, ignore_eos=True, **fields).first_token_seconds

    def cached_tokens(self):
        """Totals since the start. A response's own count is the prefiller's after a hand-off."""
        name = "vllm:prompt_tokens_by_source_total"
        local = metric(self, name, source="local_cache_hit")
        external = metric(self, name, source="external_kv_transfer")
        return PromptTokens(int(local), int(external))

    def cached_tokens_since(self, before):
        now = self.cached_tokens()
        return PromptTokens(now.local - before.local, now.external - before.external)

    def reset_prefix_cache(self):
        """Empty vLLM's own cache. The connector's stays as it is."""
        deadline = time.monotonic() + RESET_TIMEOUT
        while time.monotonic() < deadline:
            # Some connectors start stores, or release their blocks, only in a later step.
            self.generate([10, 11], 1)
            if post(self, "/reset_prefix_cache")["success"]:
                return
            time.sleep(0.05)
        raise BenchmarkError(f"blocks were still held after {RESET_TIMEOUT} s")

    def erase_kv_cache(self):
        fetch(f"{self.url}/collective_rpc", {"method": "erase_kv_cache"})


def last_line(text):
    return text.strip().rpartition("\n")[2]


def _flags(setup):
    workload = setup.workload
    flags = [
        "--host=127.0.0.1",
        "--served-model-name=model",
        "--skip-tokenizer-init",
        "--load-format=seeded",
        "--worker-extension-cls=bench.gpu.worker.Extension",
        "--disable-uvicorn-access-log",
        f"--dtype={workload.dtype}",
        f"--max-model-len={workload.max_model_len}",
        f"--kv-cache-memory-bytes={workload.cache_tokens * workload.token_bytes}",
    ]
    if not setup.on_gpu:
        return [*flags, "--enforce-eager"]
    if not setup.compiles:
        # Decode steps still run as CUDA graphs, but no start waits for torch.compile.
        compilation = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        flags.append(f"--compilation-config={json.dumps(compilation)}")
    return [
        *flags,
        f"--max-num-seqs={2 * workload.decode_batch}",
        "--max-num-batched-tokens=8192",
        # With a cache of a given size, this is only what must be free at the start.
        "--gpu-memory-utilization=0.1",
    ]


def _variables(setup):
    paths = [str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = OFFLINE | {"PYTHONPATH": os.pathsep.join(paths), "VLLM_SERVER_DEV_MODE": "1"}
    if setup.on_gpu:
        # Sampling is greedy, and FlashInfer would compile its sampler during the start.
        return variables | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    return vllm_server.VARIABLES | variables


@contextmanager
def process_tree(command, log, variables):
    """A child whose own children end with it. A stray worker would keep its GPU memory."""
    descendants = []
    try:
        with launch.child(command, log, variables) as process:
            try:
                yield process
            finally:
                with suppress(psutil.NoSuchProcess):
                    if process.poll() is None:
                        descendants = psutil.Process(process.pid).children(recursive=True)
    finally:
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        psutil.wait_procs(descendants, timeout=10)


@contextmanager
def start(setup, model, log, transfer, variables):
    """Call `wait` before the first request."""
    port = free_port()
    command = [setup.engine_python, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += [f"--port={port}", *_flags(setup), *setup.vllm_flags]
    if transfer:
        command.append(f"--kv-transfer-config={json.dumps(transfer)}")
    with process_tree(command, log, _variables(setup) | variables) as process:
        yield Engine(process, f"http://127.0.0.1:{port}", log, bool(transfer))
