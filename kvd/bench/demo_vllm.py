"""`kvd demo --vllm`: one engine computes a prompt, and an engine on another daemon reuses it."""

import importlib.util
from typing import Any

from kvd.config.errors import StartError
from kvd_client import Client, KvdError

from . import launch, vllm_server
from .workload import require_memory

_POOL_SIZE = 512 << 20


def run() -> None:
    if not importlib.util.find_spec("vllm"):
        raise StartError(
            "this demo needs vLLM with CPU kernels; `make demo-vllm` in kvd's source installs one"
        )
    require_memory(6 << 30, "close other programs")
    print(
        f"Starting daemons A and B, and on each a vLLM server for {vllm_server.MODEL} "
        "(about a minute)."
    )
    with (
        launch.two_daemons(_POOL_SIZE) as (daemon_a, daemon_b),
        launch.scratch() as logs,
        vllm_server.launch(_connector_for(daemon_a), logs / "a") as engine_a,
        vllm_server.launch(_connector_for(daemon_b), logs / "b") as engine_b,
    ):
        for engine in (engine_a, engine_b):
            engine.wait()
            engine.complete("A first request is slow, so this one is not measured.")
        prompt = _long_prompt()
        cold = engine_a.complete(prompt)
        warm = engine_b.complete(prompt)
    print(f"The prompt has {cold.prompt_tokens} tokens.")
    for name, completion in (("engine A, cold", cold), ("engine B, through kvd", warm)):
        print(
            f"  {name:<22} first token in {completion.first_token_seconds:6.2f} s, "
            f"{completion.cached_tokens:4} tokens cached"
        )
    if not warm.cached_tokens:
        raise KvdError("engine B got no hit")
    if warm.tokens != cold.tokens:
        raise KvdError(f"the engines' answers differ: {cold.text!r} and {warm.text!r}")
    print(f"Both gave the same {len(cold.tokens)} tokens: {cold.text!r}")


def _connector_for(daemon: Client) -> dict[str, Any]:
    return vllm_server.connector(daemon.status()["run_dir"])


def _long_prompt() -> str:
    facts = [f"Locker {number} holds {number * 37 % 101} books. " for number in range(1, 177)]
    return "".join(facts) + "Locker 3 holds"
